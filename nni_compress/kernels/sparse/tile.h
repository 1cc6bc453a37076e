/* The kernel for one instruction set.
 *
 * A tile holds its tokens transposed, as [words][tokens], so that the values of one input are
 * contiguous. Each non-zero word of W then costs one broadcast and a few vector multiply-adds, whose
 * other operands come from the L1 cache. `is_integer` and `width`, the tile's width in vectors, are
 * constants in each inlined copy, so that the sums stay in registers.
 */

#include "transposing.h"

#define VECTORS (LANES == 16 ? 4 : 8) /* in the widest tile */
#define SUMS (LANES == 16 ? 16 : 8)   /* half of the registers */
#define MOST_ROWS 4

INLINE TARGET Ints NAME(multiply_add)(Ints sums, Ints x, Ints w, bool is_integer) {
    return is_integer ? NAME(dot)(sums, x, w) : (Ints)((Floats)sums + (Floats)x * (Floats)w);
}

/* Add the product of one slice with a tile of several tokens to `sums`. A few runs go together, so
 * that no multiply-add waits for the one before. The first is the longest, and the rest are padded. */
INLINE TARGET void NAME(add_for_many)(Slice slice, const Word *inputs, Word *sums, int width,
                                      bool is_integer) {
    const int rows = MOST_ROWS * width <= SUMS ? MOST_ROWS : 2 * width <= SUMS ? 2 : 1;
    for (int first = 0; first < SLICE_ROWS; first += rows) {
        const size_t end = least(slice.runs[first].length, slice.runs[0].length) * SLICE_ROWS;
        Ints *to[MOST_ROWS], part[MOST_ROWS][VECTORS];
        UNROLL for (int r = 0; r < rows; r++) {
            to[r] = (Ints *)sums + slice.runs[first + r].row * width;
            UNROLL for (int v = 0; v < width; v++) part[r][v] = to[r][v];
        }
        for (size_t i = first; i < end; i += SLICE_ROWS) {
            uint32_t columns = 0; /* in one load, since loads are what limits this loop */
            memcpy(&columns, slice.columns + i, rows);
            UNROLL for (int r = 0; r < rows; r++) {
                const Ints *x = (const Ints *)inputs + (columns >> 8 * r & 255) * (size_t)width;
                __asm__("" : "+r"(x)); /* or the compiler uses indexed loads, which are slower */
                const Ints w = (Ints){0} + slice.values[i + r];
                UNROLL for (int v = 0; v < width; v++)
                    part[r][v] = NAME(multiply_add)(part[r][v], x[v], w, is_integer);
            }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++) to[r][v] = part[r][v];
    }
}

/* Return the vector {inputs[columns[0]], inputs[columns[1]], ...}. This uses permutes on AVX-512
 * and scalar loads elsewhere, since both are faster than gather instructions. */
INLINE TARGET Ints NAME(pick)(const Word *inputs, const uint8_t *columns) {
#if LANES == 16 /* a block's inputs fit in registers */
    __m512i wanted = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)columns));
    __m512i picked = _mm512_setzero_si512();
    UNROLL for (int first = 0; first < BLOCK_COLUMNS; first += 32) {
        __m512i low = _mm512_loadu_si512(inputs + first), high = _mm512_loadu_si512(inputs + first + 16);
        __mmask16 reaches = first ? _mm512_cmpge_epi32_mask(wanted, _mm512_set1_epi32(first)) : 0xFFFF;
        picked = _mm512_mask_mov_epi32(picked, reaches, _mm512_permutex2var_epi32(low, wanted, high));
    }
    return (Ints)picked;
#else
    uint32_t fours[LANES / 4];
    memcpy(fours, columns, LANES);
#define FOUR(c) inputs[c & 255], inputs[c >> 8 & 255], inputs[c >> 16 & 255], inputs[c >> 24]
#if LANES == 8
    return (Ints){FOUR(fours[0]), FOUR(fours[1])};
#else
    return (Ints){FOUR(fours[0])};
#endif
#endif
}

/* Add the product of one slice with a single token to `sums`. One token can't fill a vector, so
 * each lane computes a different row of the slice. */
INLINE TARGET void NAME(add_for_one)(Slice slice, const Word *inputs, Word *sums, bool is_integer) {
    Ints part[SLICE_ROWS / LANES] = {0};
    for (size_t i = 0; i < slice.runs[0].length * (size_t)SLICE_ROWS; i += SLICE_ROWS)
        UNROLL for (int v = 0; v < SLICE_ROWS / LANES; v++) {
            Ints x = NAME(pick)(inputs, slice.columns + i + v * LANES);
            Ints w = *(const Ints *)(slice.values + i + v * LANES);
            part[v] = NAME(multiply_add)(part[v], x, w, is_integer);
        }
    union { int32_t integers[SLICE_ROWS]; float floats[SLICE_ROWS]; } totals;
    memcpy(&totals, part, sizeof totals);
    __asm__("" : "+m"(totals)); /* loading them is faster than extracting them from vectors */
    UNROLL for (int r = 0; r < SLICE_ROWS; r++) {
        if (is_integer) sums[slice.runs[r].row] += totals.integers[r];
        else ((float *)sums)[slice.runs[r].row] += totals.floats[r];
    }
}

/* Add the product of one block with a tile to `sums`. `slice` is the block's first slice. Return
 * false if the block claims more than the `room` values that are left in the arrays. */
INLINE TARGET bool NAME(add_block)(Slice slice, size_t room, const Word *inputs, Word *sums,
                                   size_t width, bool is_integer) {
    for (int row = 0; row < BLOCK_ROWS && slice.runs[0].length; row += SLICE_ROWS) {
        size_t size = slice.runs[0].length * (size_t)SLICE_ROWS;
        if (size > room) return false;
#define WIDTH(n) case n: if (n <= VECTORS) NAME(add_for_many)(slice, inputs, sums, n, is_integer); break
        switch (width) {
            WIDTH(1); WIDTH(2); WIDTH(3); WIDTH(4); WIDTH(5); WIDTH(6); WIDTH(7); WIDTH(8);
            default: NAME(add_for_one)(slice, inputs, sums, is_integer);
        }
        slice.runs += SLICE_ROWS, slice.values += size, slice.columns += size, room -= size;
    }
    return true;
}

/* Add the product of one band of W with a tile to its sums. Return false if an index is corrupt. */
static TARGET bool NAME(add_band)(const Job *job, const Tile *tile, size_t band) {
    const size_t blocks = ceiling(words(job), BLOCK_COLUMNS), width = job->stride / LANES;
    for (size_t index = 0; index < blocks; index++) {
        const size_t block = band * blocks + index, start = job->starts[block];
        if (start > job->value_count) return false;
        Slice slice = {job->runs + block * BLOCK_ROWS, job->values + start, job->columns + start};
        const Word *inputs = tile->inputs + index * BLOCK_COLUMNS * job->stride;
        const size_t room = job->value_count - start;
        if (job->weight_scales ? !NAME(add_block)(slice, room, inputs, tile->sums, width, true)
                               : !NAME(add_block)(slice, room, inputs, tile->sums, width, false))
            return false;
    }
    return true;
}

static const Kernel NAME(kernel) = {
    LANES, LANES * VECTORS, NAME(load_tile), NAME(add_band), NAME(store_band),
};
