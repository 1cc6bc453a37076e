/* The kernel for one instruction set. kernel.c includes this once for each, having defined:
 *
 *   NAME(f)   f with the set's suffix       LANES    floats in a vector
 *   TARGET    the function attribute        VECTORS  vectors in the widest tile
 *
 * A tile holds up to LANES * VECTORS tokens, transposed to [inputs, tokens] so that the values of
 * one input are contiguous. Each non-zero weight then costs one broadcast and a few vector
 * multiply-adds, whose other operands come from the L1 cache.
 */

typedef float NAME(vector) __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t NAME(indices) __attribute__((vector_size(4 * LANES)));
#define vector NAME(vector)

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
#define INTERLEAVE(a, b, n) __builtin_shuffle(a, b, (NAME(indices)){ZIP(n)})
#endif

/* Transpose a LANES x LANES square, by interleaving its top and bottom halves log2(LANES) times. */
TARGET INLINE void NAME(transpose_square)(const float *from, size_t from_stride, float *to,
                                          size_t to_stride) {
    vector rows[LANES], mixed[LANES];
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = *(const vector *)(from + i * from_stride);
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], 0);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) *(vector *)(to + i * to_stride) = rows[i];
}

/* Transpose a matrix of any size: to[c][r] = from[r][c]. */
TARGET static void NAME(transpose)(const float *from, size_t from_stride, float *to,
                                   size_t to_stride, size_t rows, size_t columns) {
    size_t whole_rows = rows - rows % LANES, whole_columns = columns - columns % LANES;
    for (size_t r = 0; r < whole_rows; r += LANES)
        for (size_t c = 0; c < whole_columns; c += LANES)
            NAME(transpose_square)(from + r * from_stride + c, from_stride,
                                   to + c * to_stride + r, to_stride);
    for (size_t r = 0; r < rows; r++)
        for (size_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[c * to_stride + r] = from[r * from_stride + c];
}

/* Add the product of one slice with a tile of several tokens to `sums`. `width` is the tile's width
 * in vectors. It is a constant in each inlined copy, so the loops over it can be unrolled. */
TARGET INLINE void NAME(add_for_many)(Slice slice, const float *tile, float *sums,
                                      const int width) {
    for (int r = 0; r < SLICE_ROWS; r++) {
        size_t end = least(slice.runs[r].length, slice.runs[0].length) * SLICE_ROWS;
        vector *sum = (vector *)sums + slice.runs[r].row * width, part[VECTORS];
        UNROLL for (int v = 0; v < width; v++) part[v] = sum[v];
        for (size_t i = r; i < end; i += SLICE_ROWS) {
            const vector *input = (const vector *)tile + slice.columns[i] * (size_t)width;
            /* Force the address into a register, or the compiler uses slower indexed loads. */
            __asm__("" : "+r"(input));
            UNROLL for (int v = 0; v < width; v++) part[v] += slice.values[i] * input[v];
        }
        UNROLL for (int v = 0; v < width; v++) sum[v] = part[v];
    }
}

/* Return the vector {inputs[columns[0]], inputs[columns[1]], ...}. This uses permutes on AVX-512
 * and scalar loads elsewhere, since both are faster than gather instructions. */
TARGET INLINE vector NAME(pick)(const float *inputs, const uint8_t *columns) {
#if LANES == 16 /* a block's inputs fit in registers */
    __m512i wanted = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)columns));
    __m512 picked = _mm512_setzero_ps();
    UNROLL for (int first = 0; first < BLOCK_COLUMNS; first += 32) {
        __m512 low = _mm512_loadu_ps(inputs + first), high = _mm512_loadu_ps(inputs + first + 16);
        __mmask16 reaches =
            first ? _mm512_cmpge_epi32_mask(wanted, _mm512_set1_epi32(first)) : 0xFFFF;
        picked = _mm512_mask_mov_ps(picked, reaches, _mm512_permutex2var_ps(low, wanted, high));
    }
    return picked;
#else
#define FOUR(n) \
    inputs[columns[n]], inputs[columns[n + 1]], inputs[columns[n + 2]], inputs[columns[n + 3]]
#if LANES == 8
    return (vector){FOUR(0), FOUR(4)};
#else
    return (vector){FOUR(0)};
#endif
#undef FOUR
#endif
}

/* Add the product of one slice with a single token to `sums`. One token can't fill a vector, so
 * each lane computes a different row of the slice. */
TARGET INLINE void NAME(add_for_one)(Slice slice, const float *inputs, float *sums) {
    vector part[SLICE_ROWS / LANES] = {0};
    for (size_t i = 0; i < slice.runs[0].length * (size_t)SLICE_ROWS; i += SLICE_ROWS)
        UNROLL for (int v = 0; v < SLICE_ROWS / LANES; v++)
            part[v] += *(const vector *)(slice.values + i + v * LANES) *
                       NAME(pick)(inputs, slice.columns + i + v * LANES);
    float totals[SLICE_ROWS];
    memcpy(totals, part, sizeof totals);
    /* Force the totals into memory: loading them is faster than extracting them from vectors. */
    __asm__("" : "+m"(totals));
    UNROLL for (int r = 0; r < SLICE_ROWS; r++) sums[slice.runs[r].row] += totals[r];
}

/* Add the product of one block with a tile to `sums`. `slice` is the block's first slice. Return
 * false if the block claims more than the `room` values that are left in the arrays. */
TARGET static bool NAME(add_block)(Slice slice, size_t room, const float *tile, float *sums,
                                   size_t stride) {
    for (int row = 0; row < BLOCK_ROWS && slice.runs[0].length; row += SLICE_ROWS) {
        size_t size = slice.runs[0].length * (size_t)SLICE_ROWS;
        if (size > room) return false;
#define WIDTH(n) case n: if (n <= VECTORS) NAME(add_for_many)(slice, tile, sums, n); break
        switch (stride / LANES) {
            WIDTH(1); WIDTH(2); WIDTH(3); WIDTH(4); WIDTH(5); WIDTH(6); WIDTH(7); WIDTH(8);
            default: NAME(add_for_one)(slice, tile, sums);
        }
#undef WIDTH
        slice.runs += SLICE_ROWS, slice.values += size, slice.columns += size, room -= size;
    }
    return true;
}

static const Kernel NAME(kernel) = {LANES, LANES * VECTORS, NAME(transpose), NAME(add_block)};

#undef vector
#undef ZIP
#undef INTERLEAVE
#undef NAME
#undef TARGET
#undef LANES
#undef VECTORS
