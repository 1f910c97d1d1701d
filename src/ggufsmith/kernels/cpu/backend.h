// The boundary between the bindings and the kernels, which are compiled once for each instruction
// set. Only plain data crosses it, so no inline function can be shared between two such builds.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace gs {

enum : int { F32 = 0, F16 = 1, BF16 = 30, COARSE = 1000 };  // coarse.h has the last
enum : int { SIGMOID, SILU, GELU, TANH, SOFTPLUS };

class Pool;

int thread_count(const Pool& pool);

// Runs task(context, 0 .. count - 1) on the pool's threads.
void run_tasks(Pool& pool, int64_t count, void (*task)(const void*, int64_t), const void* context);

// A 64-byte aligned buffer that the calling thread keeps until its next call for the same slot.
enum class Scratch { task, call };
void* scratch(Scratch slot, size_t bytes);

// A format's codebook, and for a grid the program that searches it.
struct Tables {
    const signed char* codebook;
    const short* search;
};

struct Matrix {
    int type;
    const unsigned char* data;
    int64_t rows, columns, row_bytes;
    Tables tables;
};

// Output row i is weights[m] times input row token[i], for offsets[m] <= i < offsets[m + 1].
struct Matmul {
    Matrix weights;  // the first of `matrices` that follow each other
    int64_t matrices;
    const float* input;
    int64_t input_rows;
    const int64_t *offsets, *token;  // no `token` means token[i] = i
    bool round_input;                // to int8 for quantized weights, and to BF16 for a large BF16 matrix
    float* output;
    bool packed = false;  // the weights' data is what `pack` wrote
};

// Attention of the queries at positions start .. start + tokens over the keys up to the last of them.
// `AttentionParams` in kernels/operands.py describes the options.
struct Attention {
    const float* queries;        // [sequences, tokens, heads, key_size]
    const unsigned char* keys;   // [sequences, kv_heads, capacity, key_size]
    const unsigned char* values; // [sequences, kv_heads, capacity, value_size]
    int cache_type;
    int64_t sequences, tokens, heads, kv_heads, capacity, key_size, value_size, start;
    float scale;
    float* output;  // [sequences, tokens, heads, value_size]
    bool causal = true;
    int64_t window = 0;
    float softcap = 0;
    const float *slopes = nullptr, *sinks = nullptr;  // [heads]
    const float* mask = nullptr;                      // [masks, tokens, start + tokens]
    int64_t masks = 1;                                // 1, or `sequences`
    const int64_t* slots_and_starts = nullptr;        // [sequences, its slot of the caches and its own start]
};

// `Recurrence` in kernels/operands.py describes these.
struct Scan {
    const float *queries, *keys;     // [sequences, tokens, groups, state_size]
    const float* values;             // [sequences, tokens, heads, head_size]
    const float *dt, *beta;          // [sequences, tokens, heads]; beta may be null
    const float* g;                  // as the keys, or none
    const float* A;                  // [heads, A_columns], which is 1 or state_size
    int64_t sequences, tokens, groups, heads, head_size, state_size, A_columns;
    float* state;                    // [sequences, state_size, heads * head_size], updated in place
    float* output;                   // as the values
};

// c[i][j] += factor * a[k][i] * b[k][j], summed over k. With `upper`, parts of c below the diagonal are left out.
struct Products {
    const float *a, *b;
    float* c;
    int64_t depth, rows, columns, a_depth_stride, a_row_stride, b_stride, c_stride;
    float factor;
    bool upper;
    bool round_operands = false;  // to BF16, after the factor
};

// At most 256 columns to round with error feedback. encoders/feedback.h describes the tables.
struct Rounding {
    int type;
    Tables tables;
    float* values;  // [positions, rows]: the targets, which become the rounded values
    int64_t positions, rows;
    const int* column;
    const float *importance, *coefficients;
    unsigned char* out;  // [rows, blocks in the order of their positions]
};

