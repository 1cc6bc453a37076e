/* Bringing tokens into a tile, and its sums out to y. Part of tile.h. */

#undef ZIP
#if LANES == 16
#define ZIP(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, \
               n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#elif LANES == 8
#define ZIP(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#else
#define ZIP(n) n, n + 4, n + 1, n + 5
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, n) __builtin_shufflevector(a, b, ZIP(n))
#else
#define INTERLEAVE(a, b, n) __builtin_shuffle(a, b, (Ints){ZIP(n)})
#endif

/* Transpose a LANES x LANES square, by interleaving its top and bottom halves log2(LANES) times. */
INLINE TARGET void NAME(transpose_square)(Ints *rows) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Ints mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], 0);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

/* Set to[word][token] = from[token][word], for up to LANES tokens. The last one fills the rest of
 * each vector. */
static TARGET void NAME(transpose)(const Word *from, size_t tokens, size_t words, Word *to,
                                   size_t stride) {
    size_t word = 0;
    for (; word + LANES <= words; word += LANES) {
        Ints square[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            square[i] = *(const Ints *)(from + least(i, tokens - 1) * words + word);
        NAME(transpose_square)(square);
        UNROLL for (int i = 0; i < LANES; i++) *(Ints *)(to + (word + i) * stride) = square[i];
    }
    for (; word < words; word++)
        for (int i = 0; i < LANES; i++)
            to[word * stride + i] = from[least(i, tokens - 1) * words + word];
}

/* Round one token of the tile to bytes, and return whether it was finite. */
static TARGET bool NAME(round_token)(const Job *job, const float *x, float *range, Word *to) {
    if (job->input_range) memcpy(range, job->input_range, 2 * sizeof(float));
    else NAME(find_range)(x, job->factors, job->inputs, range);
    return NAME(round_line)(x, job->factors, job->inputs, range, (uint8_t *)to);
}

/* Return false if an input that has to be rounded isn't finite. */
static TARGET bool NAME(load_tile)(const Job *job, Tile *tile) {
    const size_t inputs = job->inputs, stride = job->stride, count = tile->count;
    const float *x = job->x + tile->batch * job->tokens * inputs;
    if (job->channels_first) {
        if (count < stride) memset(tile->inputs, 0, inputs * stride * sizeof(Word));
        for (size_t i = 0; i < inputs; i++)
            memcpy(tile->inputs + i * stride, x + i * job->tokens + tile->first, count * sizeof *x);
        return true;
    }
    x += tile->first * inputs;
    if (stride == 1 && job->weight_scales)
        return NAME(round_token)(job, x, tile->ranges[0], tile->inputs);
    if (stride == 1) return memcpy(tile->inputs, x, inputs * sizeof *x);

    for (size_t token = 0; token < stride; token += LANES) {
        size_t first = least(token, count - 1), some = least(LANES, count - first);
        const Word *from = job->weight_scales ? tile->lines : (const Word *)x + first * inputs;
        for (size_t t = first; job->weight_scales && t < first + some; t++) {
            Word *line = tile->lines + (t - first) * words(job);
            if (!NAME(round_token)(job, x + t * inputs, tile->ranges[t], line)) return false;
        }
        NAME(transpose)(from, some, words(job), tile->inputs + token, stride);
    }
    return true;
}

/* Write up to a vector of outputs, from the one at `row`, for `tokens` tokens from `token` on. */
INLINE TARGET void NAME(store_outputs)(const Job *job, const Tile *tile, const Ints *sums,
                                       size_t token, size_t tokens, size_t row, size_t count) {
    const size_t outputs = job->outputs;
    float *y = job->y + (tile->batch * job->tokens + tile->first + token) * outputs + row;
    const Floats bias = job->bias ? NAME(load)(job->bias + row, count) : (Floats){0};
    if (!job->weight_scales) {
        UNROLL for (size_t t = 0; t < tokens; t++)
            NAME(store)(y + t * outputs, (Floats)sums[t] + bias, count);
        return;
    }
    const Floats scales = NAME(load)(job->weight_scales + row, count);
    const Ints weight_sums = (Ints)NAME(load)((const float *)job->weight_sums + row, count);
    UNROLL for (size_t t = 0; t < tokens; t++) {
        const float *range = tile->ranges[token + t];
        NAME(store)(y + t * outputs, NAME(rescale)(sums[t], range, weight_sums, scales, bias), count);
    }
}

static TARGET __attribute__((noinline)) void
NAME(store_edge)(const Job *job, const Tile *tile, const Ints *sums, size_t token, size_t tokens,
                 size_t row, size_t count) {
    for (size_t t = 0; t < tokens; t++)
        NAME(store_outputs)(job, tile, sums + t, token + t, 1, row, count);
}

/* Write one band's outputs, and leave its sums zero. */
static TARGET void NAME(store_band)(const Job *job, const Tile *tile, size_t band) {
    const size_t first = band * BLOCK_ROWS, rows = least(BLOCK_ROWS, job->outputs - first);
    const size_t stride = job->stride, count = tile->count;
    /* A slice's padding may reach rows beyond the last, and zero times infinity isn't zero. */
    memset(tile->sums + rows * stride, 0, -rows % SLICE_ROWS * stride * sizeof(Word));
    if (job->channels_first || stride == 1) {
        float *y = job->y + (tile->batch * job->outputs + first) * job->tokens + tile->first;
        for (size_t r = 0; r < rows && stride > 1; r++) {
            const float *sums = (float *)tile->sums + r * stride;
            const float bias = job->bias ? job->bias[first + r] : 0;
            for (size_t t = 0; t < count; t++) y[r * job->tokens + t] = sums[t] + bias;
        }
        for (size_t r = 0; r < rows && stride == 1; r += LANES)
            NAME(store_outputs)(job, tile, (Ints *)(tile->sums + r), 0, 1, first + r, rows - r);
        memset(tile->sums, 0, rows * stride * sizeof(Word));
        return;
    }
    for (size_t token = 0; token < stride; token += LANES) {
        const size_t tokens = token < count ? least(LANES, count - token) : 0;
        for (size_t r = 0; r < rows; r += LANES) {
            Ints square[LANES], edge[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                Ints *sums = (Ints *)(tile->sums + (r + i) * stride + token);
                square[i] = *sums, *sums = (Ints){0};
            }
            NAME(transpose_square)(square);
            if (tokens == LANES && rows - r >= LANES) {
                NAME(store_outputs)(job, tile, square, token, LANES, first + r, LANES);
                continue;
            }
            UNROLL for (int i = 0; i < LANES; i++) edge[i] = square[i]; /* `square` stays in registers */
            NAME(store_edge)(job, tile, edge, token, tokens, first + r, rows - r);
        }
    }
}
