/* Turning sums into a convolution's outputs, with any activation function. Part of per_set.h. */

/* Return e to the power of `x`, within two parts in ten million. */
INLINE TARGET Floats NAME(exponential)(Floats x) {
    x = NAME(lower)(NAME(higher)(x, (Floats){0} - 80), (Floats){0} + 80);
    Ints power = NAME(nearest)(x * 1.44269504f);
    Floats r = x - __builtin_convertvector(power, Floats) * 0.693147181f, series = {0};
    UNROLL for (int k = 6; k > 0; k--) series = (series + 1) * r * (1.0f / k);
    return (series + 1) * (Floats)((power + 127) << 23);
}

INLINE TARGET Floats NAME(activate)(Floats y, size_t function) {
    const Floats zero = {0}, six = zero + 6;
    if (function == RELU) return NAME(higher)(y, zero);
    if (function == RELU6) return NAME(lower)(NAME(higher)(y, zero), six);
    if (function == HARDSWISH) return y * NAME(lower)(NAME(higher)(y + 3, zero), six) * (1.0f / 6);
    return y / (NAME(exponential)(-y) + 1);
}

/* Up to a vector of outputs, and all that they need at any position. */
typedef struct {
    Ints weight_sums;
    Floats scales, bias;
    char *y;
    size_t count, function, stride;
    float inverse, zero; /* of the range, if the outputs are bytes */
} NAME(Outputs);

INLINE TARGET NAME(Outputs) NAME(outputs_at)(const Convolution *job, size_t first, size_t count) {
    const float *range = job->output_range;
    const size_t size = range ? 1 : sizeof(float);
    return (NAME(Outputs)){
        *(const Ints *)(job->weight_sums + first),
        NAME(load)(job->weight_scales + first, count),
        job->bias ? NAME(load)(job->bias + first, count) : (Floats){0},
        (char *)job->y + first * size,
        count,
        job->function,
        job->outputs * size,
        range ? 1 / range[0] : 0,
        range ? range[1] : 0,
    };
}

/* Scale the sums of one position back to floats, and store those, or their activation's bytes. */
INLINE TARGET void NAME(finish)(const NAME(Outputs) *some, Ints sums, const float *range,
                                size_t position) {
    Floats y = NAME(rescale)(sums, range, some->weight_sums, some->scales, some->bias);
    void *to = some->y + position * some->stride;
    if (!some->inverse) return NAME(store)(to, y, some->count);
    y = NAME(activate)(y, some->function) * some->inverse;
    NAME(store_bytes)(to, y, some->zero, some->count);
}
