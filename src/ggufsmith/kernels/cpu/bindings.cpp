// The Python face of the core. Every size is checked here, so the kernels check none.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "dispatch.h"
#include "pool.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace gs;

namespace {

template <class T, int Dims>
using Array = nb::ndarray<T, nb::ndim<Dims>, nb::c_contig, nb::device::cpu>;
template <int Dims> using In = Array<const float, Dims>;
template <int Dims> using Out = Array<float, Dims>;
template <class T> using Strided = nb::ndarray<T, nb::ndim<2>, nb::device::cpu>;
using Rows = Array<const int64_t, 1>;

void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

template <class A>
bool has_shape(const A& array, std::initializer_list<size_t> shape) {
    return std::equal(shape.begin(), shape.end(), array.shape_ptr(), [](size_t a, int64_t b) { return int64_t(a) == b; });
}

template <class A>
void require_below(const A& indices, size_t limit) {
    auto inside = [=](int64_t i) { return i >= 0 && size_t(i) < limit; };
    require(std::all_of(indices.data(), indices.data() + indices.size(), inside), "an index is out of range");
}

template <class A>
auto data_of(const std::optional<A>& array) { return array ? array->data() : nullptr; }

template <class A>
void require_contiguous_rows(const A& matrix) {
    require(matrix.size() == 0 || matrix.shape(1) == 1 || matrix.stride(1) == 1, "rows must be contiguous");
}

bool is_cache_block(int type) { return type == 2 || type == 8; }  // Q4_0 and Q8_0

// A block type with the tables that kernels/codebooks.py made for it.
struct Type {
    int id;
    std::vector<signed char> codebook;
    std::vector<short> search;
    Tables tables() const { return {codebook.data(), search.data()}; }
};

const Backend& backend_named(const std::string& name) {
    for (const Backend* backend : usable_backends())
        if (name == backend->name) return *backend;
    throw std::invalid_argument("this processor has no instruction set named " + name);
}

void check_signals() {
    nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals()) throw nb::python_error();
}

struct Core {
    const Backend& kernels;
    Pool pool;

    Core(const std::string& name, int threads) : kernels(backend_named(name)), pool(threads, check_signals) {}

    Matrix matrix(const Type& type, const uint8_t* data, size_t rows, size_t columns, size_t row_bytes) const {
        require(row_bytes > 0 && kernels.row_bytes(type.id, columns) == int64_t(row_bytes), "rows do not fit their type");
        return {type.id, data, int64_t(rows), int64_t(columns), int64_t(row_bytes), type.tables()};
    }

    float encode(const Type& from, Array<const uint8_t, 2> data, size_t columns, const Type& to,
                 std::optional<In<1>> importance, Array<uint8_t, 2> out) {
        Matrix source = matrix(from, data.data(), data.shape(0), columns, data.shape(1));
        matrix(to, out.data(), out.shape(0), columns, out.shape(1));
        require(out.shape(0) == data.shape(0) && (!importance || importance->size() == columns), "shapes disagree");
        return kernels.encode(source, to.id, to.tables(), data_of(importance), out.data());
    }

    void decode(const Type& type, Array<const uint8_t, 2> data, Out<2> out) {
        require(out.shape(0) == data.shape(0), "shapes disagree");
        kernels.decode(matrix(type, data.data(), data.shape(0), out.shape(1), data.shape(1)), out.data());
    }

    float amax(const Type& type, Array<const uint8_t, 2> data, size_t columns) {
        return kernels.amax(pool, matrix(type, data.data(), data.shape(0), columns, data.shape(1)));
    }

    // Of each matrix, once it is packed.
    size_t packed_bytes(const Type& type, size_t rows, size_t columns) const {
        require(kernels.row_bytes(type.id, columns) > 0, "rows do not fit their type");
        return kernels.packed_bytes(type.id, rows, columns);
    }

    void require_packed(const Type& type, const uint8_t* data, size_t bytes, size_t rows, size_t columns) const {
        require(bytes == packed_bytes(type, rows, columns) && uintptr_t(data) % 64 == 0, "packed rows do not fit their type");
    }