// out[i][j] = x[row_indices[i]][column_indices[j]]. Null indices mean all, in order. `out` must not overlap x.
struct Gather {
    const float* x;
    int64_t row_stride, column_stride;
    const int64_t *row_indices, *column_indices;
    float* out;
    int64_t rows, columns, out_stride;
};

// out = x + factor * y, with the product rounded before the sum. `out` may be x or y.
struct Sum {
    const float *x, *y;
    float* out;
    int64_t rows, columns, x_stride, y_stride, out_stride;
    float factor;
};

struct Backend {
    const char* name;
    // Bytes in a row of that many columns, or 0 for an unknown type or a partial block.
    int64_t (*row_bytes)(int type, int64_t columns);
    // Rewrites a matrix in another type. Returns its largest magnitude, which is not finite if a value is not.
    float (*encode)(const Matrix& source, int type, Tables tables, const float* importance, unsigned char* out);
    void (*decode)(const Matrix& source, float* out);
    void (*matmul)(Pool&, const Matmul&);
    void (*attention)(Pool&, const Attention&);
    // Rounds `count` values, a whole number of blocks, to the type of a cache.
    void (*cache_blocks)(int type, const float* x, int64_t count, unsigned char* out);
    void (*rms_norm)(Pool&, const float* x, const float* weight, float epsilon, int64_t rows, int64_t columns, float* out);
    void (*rope)(Pool&, const float* x, const float* cos_sin, int64_t rows, int64_t tokens, int64_t heads, int64_t size, float* out);
    void (*swiglu)(Pool&, const float* gate, const float* up, int64_t rows, int64_t columns, float* out);
    void (*softmax)(Pool&, const float* x, int64_t rows, int64_t columns, float* out);
    void (*mix)(Pool&, const float* x, const int64_t* indices, const float* weights, int64_t rows, int64_t count, int64_t columns, float* out);
    void (*add_squares)(Pool&, const float* x, const int64_t* token, int64_t rows, int64_t columns, float* sums);
    void (*add_products)(Pool&, const Products&);
    bool (*factor_block)(float* r, int64_t size, float* lower);
    void (*round_span)(Pool&, const Rounding&);
    void (*center)(Pool&, const float* x, int64_t rows, int64_t columns, float* out);
    void (*activate)(Pool&, int activation, const float* x, int64_t rows, int64_t columns, float* out);
    void (*scan)(Pool&, const Scan&);
    // Rewrites matrices in the order that this build's matmul reads them, each in `packed_bytes`. `out` is aligned to 64.
    int64_t (*packed_bytes)(int type, int64_t rows, int64_t columns);
    void (*pack)(Pool&, const Matrix& first, int64_t matrices, unsigned char* out);
    // Rounds x [sequences, tokens, kv_heads, size] into the cells of that attention's queries.
    void (*store_cells)(Pool&, const Attention&, const float* x, int64_t size, unsigned char* cache);
    // Adds roughly x' x to the upper triangle of c [columns, columns], and to some of the rest.
    void (*add_moments)(Pool&, const float* x, int64_t tokens, int64_t columns, float* c);
    // The largest magnitude, which is not finite if a value is not.
    float (*amax)(Pool&, const Matrix&);
    // out is [rows, 4]: the maximum; its first index; the sum of exp(logit - max), or NaN if a logit is not finite;
    // and the sum of exp(logit - max) * (logit - other), or 0 if `others` is null.
    void (*softmax_statistics)(Pool&, const float* logits, const float* others, int64_t rows, int64_t columns, float* out);
    void (*gather)(Pool&, const Gather&);
    void (*add)(Pool&, const Sum&);
    // Multiplies x by scales [columns], and then each `block` of a row by Sylvester's matrix of ones and minus ones.
    void (*hadamard)(Pool&, const float* x, const float* scales, int64_t block, int64_t rows, int64_t columns, float* out);
};

}  // namespace gs
