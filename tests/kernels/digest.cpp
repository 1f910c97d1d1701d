// Runs every kernel of one build on fixed inputs, and prints a digest of each result.
// Standard input has, for each type: its id, then the lengths and values of its two tables.
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <random>
#include <vector>

#include "pool.h"

namespace gs::GS_ISA { extern const Backend backend; }

using Floats = std::vector<float>;
using Bytes = std::vector<unsigned char>;

static Floats noise(size_t count) {
    static std::mt19937 random;
    Floats values(count);
    for (float& value : values) {
        int a = int(random() % 2001) - 1000;
        value = float(a * int(random() % 1000)) / 262144;
    }
    return values;
}

template <class T>
static void report(const char* what, int type, const std::vector<T>& values) {
    uint64_t digest = 0;
    for (size_t i = 0; i < values.size() * sizeof(T); i++) digest = digest * 1099511628211u + ((const unsigned char*)values.data())[i];
    std::printf("%s %d %llx\n", what, type, (unsigned long long)digest);
}

template <class T>
static std::vector<T> read_table() {
    int count, value;
    std::vector<T> table;
    for (std::cin >> count; count-- && std::cin >> value;) table.push_back(T(value));
    return table;
}

int main() {
    const gs::Backend& k = gs::GS_ISA::backend;
    gs::Pool pool(2, [] {});
    const int64_t rows = 37, columns = 512, tokens = 23, offsets[] = {0, tokens};
    const Floats weights = noise(rows * columns), x = noise(tokens * columns), y = noise(tokens * columns);
    Floats importance = noise(columns);
    for (float& value : importance) value *= value;

    for (int type; std::cin >> type;) {
        const auto codebook = read_table<signed char>();
        const auto search = read_table<short>();
        const gs::Tables tables{codebook.data(), search.data()};
        Bytes stored(rows * k.row_bytes(type, columns));
        k.encode({gs::F32, (const unsigned char*)weights.data(), rows, columns, 4 * columns, {}}, type, tables, importance.data(), stored.data());
        report("encode", type, stored);
        const gs::Matrix matrix{type, stored.data(), rows, columns, k.row_bytes(type, columns), tables};
        Floats decoded(rows * columns), product(tokens * rows);
        k.decode(matrix, decoded.data());
        report("decode", type, decoded);
        report("amax", type, Floats{k.amax(pool, matrix)});
        for (bool round : {false, true}) {
            k.matmul(pool, {matrix, 1, x.data(), tokens, offsets, nullptr, round, product.data()});
            report("matmul", type, product);
        }
        struct alignas(64) Line { unsigned char bytes[64]; };
        std::vector<Line> packed(k.packed_bytes(type, rows, columns) / 64);
        k.pack(pool, matrix, 1, packed[0].bytes);
        for (int64_t count : {1, 2, 9}) {
            const int64_t few[] = {0, count};
            k.matmul(pool, {{type, packed[0].bytes, rows, columns, matrix.row_bytes, tables}, 1, y.data(), count, few, nullptr, true, product.data(), true});
            report("packed matmul", type, product);
        }
        if (k.row_bytes(type, 1) == 0 && type != gs::COARSE) {
            Floats values(weights.begin(), weights.begin() + 256 * rows), coefficients = noise(256 * 256);
            for (float& value : coefficients) value /= 64;
            std::vector<int> column(256);
            for (int i = 0; i < 256; i++) column[i] = (i ^ 24) % (k.row_bytes(type, 32) ? 32 : k.row_bytes(type, 64) ? 64 : k.row_bytes(type, 128) ? 128 : 256);
            Bytes blocks(rows * k.row_bytes(type, 256));
            k.round_span(pool, {type, tables, values.data(), 256, rows, column.data(), importance.data(), coefficients.data(), blocks.data()});
            report("feedback", type, blocks);
        }
        if (type == 2 || type == 8) k.cache_blocks(type, weights.data(), rows * columns, stored.data()), report("cache", type, stored);
        if (type == gs::F32 || type == gs::F16) {
            Floats mixed(tokens * 6 * 42);
            k.attention(pool, {x.data(), stored.data(), stored.data(), type, 1, tokens, 6, 2, 100, 38, 42, 70, 0.1f, mixed.data()});
            report("attention", type, mixed);
            k.attention(pool, {x.data(), stored.data(), stored.data(), type, 1, tokens, 6, 2, 100, 38, 42, 70, 0.1f, mixed.data(),
                               false, 50, 3.0f, importance.data(), y.data(), y.data()});
            report("scored attention", type, mixed);
            const int64_t slots_and_starts[] = {1, 70, 0, 3};
            gs::Attention step{x.data(), stored.data(), stored.data(), type, 2, 1, 2, 2, 100, 38, 38, 0, 0.1f, mixed.data()};
            step.slots_and_starts = slots_and_starts;
            k.store_cells(pool, step, y.data(), 38, stored.data()), k.attention(pool, step), report("step", type, mixed);
        }
    }

    // Large enough to meet rounded activations.
    const int64_t tall = 601, odd = 511;
    const Floats large = noise(tall * odd);
    Bytes bfloats(2 * large.size());
    Floats large_product(tokens * tall);
    k.encode({gs::F32, (const unsigned char*)large.data(), tall, odd, 4 * odd, {}}, gs::BF16, {}, nullptr, bfloats.data());
    k.matmul(pool, {{gs::BF16, bfloats.data(), tall, odd, 2 * odd, {}}, 1, x.data(), tokens, offsets, nullptr, true, large_product.data()});
    report("large matmul", gs::BF16, large_product);

    Floats square(37 * 37), lower(37 * 37);
    k.add_products(pool, {weights.data(), weights.data(), square.data(), 300, 37, 37, 37, 1, 37, 37, 1.0f, false}), report("products", 0, square);
    k.factor_block(square.data(), 37, lower.data()), report("factor", 0, lower);
    k.add_products(pool, {weights.data(), weights.data(), square.data(), 301, 37, 37, 1, 301, 37, 37, 0.3f, false, true}), report("rounded products", 0, square);
    Floats moments(37 * 37), upper;
    k.add_moments(pool, weights.data(), 300, 37, moments.data());
    for (int i = 0; i < 37 * 37; i++)
        if (i / 37 <= i % 37) upper.push_back(moments[i]);
    report("moments", 0, upper);

    const int64_t width = 3 * 38, indices[] = {4, 1, 0, 7};
    Floats out(tokens * width);
    k.rms_norm(pool, x.data(), y.data(), 1e-5f, tokens, width, out.data()), report("rms_norm", 0, out);
    k.center(pool, x.data(), tokens, width, out.data()), report("center", 0, out);
    for (int activation = gs::SIGMOID; activation <= gs::SOFTPLUS; activation++) k.activate(pool, activation, x.data(), tokens, width, out.data()), report("activation", activation, out);
    Floats A(importance), state(9 * width);
    for (float& value : A) value = -value;
    const Floats g(tokens * 3 * 9, 0.7f);
    for (int A_columns : {1, 9}) {
        k.scan(pool, {x.data(), y.data(), weights.data(), importance.data(), A_columns == 1 ? importance.data() : nullptr,
                      A_columns == 1 ? nullptr : g.data(), A.data(), 1, tokens, 3, 6, 19, 9, A_columns, state.data(), out.data()});
        report("scan", A_columns, out);
    }
    k.rope(pool, x.data(), y.data(), tokens, tokens, 3, 38, out.data()), report("rope", 0, out);
    k.swiglu(pool, x.data(), y.data(), tokens, width, out.data()), report("swiglu", 0, out);
    k.softmax(pool, x.data(), tokens, width, out.data()), report("softmax", 0, out);
    k.mix(pool, x.data(), indices, y.data(), 2, 2, width, out.data()), report("mix", 0, out);
    k.add_squares(pool, x.data(), indices, 4, width, out.data()), report("add_squares", 0, out);
    k.softmax_statistics(pool, x.data(), y.data(), 5, 2051, out.data()), report("softmax_statistics", 0, out);
    k.gather(pool, {x.data(), 1, tokens, nullptr, nullptr, out.data(), tokens, width, width}), report("gather", 0, out);
    k.add(pool, {x.data(), y.data(), out.data(), tokens, width, columns, columns, width, 0.3f}), report("add", 0, out);
}