    void pack(const Type& type, Array<const uint8_t, 3> weights, size_t columns, Array<uint8_t, 3> out) {
        require(has_shape(out, {weights.shape(0), 1}), "shapes disagree");
        require_packed(type, out.data(), out.shape(2), weights.shape(1), columns);
        kernels.pack(pool, matrix(type, weights.data(), weights.shape(1), columns, weights.shape(2)), weights.shape(0), out.data());
    }

    // Packed weights are [matrices, 1, bytes].
    void matmul(const Type& type, Array<const uint8_t, 3> weights, bool packed, In<2> x, std::optional<Rows> offsets,
                std::optional<Rows> token, bool round_input, Out<2> out) {
        const size_t matrices = weights.shape(0), outputs = token ? token->size() : x.shape(0), rows = out.shape(1), columns = x.shape(1);
        const int64_t whole[] = {0, int64_t(outputs)}, *starts = offsets ? offsets->data() : whole;
        require(out.shape(0) == outputs && weights.shape(1) == (packed ? 1 : rows) && (offsets ? offsets->size() : 2) == matrices + 1,
                "shapes disagree");
        require(weights.size() > 0 && starts[0] == 0 && size_t(starts[matrices]) == outputs && std::is_sorted(starts, starts + matrices + 1),
                "offsets must rise from 0 to the row count");
        if (token) require_below(*token, x.shape(0));
        if (packed) require_packed(type, weights.data(), weights.shape(2), rows, columns);
        kernels.matmul(pool, {matrix(type, weights.data(), rows, columns, packed ? kernels.row_bytes(type.id, columns) : weights.shape(2)),
                              int64_t(matrices), x.data(), int64_t(x.shape(0)), starts, data_of(token), round_input, out.data(), packed});
    }

    // `slots_and_starts` are each sequence's slot and start. New keys and values, if there are any, are stored first.
    void attention(In<4> q, std::optional<In<4>> new_k, std::optional<In<4>> new_v, Array<uint8_t, 4> k, Array<uint8_t, 4> v, int type,
                   const std::vector<std::array<int64_t, 2>>& slots_and_starts, float scale, bool causal, int window, float softcap,
                   std::optional<In<1>> slopes, std::optional<In<1>> sinks, std::optional<In<3>> mask, Out<4> out) {
        const size_t sequences = q.shape(0), tokens = q.shape(1), heads = q.shape(2), key_size = q.shape(3), value_size = out.shape(3);
        const size_t slots = k.shape(0), kv_heads = k.shape(1), capacity = k.shape(2);
        require(type == F32 || type == F16 || is_cache_block(type), "a cache cannot have this type");
        require(k.size() > 0 && v.size() > 0 && window >= 0 && window <= 1 << 30 && (!slopes || slopes->size() == heads) &&
                (!sinks || sinks->size() == heads), "options disagree");
        require(heads % kv_heads == 0 && slots_and_starts.size() == sequences && has_shape(out, {sequences, tokens, heads}) &&
                has_shape(k, {slots, kv_heads, capacity, size_t(kernels.row_bytes(type, key_size))}) &&
                has_shape(v, {slots, kv_heads, capacity, size_t(kernels.row_bytes(type, value_size))}) &&
                (!new_k || has_shape(*new_k, {sequences, tokens, kv_heads, key_size})) &&
                (!new_v || has_shape(*new_v, {sequences, tokens, kv_heads, value_size})), "shapes disagree");
        for (auto [slot, start] : slots_and_starts) {
            require(size_t(slot) < slots && size_t(start) <= capacity && tokens <= capacity - start, "shapes disagree");
            require(!mask || has_shape(*mask, {mask->shape(0) == 1 ? 1 : sequences, tokens, start + tokens}), "options disagree");
        }
        const Attention a{q.data(), k.data(), v.data(), type, int64_t(sequences), int64_t(tokens), int64_t(heads), int64_t(kv_heads),
                          int64_t(capacity), int64_t(key_size), int64_t(value_size), 0, scale, out.data(), causal, window, softcap,
                          data_of(slopes), data_of(sinks), data_of(mask), mask ? int64_t(mask->shape(0)) : 1, (const int64_t*)slots_and_starts.data()};
        if (new_k) kernels.store_cells(pool, a, new_k->data(), key_size, k.data());
        if (new_v) kernels.store_cells(pool, a, new_v->data(), value_size, v.data());
        kernels.attention(pool, a);
    }

