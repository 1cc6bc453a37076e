/* Turning sums into a convolution's outputs, with any activation function. Part of per_set.h. */

/* Return e to the power of `x`, within two parts in ten million. */
INLINE TARGET Floats NAME(exponential)(Floats x) {
    x = NAME(lower)(NAME(higher)(x, (Floats){0} - 80), (Floats){0} + 80);
    Ints power = NAME(nearest)(x * 1.44269504f);
    Floats r = x - __builtin_convertvector(power, Floats) * 0.693147181f, series = {0};
    UNROLL for (int k = 6; k > 0; k--) series = (series + 1) * r * (1.0f / k);
    return (series + 1) * (Floats)((power + 127) << 23);
}

/* ReLU and ReLU6 are left to the rounding, which clamps anyway. */
INLINE TARGET Floats NAME(activate)(Floats y, int function) {
    const Floats zero = {0}, six = zero + 6;
    if (function == HARDSWISH) return y * NAME(lower)(NAME(higher)(y + 3, zero), six) * (1.0f / 6);
    if (function == SILU) return y / (NAME(exponential)(-y) + 1);
    return y;
}

/* The sums of some adjacent outputs at consecutive positions. They wait here to be finished
 * together, since setting that up takes longer than a shallow product does. */
typedef struct {
    size_t output, count, position, rows;
    const float *ranges[STRIP_ROWS];
    Ints sums[STRIP_ROWS][TILE_VECTORS] __attribute__((aligned(CACHE_LINE)));
} NAME(Strip);

/* `vectors` and `function` are constants, and so is `count` unless it is less than a vector. */
INLINE TARGET void NAME(finish_vectors)(const Convolution *job, const NAME(Strip) *strip,
                                        size_t first, int vectors, size_t count, int function) {
    const size_t output = strip->output + first * LANES, rows = strip->rows, width = job->outputs;
    Ints weight_sums[TILE_VECTORS];
    Floats scales[TILE_VECTORS], bias[TILE_VECTORS];
    UNROLL for (int v = 0; v < vectors; v++) {
        size_t at = output + v * LANES;
        weight_sums[v] = *(const Ints *)(job->weight_sums + at);
        scales[v] = NAME(load)(job->weight_scales + at, count);
        bias[v] = job->bias ? NAME(load)(job->bias + at, count) : (Floats){0};
    }
    const float *range = job->output_range;
    const float inverse = range ? 1 / range[0] : 0, zero = range ? range[1] : 0;
    const float low = function == RELU ? 0 : -zero;
    const float high = job->function == RELU6 && 6 * inverse < 255 - zero ? 6 * inverse : 255 - zero;
    void *y = job->y;
    for (size_t r = 0, at = strip->position * width + output; r < rows;) {
        const float *shared = strip->ranges[r], own[] = {shared[0], shared[1]};
        do { /* the compiler takes all that depends only on the range out of this loop */
            UNROLL for (int v = 0; v < vectors; v++) {
                Ints sums = strip->sums[r][first + v];
                Floats values = NAME(rescale)(sums, own, weight_sums[v], scales[v], bias[v]);
                if (function == NONE) NAME(store)((float *)y + at + v * LANES, values, count);
                else NAME(store_between)((uint8_t *)y + at + v * LANES,
                                         NAME(activate)(values, function) * inverse, low, high, zero,
                                         count);
            }
            at += width;
        } while (++r < rows && strip->ranges[r] == shared);
    }
}

INLINE TARGET void NAME(finish_as)(const Convolution *job, const NAME(Strip) *strip, int function) {
    const size_t whole = strip->count / LANES, rest = strip->count % LANES;
    if (whole == TILE_VECTORS)
        return NAME(finish_vectors)(job, strip, 0, TILE_VECTORS, LANES, function);
    for (size_t v = 0; v < whole; v++) NAME(finish_vectors)(job, strip, v, 1, LANES, function);
    if (rest) NAME(finish_vectors)(job, strip, whole, 1, rest, function);
}

/* Scale the sums back to floats, and store those, or the bytes of their activation. */
static TARGET __attribute__((noinline)) void NAME(finish)(const Convolution *job,
                                                          const NAME(Strip) *strip) {
    if (!job->output_range) NAME(finish_as)(job, strip, NONE);
    else if (job->function == HARDSWISH) NAME(finish_as)(job, strip, HARDSWISH);
    else if (job->function == SILU) NAME(finish_as)(job, strip, SILU);
    else NAME(finish_as)(job, strip, RELU);
}
