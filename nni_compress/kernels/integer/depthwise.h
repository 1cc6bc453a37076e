/* A convolution with one filter for each channel. Part of per_set.h.
 *
 * Each lane has a channel of its own. The weights are int32, laid out as [vectors][taps][LANES]. */

/* Add to each lane the product of one byte with its weight. */
INLINE TARGET Ints NAME(add_product)(Ints sums, const uint8_t *x, Ints w) {
#ifdef MM
    __m128i bytes = LANES == 16 ? _mm_loadu_si128((const void *)x) : _mm_loadl_epi64((const void *)x);
    sums += (Ints)MM(madd_epi16)(MM(cvtepu8_epi32)(bytes), (Words)w);
    __asm__("" : "+v"(sums)); /* as in `dot` */
    return sums;
#else
    return sums + ((Ints){x[0], x[1], x[2], x[3]} - BYTE_OFFSET) * w;
#endif
}

/* Fill some rows of a strip, which share the loads of the weights. */
INLINE TARGET void NAME(depthwise_tile)(const Convolution *job, NAME(Strip) *strip,
                                        const uint8_t **patches, size_t first, int rows,
                                        int vectors) {
    const size_t taps = job->runs, channel = strip->output;
    const Ints *weights = (const Ints *)job->panels + channel / LANES * taps;
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Ints){0};
    size_t tap = 0;
    do {
        const size_t at = channel + job->run_offsets[tap];
        UNROLL for (int v = 0; v < vectors; v++)
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][v] = NAME(add_product)(sums[r][v], patches[first + r] + at + v * LANES,
                                               weights[v * taps + tap]);
    } while (++tap < taps);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) strip->sums[first + r][v] = sums[r][v];
}

INLINE TARGET void NAME(depthwise_tiles)(const Convolution *job, NAME(Strip) *strip,
                                         const uint8_t **patches, int vectors) {
    size_t r = 0;
    for (; r + TILE_ROWS <= strip->rows; r += TILE_ROWS)
        NAME(depthwise_tile)(job, strip, patches, r, TILE_ROWS, vectors);
    for (; r < strip->rows; r++) NAME(depthwise_tile)(job, strip, patches, r, 1, vectors);
}

/* An item is one strip of positions, with all its channels. */
static TARGET void NAME(depthwise_strips)(void *argument, size_t begin, size_t end) {
    const Convolution *job = argument;
    NAME(Strip) strip;
    const uint8_t *patches[STRIP_ROWS];
    for (size_t item = begin; item < end; item++) {
        strip.position = item * STRIP_ROWS;
        strip.rows = least(STRIP_ROWS, positions(job) - strip.position);
        find_patches(job, strip.position, strip.rows, patches, strip.ranges);
        for (strip.output = 0; strip.output < job->channels; strip.output += strip.count) {
            const size_t left = job->channels - strip.output;
            strip.count = left >= PANEL ? PANEL : least(left, LANES);
            if (left >= PANEL) NAME(depthwise_tiles)(job, &strip, patches, TILE_VECTORS);
            else NAME(depthwise_tiles)(job, &strip, patches, 1);
            NAME(finish)(job, &strip);
        }
    }
}