    void cache_blocks(int type, In<2> x, Array<uint8_t, 2> out) {
        require(is_cache_block(type) && out.size() > 0 && has_shape(out, {x.shape(0), size_t(kernels.row_bytes(type, x.shape(1)))}),
                "shapes disagree");
        kernels.cache_blocks(type, x.data(), x.size(), out.data());
    }

    void rms_norm(In<2> x, In<1> weight, float epsilon, Out<2> out) {
        require(weight.size() == x.shape(1) && out.size() == x.size(), "shapes disagree");
        kernels.rms_norm(pool, x.data(), weight.data(), epsilon, x.shape(0), x.shape(1), out.data());
    }

    void hadamard(In<2> x, In<1> scales, int64_t block, Out<2> out) {
        require(scales.size() == x.shape(1) && out.size() == x.size(), "shapes disagree");
        require(block > 0 && !(block & (block - 1)) && x.shape(1) % block == 0, "the block is no power of two that divides a row");
        kernels.hadamard(pool, x.data(), scales.data(), block, x.shape(0), x.shape(1), out.data());
    }

    void center(In<2> x, Out<2> out) {
        require(out.size() == x.size(), "shapes disagree");
        kernels.center(pool, x.data(), x.shape(0), x.shape(1), out.data());
    }

    void activate(int activation, In<2> x, Out<2> out) {
        require(out.size() == x.size(), "shapes disagree");
        kernels.activate(pool, activation, x.data(), x.shape(0), x.shape(1), out.data());
    }

    void scan(In<4> q, In<4> k, In<4> v, In<3> dt, std::optional<In<3>> beta, std::optional<In<4>> g, In<2> A,
              Out<3> state, Out<4> out) {
        const size_t sequences = v.shape(0), tokens = v.shape(1), heads = v.shape(2), groups = q.shape(2), size = q.shape(3);
        require(q.size() > 0 && v.size() > 0 && heads % groups == 0 && has_shape(q, {sequences, tokens}) &&
                has_shape(k, {sequences, tokens, groups, size}) && has_shape(dt, {sequences, tokens, heads}) &&
                (!beta || beta->size() == dt.size()) && (!g || g->size() == k.size()) &&
                has_shape(A, {heads, A.shape(1) == 1 ? 1 : size}) &&
                has_shape(state, {sequences, size, heads * v.shape(3)}) && out.size() == v.size(), "shapes disagree");
        kernels.scan(pool, {q.data(), k.data(), v.data(), dt.data(), data_of(beta), data_of(g), A.data(), int64_t(sequences),
                            int64_t(tokens), int64_t(groups), int64_t(heads), int64_t(v.shape(3)), int64_t(size),
                            int64_t(A.shape(1)), state.data(), out.data()});
    }

    void rope(In<4> x, In<3> cos_sin, Out<4> out) {
        require(x.shape(3) % 2 == 0 && has_shape(cos_sin, {x.shape(1), x.shape(3) / 2, 2}) && out.size() == x.size(), "shapes disagree");
        kernels.rope(pool, x.data(), cos_sin.data(), x.shape(0) * x.shape(1), x.shape(1), x.shape(2), x.shape(3), out.data());
    }

    void swiglu(In<2> gate, In<2> up, Out<2> out) {
        require(up.size() == gate.size() && out.size() == gate.size(), "shapes disagree");
        kernels.swiglu(pool, gate.data(), up.data(), gate.shape(0), gate.shape(1), out.data());
    }

    void softmax(In<2> x, Out<2> out) {
        require(x.shape(1) > 0 && out.size() == x.size(), "shapes disagree");
        kernels.softmax(pool, x.data(), x.shape(0), x.shape(1), out.data());
    }

    void softmax_statistics(In<2> logits, std::optional<In<2>> others, Out<2> out) {
        const size_t rows = logits.shape(0);
        const size_t columns = logits.shape(1);
        require(columns > 0 && columns <= 1 << 24, "a row must have from 1 to 2^24 logits");  // an index is returned as a float
        require(has_shape(out, {rows, 4}) && (!others || has_shape(*others, {rows, columns})), "shapes disagree");
        kernels.softmax_statistics(pool, logits.data(), data_of(others), rows, columns, out.data());
    }

