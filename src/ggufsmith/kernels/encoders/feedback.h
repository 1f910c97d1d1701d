// Rounding with error feedback. The columns of a span are rounded from the last position to the first.
// Each one's error moves the targets of those still to come, by as much as they can make up for it.
// quant/methods/gptq.py chooses the order and derives those amounts from the Hessian. Each backend has its own
// loop: cpu/feedback.h and gpu/bodies/feedback.h give the same bytes.

// What all rows share. Each block takes F::size positions in a row.
struct Feedback {
    const int* column;          // of each position, within its block. A group's columns stay side by side.
    const float* importance;    // of each position's error
    const float* coefficients;  // [position][earlier position]: how far that target falls for a unit of error
    int positions;
};

// The nearest entries of a grid come out shorter than their values, by about 1.7 / 4^bits, and that adds up through a
// model. Values are lengthened by half of it before they are rounded. All of it would add more noise than it removes.
template <int Bytes> struct Stretch { static constexpr float value = Stretch<Bytes - 1>::value * 0.9576033f; };  // 4^(-8 / 256)
template <> struct Stretch<0> { static constexpr float value = 0.85f; };

template <class F>
GS_FN vf stretched_target(vf target) {
    if constexpr (EncoderOf<F>::group > 1) target *= 1 + Stretch<F::bytes>::value;
    return bounded(target);
}
