// Functions of one value. `Activation` in kernels/operands.py numbers them.

GS_FN vf sigmoid(vf x) {
    const vf e = exp_negative(-magnitude(x));
    return (x < 0.0f ? e : splat(1)) / (1.0f + e);
}

// Near zero the exponential form cancels, and the series takes over.
GS_FN vf hyperbolic_tangent(vf x) {
    const vf e = exp_negative(magnitude(x) * -2.0f), far = (1.0f - e) / (1.0f + e), xx = x * x;
    const vf series = fma(fma(fma(xx, splat(-17.0f / 315), splat(2.0f / 15)), xx, splat(-1.0f / 3)) * xx, x, x);
    return xx < 0.04f ? series : x < 0.0f ? -far : far;
}

// ln(1 + e) is twice the inverse hyperbolic tangent of e / (2 + e), which is at most a third.
GS_FN vf softplus(vf x) {
    const vf e = exp_negative(-magnitude(x)), z = e / (2.0f + e);
    vf series = {};
    for (int odd = 13; odd > 0; odd -= 2) series = fma(series, z * z, splat(2.0f / odd));
    return fma(series, z, vmax(x, splat(0)));
}

GS_FN vf activated(int activation, vf x) {
    switch (activation) {
        case SIGMOID: return sigmoid(x);
        case SILU: return x * sigmoid(x);
        case GELU: return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
        case TANH: return hyperbolic_tangent(x);
        default: return softplus(x);
    }
}
