/* A convolution with one filter for each channel. Part of per_set.h.
 *
 * Each lane has a channel of its own. The weights are int32, laid out as [vectors][taps][LANES]. */

#define PIXELS 4 /* that share the load of a weight */

/* Add to each lane the product of one byte with its weight. */
INLINE TARGET Ints NAME(add_product)(Ints sums, const uint8_t *x, Ints w) {
#ifdef MM
    __m128i bytes = LANES == 16 ? _mm_loadu_si128((const void *)x) : _mm_loadl_epi64((const void *)x);
    return sums + (Ints)MM(madd_epi16)(MM(cvtepu8_epi32)(bytes), (Words)w);
#else
    return sums + ((Ints){x[0], x[1], x[2], x[3]} - BYTE_OFFSET) * w;
#endif
}

INLINE TARGET void NAME(depthwise_pixels)(const Convolution *job, const NAME(Outputs) *some,
                                          const uint8_t *x, const Ints *weights,
                                          const float *range, size_t position, int pixels) {
    const size_t step = job->stride[1] * job->channels;
    Ints sums[PIXELS] = {0};
    for (size_t tap = 0; tap < job->runs; tap++) {
        const uint8_t *from = x + job->run_offsets[tap];
        UNROLL for (int p = 0; p < pixels; p++)
            sums[p] = NAME(add_product)(sums[p], from + p * step, weights[tap]);
    }
    UNROLL for (int p = 0; p < pixels; p++) NAME(finish)(some, sums[p], range, position + p);
}

INLINE TARGET void NAME(depthwise_line)(const Convolution *job, size_t item, size_t channel,
                                        size_t count) {
    const size_t image = item / job->result[0], row = item % job->result[0], width = job->result[1];
    const size_t line = job->padded[1] * job->channels, step = job->stride[1] * job->channels;
    const uint8_t *x = job->bytes + (image * job->padded[0] + row * job->stride[0]) * line + channel;
    const Ints *weights = (const Ints *)job->panels + channel / LANES * job->runs;
    const float *given = range_of(job, image), range[] = {given[0], given[1]};
    const NAME(Outputs) some = NAME(outputs_at)(job, channel, count);
    size_t at = 0, first = item * width;
    for (; at + PIXELS <= width; at += PIXELS)
        NAME(depthwise_pixels)(job, &some, x + at * step, weights, range, first + at, PIXELS);
    for (; at < width; at++)
        NAME(depthwise_pixels)(job, &some, x + at * step, weights, range, first + at, 1);
}

/* An item is one line of an output image. */
static TARGET void NAME(depthwise_lines)(void *argument, size_t begin, size_t end) {
    const Convolution *job = argument;
    const size_t whole = job->channels - job->channels % LANES;
    for (size_t item = begin; item < end; item++) {
        for (size_t channel = 0; channel < whole; channel += LANES)
            NAME(depthwise_line)(job, item, channel, LANES);
        if (whole < job->channels) NAME(depthwise_line)(job, item, whole, job->channels - whole);
    }
}
