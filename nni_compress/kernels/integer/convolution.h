/* The two phases of `convolve`: rounding the input, and multiplying it. Part of per_set.h.
 *
 * The weights are in panels of PANEL outputs, each laid out as [quads][outputs][QUAD]. The last
 * panel of each group has only as many vectors as it needs. */

/* Fill lines of the scratch space. Without an `input_range`, an item is a whole image. */
static TARGET void NAME(round_lines)(void *argument, size_t begin, size_t end) {
    Convolution *job = argument;
    const size_t lines = job->padded[0], count = job->width * job->channels;
    const size_t left = job->before[1] * job->channels, whole = job->padded[1] * job->channels;
    const size_t each = job->input_range ? 1 : lines;
    for (size_t index = begin * each; index < end * each; index++) {
        size_t image = index / lines, line = index % lines - job->before[0];
        size_t first = image * job->height * count;
        float *own = job->ranges + 2 * image;
        const float *range = job->input_range ? job->input_range : own, *x = job->x;
        if (range == own && index % lines == 0)
            NAME(find_range)(x + first, job->factors, job->height * count, own);

        uint8_t *to = job->scratch + index * whole;
        bool is_padding = line >= job->height; /* above the image, `line` has wrapped around */
        if (is_padding || whole > count) memset(to, (int)range[1], whole);
        if (is_padding) continue;
        if (job->is_rounded) memcpy(to + left, (uint8_t *)job->x + first + line * count, count);
        else if (!NAME(round_line)(x + first + line * count, job->factors, count, range, to + left))
            job->is_not_finite = true;
    }
}

/* Multiply some patches by one panel. `rows` and `vectors` are constants, so that the sums stay in
 * registers. Meanwhile, weights that are needed later are fetched from `ahead` on. */
INLINE TARGET void NAME(tile)(const Convolution *job, const uint8_t **patches, const int8_t *panel,
                              const int8_t *ahead, size_t first, Ints out[][TILE_VECTORS], int rows,
                              int vectors) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Ints){0};
    for (size_t run = 0; run < job->runs; run++) {
        size_t i = first + job->run_offsets[run], stop = i + job->run_bytes;
        do {
            Ints w[TILE_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) w[v] = ((const Ints *)panel)[v];
            panel += vectors * sizeof(Ints);
            if (rows == TILE_ROWS) __builtin_prefetch(ahead += PANEL, 0, 2);
            UNROLL for (int r = 0; r < rows; r++) {
                int32_t quad;
                memcpy(&quad, patches[r] + i, QUAD);
                Ints x = (Ints){0} + quad;
                UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = NAME(dot)(sums[r][v], x, w[v]);
            }
        } while ((i += QUAD) < stop);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) out[r][v] = sums[r][v];
}

/* Fill a strip. A group's channels start at `first`. In the first strip of a block, each of the
 * first four tiles fetches a quarter of the next panel. */
INLINE TARGET void NAME(tiles)(const Convolution *job, NAME(Strip) *strip, const uint8_t **patches,
                               const int8_t *panel, size_t first, bool fetches, int vectors) {
    const size_t rows = strip->rows, quarter = job->runs * job->run_bytes * PANEL / QUAD;
    size_t r = 0;
    for (size_t tile = 0; r + TILE_ROWS <= rows; r += TILE_ROWS, tile++) {
        const int8_t *ahead = panel + (fetches && tile < QUAD) * (QUAD + tile) * quarter;
        NAME(tile)(job, patches + r, panel, ahead, first, strip->sums + r, TILE_ROWS, vectors);
    }
    for (; r + 2 <= rows; r += 2)
        NAME(tile)(job, patches + r, panel, panel, first, strip->sums + r, 2, vectors);
    if (r < rows) NAME(tile)(job, patches + r, panel, panel, first, strip->sums + r, 1, vectors);
}

static TARGET __attribute__((noinline)) void
NAME(any_tiles)(const Convolution *job, NAME(Strip) *strip, const uint8_t **patches,
                const int8_t *panel, size_t first, bool fetches) {
#define CASE(v)                                                                                    \
    if (v <= TILE_VECTORS && v == ceiling(strip->count, LANES))                                    \
        NAME(tiles)(job, strip, patches, panel, first, fetches, v <= TILE_VECTORS ? v : 1);
    CASE(1) CASE(2) CASE(3) CASE(4)
}

/* An item is one block of positions with one panel. Blocks change least often. */
static TARGET void NAME(multiply_blocks)(void *argument, size_t begin, size_t end) {
    const Convolution *job = argument;
    const size_t each = job->outputs / job->groups, own = ceiling(each, PANEL);
    const size_t panels = job->groups * own, block = block_rows(job);
    const size_t depth = job->runs * job->run_bytes, width = job->channels / job->groups;
    NAME(Strip) strip;
    const uint8_t *patches[STRIP_ROWS];
    for (size_t item = begin; item < end; item++) {
        size_t group = item % panels / own, within = item % own * PANEL;
        size_t start = item / panels * block, stop = least(start + block, positions(job));
        const int8_t *panel = job->panels + (group * ceiling(each, LANES) * LANES + within) * depth;
        strip.output = group * each + within, strip.count = least(PANEL, each - within);
        for (strip.position = start; strip.position < stop; strip.position += STRIP_ROWS) {
            strip.rows = least(STRIP_ROWS, stop - strip.position);
            find_patches(job, strip.position, strip.rows, patches, strip.ranges);
            NAME(any_tiles)(job, &strip, patches, panel, group * width, strip.position == start);
            NAME(finish)(job, &strip);
        }
    }
}
