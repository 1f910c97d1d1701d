// How 32 keys or values enter a quantized KV cache. There is no search: the rules are the formats'
// reference ones, so the cache loses what llama.cpp's does. A backend also defines
// `unsigned float_to_half(float)`.

GS_FN float farthest_from_zero(GS_LOCAL const float* x) {
    float signed_max = 0;
    for (int i = 0; i < 32; i++) signed_max = (x[i] < 0 ? -x[i] : x[i]) > (signed_max < 0 ? -signed_max : signed_max) || x[i] != x[i] ? x[i] : signed_max;
    return signed_max;
}

// Writes the block's scale and returns its inverse.
GS_FN float put_cache_scale(float d, GS_GLOBAL unsigned char* out) {
    const unsigned bits = float_to_half(d);
    out[0] = bits & 255;
    out[1] = bits >> 8;
    return d > 1e-30f || d < -1e-30f ? 1 / d : 0;
}

GS_FN void cache_block(Q8_0, GS_LOCAL const float* x, GS_GLOBAL unsigned char* out) {
    const float signed_max = farthest_from_zero(x), inverse = put_cache_scale((signed_max < 0 ? -signed_max : signed_max) / 127, out);
    for (int i = 0; i < 32; i++) {
        const float t = x[i] * inverse;
        out[2 + i] = int(t < 0 ? t - 0.49999997f : t + 0.49999997f) & 255;  // halves go away from zero
    }
}

GS_FN void cache_block(Q4_0, GS_LOCAL const float* x, GS_GLOBAL unsigned char* out) {
    const float inverse = put_cache_scale(farthest_from_zero(x) / -8, out);
    for (int i = 0; i < 16; i++) {
        const int low = int(x[i] * inverse + 8.5f), high = int(x[i + 16] * inverse + 8.5f);
        out[2 + i] = (low < 15 ? low : 15) | (high < 15 ? high : 15) << 4;
    }
}
