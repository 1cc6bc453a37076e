/* Integer weights with float inputs, read as they are stored. Part of per_set.h.
 *
 * A group's size is a multiple of the vector. An item is one row of the weight. */

/* Load a vector of weights, from the one at `index` in a row of bytes or of nibbles. Sixteen
 * nibbles come in the order 0, 8, 1, 9..., which saves a shuffle. */
INLINE TARGET Floats NAME(load_weights)(const uint8_t *row, size_t index, size_t bits) {
#ifndef MM
    Ints codes;
    UNROLL for (size_t i = 0; i < LANES; i++)
        codes[i] = bits == 8 ? (int8_t)row[index + i]
                             : (int8_t)(row[(index + i) / 2] << (i % 2 ? 0 : 4)) >> 4;
    return __builtin_convertvector(codes, Floats);
#else
    if (bits == 8) {
        __m128i bytes = LANES == 16 ? _mm_loadu_si128((const void *)(row + index))
                                    : _mm_loadl_epi64((const void *)(row + index));
        return MM(cvtepi32_ps)(MM(cvtepi8_epi32)(bytes));
    }
#if LANES == 16
    const Ints shifts = {0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
    const Floats values = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    int64_t nibbles;
    memcpy(&nibbles, row + index / 2, sizeof nibbles);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(nibbles), (Words)shifts), values);
#else
    const Ints shifts = {28, 24, 20, 16, 12, 8, 4, 0};
    int32_t nibbles;
    memcpy(&nibbles, row + index / 2, sizeof nibbles);
    Words on_top = _mm256_sllv_epi32(_mm256_set1_epi32(nibbles), (Words)shifts);
    return _mm256_cvtepi32_ps(_mm256_srai_epi32(on_top, 28));
#endif
#endif
}

/* Bring values into the order of `load_weights`, or back from it. */
INLINE TARGET Floats NAME(reorder)(Floats values, size_t bits, bool is_back) {
#if LANES == 16
    const Ints there = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
    const Ints back = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    if (bits == 4) return _mm512_permutexvar_ps(is_back ? (Words)back : (Words)there, values);
#endif
    return values;
}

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
            __builtin_prefetch(codes + 2 * rows * width + i * rows * bits / 8);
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