    void gather(Strided<const float> x, std::optional<Rows> rows, std::optional<Rows> columns, Strided<float> out) {
        require(has_shape(out, {rows ? rows->size() : x.shape(0), columns ? columns->size() : x.shape(1)}), "shapes disagree");
        if (rows) require_below(*rows, x.shape(0));
        if (columns) require_below(*columns, x.shape(1));
        require_contiguous_rows(out);
        kernels.gather(pool, {x.data(), x.stride(0), x.stride(1), data_of(rows), data_of(columns), out.data(),
                              int64_t(out.shape(0)), int64_t(out.shape(1)), out.stride(0)});
    }

    void add(Strided<const float> x, Strided<const float> y, float factor, Strided<float> out) {
        require(has_shape(y, {x.shape(0), x.shape(1)}) && has_shape(out, {x.shape(0), x.shape(1)}), "shapes disagree");
        require_contiguous_rows(x);
        require_contiguous_rows(y);
        require_contiguous_rows(out);
        kernels.add(pool, {x.data(), y.data(), out.data(), int64_t(x.shape(0)), int64_t(x.shape(1)), x.stride(0), y.stride(0), out.stride(0), factor});
    }

    void mix(In<2> x, Array<const int64_t, 2> indices, In<2> weights, Out<2> out) {
        require(weights.size() == indices.size() && has_shape(out, {indices.shape(0), x.shape(1)}), "shapes disagree");
        require_below(indices, x.shape(0));
        kernels.mix(pool, x.data(), indices.data(), weights.data(), indices.shape(0), indices.shape(1), x.shape(1), out.data());
    }

    void add_squares(In<2> x, std::optional<Rows> token, Out<1> sums) {
        require(sums.size() == x.shape(1), "shapes disagree");
        if (token) require_below(*token, x.shape(0));
        kernels.add_squares(pool, x.data(), data_of(token), token ? token->size() : x.shape(0), x.shape(1), sums.data());
    }

    void add_products(Strided<const float> a, Strided<const float> b, float factor, bool upper, Strided<float> c, bool round_operands) {
        require(a.shape(0) == b.shape(0) && has_shape(c, {a.shape(1), b.shape(1)}), "shapes disagree");
        if (a.size() == 0 || c.size() == 0) return;
        require(b.shape(1) == 1 || (b.stride(1) == 1 && c.stride(1) == 1), "rows must be contiguous");
        kernels.add_products(pool, {a.data(), b.data(), c.data(), int64_t(a.shape(0)), int64_t(c.shape(0)), int64_t(c.shape(1)),
                                    a.stride(0), a.stride(1), b.stride(0), c.stride(0), factor, upper, round_operands});
    }

    void add_moments(In<2> x, Out<2> c) {
        require(has_shape(c, {x.shape(1), x.shape(1)}), "shapes disagree");
        kernels.add_moments(pool, x.data(), x.shape(0), x.shape(1), c.data());
    }

    bool factor_block(Out<2> r, Out<2> lower) {
        require(r.shape(0) == r.shape(1) && lower.size() == r.size(), "shapes disagree");
        return kernels.factor_block(r.data(), r.shape(0), lower.data());
    }

    void round_span(const Type& type, Out<2> values, Array<const int32_t, 1> column, In<1> importance, In<2> coefficients, Array<uint8_t, 2> out) {
        const size_t positions = values.shape(0), bytes = kernels.row_bytes(type.id, positions);
        require(type.id != COARSE && positions <= 256 && bytes > 0 && has_shape(out, {values.shape(1), bytes}) && has_shape(coefficients, {positions, positions}) &&
                column.size() == positions && importance.size() == positions, "shapes disagree");
        size_t block = 32;
        while (!kernels.row_bytes(type.id, block)) block *= 2;
        const size_t group = type.search.empty() ? 1 : 8;
        std::vector<bool> seen(positions);
        for (size_t position = 0; position < positions; position++) {
            const size_t at = position / block * block + column(position);
            require(size_t(column(position)) < block && !seen[at] && at % group == position % group, "the order does not fit the type");
            seen[at] = true;
        }
        kernels.round_span(pool, {type.id, type.tables(), values.data(), int64_t(positions), int64_t(values.shape(1)), column.data(),
                                  importance.data(), coefficients.data(), out.data()});
    }
};

}  // namespace

