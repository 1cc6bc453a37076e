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

/* Finish one vector of a tile's outputs. `count` is a constant, unless it is the last few. */
INLINE TARGET void NAME(finish_column)(const Convolution *job, Ints sums[][TILE_VECTORS],
                                       const float **ranges, size_t rows, size_t position,
                                       size_t output, size_t vector, size_t count) {
    const NAME(Outputs) some = NAME(outputs_at)(job, output + vector * LANES, count);
    for (size_t r = 0; r < rows; r++) NAME(finish)(&some, sums[r][vector], ranges[r], position + r);
}

/* Multiply some patches by one panel. `rows` and `vectors` are constants, so that the sums stay in
 * registers. Meanwhile, weights that are needed later are fetched from `ahead` on. */
INLINE TARGET void NAME(tile)(const Convolution *job, const uint8_t **patches, const int8_t *panel,
                              const int8_t *ahead, Ints out[][TILE_VECTORS], int rows,
                              int vectors) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = (Ints){0};
    for (size_t run = 0; run < job->runs; run++) {
        size_t i = job->run_offsets[run], stop = i + job->run_bytes;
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

static TARGET __attribute__((noinline)) void
NAME(any_tile)(const Convolution *job, const uint8_t **patches, const int8_t *panel,
               const int8_t *ahead, Ints out[][TILE_VECTORS], size_t rows, size_t vectors) {
#define CASE(r, v)                                                                                 \
    if (rows == r && vectors == v && v <= TILE_VECTORS)                                            \
        NAME(tile)(job, patches, panel, ahead, out, r, v <= TILE_VECTORS ? v : 1);
#define CASES(r) CASE(r, 4) CASE(r, 3) CASE(r, 2) CASE(r, 1)
    CASES(TILE_ROWS) CASES(2) CASES(1)
}

/* An item is one block of positions with one panel. Blocks change least often. */
static TARGET void NAME(multiply_blocks)(void *argument, size_t begin, size_t end) {
    const Convolution *job = argument;
    const size_t each = job->outputs / job->groups, own = ceiling(each, PANEL);
    const size_t panels = job->groups * own, block = block_rows(job);
    const size_t depth = job->runs * job->run_bytes, line = job->padded[1] * job->channels;
    for (size_t item = begin; item < end; item++) {
        size_t group = item % panels / own, within = item % own * PANEL;
        size_t output = group * each + within, count = least(PANEL, each - within);
        const uint8_t *x = job->bytes + group * (job->channels / job->groups);
        size_t position = item / panels * block, stop = least(position + block, positions(job));
        size_t column = position % job->result[1], row = position / job->result[1] % job->result[0];
        size_t image = position / job->result[1] / job->result[0];
        const int8_t *panel = job->panels + (group * ceiling(each, LANES) * LANES + within) * depth;
        for (size_t tile = 0, rows; position < stop; position += rows, tile++) {
            rows = stop - position >= TILE_ROWS ? TILE_ROWS : least(2, stop - position);
            const uint8_t *patches[TILE_ROWS];
            const float *ranges[TILE_ROWS];
            for (size_t r = 0; r < rows; r++) {
                patches[r] = x + (image * job->padded[0] + row * job->stride[0]) * line +
                             column * job->stride[1] * job->channels;
                ranges[r] = range_of(job, image);
                if (++column == job->result[1]) column = 0, row++;
                if (row == job->result[0]) row = 0, image++;
            }
            /* Each of the first four tiles fetches a quarter of the next panel. */
            const int8_t *ahead = tile < QUAD ? panel + (QUAD + tile) * depth * PANEL / QUAD : panel;
            Ints sums[TILE_ROWS][TILE_VECTORS];
            NAME(any_tile)(job, patches, panel, ahead, sums, rows, ceiling(count, LANES));
            size_t v = 0, rest = count % LANES;
            for (; v < count / LANES; v++)
                NAME(finish_column)(job, sums, ranges, rows, position, output, v, LANES);
            if (rest) NAME(finish_column)(job, sums, ranges, rows, position, output, v, rest);
        }
    }
}
