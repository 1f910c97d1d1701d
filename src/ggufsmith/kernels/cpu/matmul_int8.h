// Matmul straight on quantized weights, stored or packed.

template <class P, class Narrow>
GS_APART void matmul_int8(Pool& pool, const Matmul& job, typename P::Unpack unpack, const Coding& coding) {
    const int64_t runs = job.weights.columns / P::run;
    const typename P::Inputs inputs(pool, job, P::run, [&](const float* x, typename P::Input& out) { out.round(x, coding.bias); });
    for_each_strip(pool, job, runs * sizeof(Narrow), [&](const Strip& strip) {
        if (job.packed && strip.count == 1) return Narrow::template multiply<1>(strip, coding, inputs);
        if (job.packed && strip.count == 2) return Narrow::template multiply<2>(strip, coding, inputs);
        const int64_t held = strip.count <= FEW_TOKENS ? least(SPAN / P::run, runs) : runs;
        P* panels = (P*)scratch(Scratch::task, held * sizeof(P) + FEW_TOKENS * sizeof(vf[STRIP]));
        for (int64_t first = 0; first < runs; first += held) {
            const int64_t count = least(held, runs - first);
            if (!job.packed && strip.count <= FEW_TOKENS) strip.prefetch(first, count, runs);
            for (int64_t i = 0; i < count; i++) {
                if (job.packed) ((const Narrow*)strip.data())[first + i].widen(coding, panels[i]);
                else panels[i].fill(unpack, coding.bias, strip.weights, strip.row, first + i), panels[i].fold(coding.bias);
            }
            P::multiply(strip, panels, first, count, inputs, (vf(*)[STRIP])(panels + held));
        }
    });
}

template <class P, class Narrow>
GS_APART void pack_blocks(const Matrix& m, int64_t row, typename P::Unpack unpack, const Coding& coding, Narrow* out) {
    P panel;
    for (int64_t index = 0; index < m.columns / P::run; index++) panel.fill(unpack, coding.bias, m, row, index), out[index].narrow(panel, coding);
}