NB_MODULE(_core, m) {
    nb::set_leak_warnings(false);  // cached objects may outlive the module at exit

    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Backend* backend : usable_backends()) names.push_back(backend->name);
        return names;
    });

    nb::class_<Type>(m, "Type").def("__init__", [](Type* self, int id, Array<const int8_t, 1> codebook, Array<const int16_t, 1> search) {
        new (self) Type{id, {codebook.data(), codebook.data() + codebook.size()}, {search.data(), search.data() + search.size()}};
    });

    // An output is never converted, since the result would go to the copy.
    const auto out = "out"_a.noconvert();
    const nb::call_guard<nb::gil_scoped_release> unlocked;
    nb::class_<Core>(m, "Core")
        .def(nb::init<const std::string&, int>())
        .def("encode", &Core::encode, "source"_a, "data"_a, "columns"_a, "target"_a, "importance"_a.none(), out, unlocked)
        .def("decode", &Core::decode, "type"_a, "data"_a, out, unlocked)
        .def("amax", &Core::amax, "type"_a, "data"_a, "columns"_a, unlocked)
        .def("packed_bytes", &Core::packed_bytes, "type"_a, "rows"_a, "columns"_a)
        .def("pack", &Core::pack, "type"_a, "weights"_a, "columns"_a, out, unlocked)
        .def("matmul", &Core::matmul, "type"_a, "weights"_a, "packed"_a, "x"_a, "offsets"_a.none(), "token"_a.none(), "round_input"_a,
             out, unlocked)
        .def("attention", &Core::attention, "q"_a, "new_k"_a.none(), "new_v"_a.none(), "k"_a.noconvert(), "v"_a.noconvert(), "type"_a,
             "slots_and_starts"_a, "scale"_a, "causal"_a, "window"_a, "softcap"_a, "slopes"_a.none(), "sinks"_a.none(), "mask"_a.none(), out, unlocked)
        .def("cache_blocks", &Core::cache_blocks, "type"_a, "x"_a, out, unlocked)
        .def("rms_norm", &Core::rms_norm, "x"_a, "weight"_a, "epsilon"_a, out, unlocked)
        .def("hadamard", &Core::hadamard, "x"_a, "scales"_a, "block"_a, out, unlocked)
        .def("center", &Core::center, "x"_a, out, unlocked)
        .def("activate", &Core::activate, "activation"_a, "x"_a, out, unlocked)
        .def("scan", &Core::scan, "q"_a, "k"_a, "v"_a, "dt"_a, "beta"_a.none(), "g"_a.none(), "A"_a, "state"_a.noconvert(), out, unlocked)
        .def("rope", &Core::rope, "x"_a, "cos_sin"_a, out, unlocked)
        .def("swiglu", &Core::swiglu, "gate"_a, "up"_a, out, unlocked)
        .def("softmax", &Core::softmax, "x"_a, out, unlocked)
        .def("softmax_statistics", &Core::softmax_statistics, "logits"_a, "others"_a.none(), out, unlocked)
        .def("gather", &Core::gather, "x"_a, "rows"_a.none(), "columns"_a.none(), out, unlocked)
        .def("add", &Core::add, "x"_a, "y"_a, "factor"_a, out, unlocked)
        .def("mix", &Core::mix, "x"_a, "indices"_a, "weights"_a, out, unlocked)
        .def("add_squares", &Core::add_squares, "x"_a, "token"_a.none(), out, unlocked)
        .def("add_products", &Core::add_products, "a"_a, "b"_a, "factor"_a, "upper"_a, out, "round_operands"_a = false, unlocked)
        .def("add_moments", &Core::add_moments, "x"_a, out, unlocked)
        .def("factor_block", &Core::factor_block, "r"_a.noconvert(), out, unlocked)
        .def("round_span", &Core::round_span, "type"_a, "values"_a.noconvert(), "column"_a, "importance"_a, "coefficients"_a, out, unlocked);
}
