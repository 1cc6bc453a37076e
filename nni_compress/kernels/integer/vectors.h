/* The kernel for one instruction set. kernel.c includes this once for each, with NAME, TARGET and
 * LANES defined, and VNNI if the set has that instruction. */

#if LANES == 16
#define MM(operation) _mm512_##operation
#define Words __m512i
#define TILE_ROWS 6 /* with TILE_VECTORS, as many sums as the registers hold */
#define TILE_VECTORS 4
#else
#define MM(operation) _mm256_##operation
#define Words __m256i
#define TILE_ROWS 5
#define TILE_VECTORS 2
#endif
#define PANEL (TILE_VECTORS * LANES)
#define Floats NAME(Floats)
#define Ints NAME(Ints)
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

/* Add to each lane the four products of unsigned bytes of `x` and signed bytes of `w`.
 *
 * Without VNNI, each two products are first added in 16 bits, with saturation. That never happens,
 * because two neighbouring weights never add up to more than 128 (see `Grid` in rounders/). */
INLINE TARGET Ints NAME(dot)(Ints sums, Words x, Words w) {
#ifdef VNNI
    sums = (Ints)VNNI((Words)sums, x, w);
#else
    sums += (Ints)MM(madd_epi16)(MM(maddubs_epi16)(x, w), MM(set1_epi16)(1));
#endif
    __asm__("" : "+v"(sums)); /* or GCC copies each sum to another register and back */
    return sums;
}

/* Load up to a vector of floats. The lanes beyond `count` are zero. */
INLINE TARGET Floats NAME(load)(const float *from, size_t count) {
    if (count >= LANES) return *(const Floats *)from;
    Floats part = {0};
    memcpy(&part, from, count * sizeof(float));
    return part;
}

/* Round values that are in units of the step, and store up to a vector of them as bytes. */
INLINE TARGET void NAME(store_bytes)(uint8_t *to, Floats values, float zero, size_t count) {
    values = MM(min_ps)(MM(max_ps)(values, MM(set1_ps)(-zero)), MM(set1_ps)(255 - zero));
    Words words = (Words)((Ints)MM(cvtps_epi32)(values) + (int32_t)zero);
#if LANES == 16
    __m128i bytes = _mm512_cvtepi32_epi8(words);
#else
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    __m128i bytes = _mm_packus_epi16(halves, halves);
#endif
    if (count >= LANES) memcpy(to, &bytes, LANES);
    else memcpy(to, &bytes, count);
}

/* Load a vector of weights, from the one at `index` in a row of bytes or of nibbles. Sixteen
 * nibbles come in the order 0, 8, 1, 9..., which saves a shuffle. */
INLINE TARGET Floats NAME(load_weights)(const uint8_t *row, size_t index, size_t bits) {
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

/* Return the sum, the least or the greatest of the lanes. */
#define REDUCTION(name, operation)                                                                 \
    INLINE TARGET float NAME(name)(Floats values) {                                                \
        __m128 parts[LANES / 4];                                                                   \
        memcpy(parts, &values, sizeof parts);                                                      \
        UNROLL for (int i = 1; i < LANES / 4; i++) parts[0] = operation(parts[0], parts[i]);       \
        parts[0] = operation(parts[0], _mm_movehl_ps(parts[0], parts[0]));                         \
        return operation(parts[0], _mm_movehdup_ps(parts[0]))[0];                                  \
    }
REDUCTION(sum_of, _mm_add_ps)
REDUCTION(least_of, _mm_min_ps)
REDUCTION(greatest_of, _mm_max_ps)

#include "convolution.h"
#include "expansion.h"

static const Kernel NAME(kernel) = {
    LANES, PANEL, NAME(round_lines), NAME(multiply_blocks), NAME(expand_rows), NAME(multiply_rows),
};

#undef NAME
#undef TARGET
#undef LANES
#undef VNNI
#undef MM
#undef Words
#undef TILE_ROWS
#undef TILE_VECTORS
