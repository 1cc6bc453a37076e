/* Integer weights with float inputs, read as they are stored. Part of vectors.h.
 *
 * A group's size is a multiple of the vector. An item is one row of the weight. */

INLINE TARGET void NAME(expand_row)(const Expansion *job, size_t row, size_t bits) {
    const size_t inputs = job->inputs, size = job->group_size;
    const uint8_t *codes = job->codes + row * inputs * bits / 8;
    const float *scale = job->scales + row * (inputs / size);
    float *y = job->y + row * inputs;
    for (size_t start = 0; start < inputs; start += size, scale++)
        for (size_t i = start; i < start + size; i += LANES)
            *(Floats *)(y + i) = NAME(reorder)(NAME(load_weights)(codes, i, bits), bits, true) * *scale;
}

static TARGET void NAME(expand_rows)(void *argument, size_t begin, size_t end) {
    const Expansion *job = argument;
    for (size_t row = begin; row < end; row++) {
        if (job->bits == 8) NAME(expand_row)(job, row, 8);
        else NAME(expand_row)(job, row, 4);
    }
}

/* Multiply one token by `rows` rows, which share its loads. */
INLINE TARGET void NAME(dot_rows)(const Expansion *job, size_t token, size_t row, int rows,
                                  size_t bits) {
    const size_t inputs = job->inputs, size = job->group_size, groups = inputs / size;
    const size_t width = inputs * bits / 8;
    const uint8_t *codes = job->codes + row * width;
    const float *x = job->x + token * inputs, *scale = job->scales + row * groups;
    Floats totals[DOT_ROWS] = {0};
    for (size_t start = 0; start < inputs; start += size, scale++) {
        Floats sums[DOT_ROWS] = {0};
        for (size_t i = start; i < start + size; i += LANES) {
            _mm_prefetch(codes + 2 * rows * width + i * rows * bits / 8, _MM_HINT_T0);
            Floats values = NAME(reorder)(*(const Floats *)(x + i), bits, false);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r] += NAME(load_weights)(codes + r * width, i, bits) * values;
        }
        UNROLL for (int r = 0; r < rows; r++) totals[r] += sums[r] * scale[r * groups];
    }
    float *y = job->y + token * job->outputs + row;
    UNROLL for (int r = 0; r < rows; r++)
        y[r] = NAME(sum_of)(totals[r]) + (job->bias ? job->bias[row + r] : 0);
}

static TARGET void NAME(multiply_rows)(void *argument, size_t begin, size_t end) {
    const Expansion *job = argument;
    for (size_t row = begin, rows; row < end; row += rows) {
        rows = end - row >= DOT_ROWS ? DOT_ROWS : 1;
        for (size_t token = 0; token < job->tokens; token++) {
            if (rows == 1) NAME(dot_rows)(job, token, row, 1, job->bits);
            else if (job->bits == 8) NAME(dot_rows)(job, token, row, DOT_ROWS, 8);
            else NAME(dot_rows)(job, token, row, DOT_ROWS, 4);
        }
    }
}
