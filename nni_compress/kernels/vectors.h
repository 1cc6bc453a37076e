/* Vectors, and the integer arithmetic that the dense and the sparse kernel share, so that both give
 * the same bits. each_set.h includes this once for each instruction set. */

#if LANES == 16
#define MM(operation) _mm512_##operation
#define Words __m512i
#elif LANES == 8
#define MM(operation) _mm256_##operation
#define Words __m256i
#endif
#define Floats NAME(Floats)
#define Ints NAME(Ints)
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

#ifdef MM
INLINE TARGET Floats NAME(lower)(Floats a, Floats b) { return MM(min_ps)(a, b); }
INLINE TARGET Floats NAME(higher)(Floats a, Floats b) { return MM(max_ps)(a, b); }
INLINE TARGET Ints NAME(nearest)(Floats values) { return (Ints)MM(cvtps_epi32)(values); }
#elif defined SDOT
INLINE TARGET Floats NAME(lower)(Floats a, Floats b) { return vminnmq_f32(a, b); }
INLINE TARGET Floats NAME(higher)(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE TARGET Ints NAME(nearest)(Floats values) { return vcvtnq_s32_f32(values); }
#else
INLINE Floats NAME(either)(Ints is_first, Floats a, Floats b) {
    return (Floats)((is_first & (Ints)a) | (~is_first & (Ints)b));
}
INLINE Floats NAME(lower)(Floats a, Floats b) { return NAME(either)(a < b, a, b); }
INLINE Floats NAME(higher)(Floats a, Floats b) { return NAME(either)(a > b, a, b); }
INLINE Ints NAME(nearest)(Floats values) { /* at this size, a float's last bit is worth 1 */
    return (Ints)(values + 0x1.8p23f) - (Ints)((Floats){0} + 0x1.8p23f);
}
#endif

/* Return the sum, the least or the greatest of the lanes. */
#define REDUCTION(name, operation)                                                                 \
    INLINE TARGET float NAME(name)(Floats values) {                                                \
        UNROLL for (int step = LANES / 2; step; step /= 2) {                                       \
            Floats others;                                                                         \
            UNROLL for (int i = 0; i < LANES; i++) others[i] = values[i ^ step];                   \
            values = operation(values, others);                                                    \
        }                                                                                          \
        return values[0];                                                                          \
    }
#define PLUS(a, b) a + b
REDUCTION(sum_of, PLUS)
REDUCTION(least_of, NAME(lower))
REDUCTION(greatest_of, NAME(higher))

/* Load or store up to a vector of floats. The lanes beyond `count` load as zero. */
INLINE TARGET Floats NAME(load)(const float *from, size_t count) {
    if (count >= LANES) return *(const Floats *)from;
    Floats part = {0};
    memcpy(&part, from, count * sizeof(float));
    return part;
}

INLINE TARGET void NAME(store)(float *to, Floats values, size_t count) {
    if (count >= LANES) *(Floats *)to = values;
    else memcpy(to, &(Floats[]){values}, count * sizeof(float));
}

/* Add to each lane the four products of unsigned bytes of `x` and signed bytes of `w`.
 *
 * Without VNNI, each two products are first added in 16 bits. That never overflows, because two
 * neighbouring weights never add up to more than 128 (see runtimes/pair_limit.py).
 *
 * Arm multiplies two signed bytes, so it takes BYTE_OFFSET from `x`, which `rescale` gives back. */
#ifdef SDOT
#define BYTE_OFFSET 128
#else
#define BYTE_OFFSET 0
#endif
INLINE TARGET Ints NAME(dot)(Ints sums, Ints x, Ints w) {
#ifdef MM
#ifdef VNNI
    sums = (Ints)VNNI((Words)sums, (Words)x, (Words)w);
#else
    sums += (Ints)MM(madd_epi16)(MM(maddubs_epi16)((Words)x, (Words)w), MM(set1_epi16)(1));
#endif
    __asm__("" : "+v"(sums)); /* or GCC copies each sum to another register and back */
    return sums;
#elif defined SDOT
    return vdotq_s32(sums, (int8x16_t)x ^ INT8_MIN, (int8x16_t)w);
#else
    typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
    typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
    typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
    Halves even = (Halves)((Signed)((Halves)w << 8) >> 8), odd = (Halves)((Signed)w >> 8);
    Ints pairs = (Ints)(((Halves)x & 255) * even + ((Halves)x >> 8) * odd);
    return sums + (pairs >> 16) + ((Ints)((Unsigned)pairs << 16) >> 16);
#endif
}

/* Clamp and round values that are in units of the step, and store up to a vector as bytes. */
INLINE TARGET void NAME(store_between)(uint8_t *to, Floats values, float low, float high,
                                       float zero, size_t count) {
    values = NAME(lower)(NAME(higher)(values, (Floats){0} + low), (Floats){0} + high);
    Ints words = NAME(nearest)(values) + (int32_t)zero;
#if LANES == 16
    __m128i bytes = _mm512_cvtepi32_epi8((Words)words);
#elif LANES == 8
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((Words)words),
                                     _mm256_extracti128_si256((Words)words, 1));
    __m128i bytes = _mm_packus_epi16(halves, halves);
#else
    uint8_t bytes[LANES] = {words[0], words[1], words[2], words[3]};
#endif
    if (count >= LANES) memcpy(to, &bytes, LANES);
    else memcpy(to, &bytes, count);
}

INLINE TARGET void NAME(store_bytes)(uint8_t *to, Floats values, float zero, size_t count) {
    NAME(store_between)(to, values, -zero, 255 - zero, zero, count);
}

/* Load inputs from the one at `i`, of `count` in all. Only linear layers have factors. */
INLINE TARGET Floats NAME(input_at)(const float *x, const float *factors, size_t i, size_t count) {
    Floats values = NAME(load)(x + i, count - i);
    if (factors) values *= NAME(load)(factors + i, count - i);
    return values;
}

/* Find the range that just holds some values, as `range_of` in activations.py does. */
INLINE TARGET void NAME(find_range)(const float *x, const float *factors, size_t count,
                                    float *range) {
    Floats lows = {0}, highs = {0};
    size_t i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES) { /* two at a time halves the wait for each */
        Floats a = NAME(input_at)(x, factors, i, i + LANES);
        Floats b = NAME(input_at)(x, factors, i + LANES, i + 2 * LANES);
        lows = NAME(lower)(lows, NAME(lower)(a, b));
        highs = NAME(higher)(highs, NAME(higher)(a, b));
    }
    for (; i < count; i += LANES) {
        Floats values = NAME(input_at)(x, factors, i, count);
        lows = NAME(lower)(lows, values), highs = NAME(higher)(highs, values);
    }
    float low = NAME(least_of)(lows), step = NAME(greatest_of)(highs) / 255 - low / 255;
    range[0] = step > FLT_MIN ? step : FLT_MIN;
    range[1] = NAME(nearest)((Floats){-low / range[0]})[0];
}

/* Round some values to bytes, and return whether all were finite. */
INLINE TARGET bool NAME(round_line)(const float *x, const float *factors, size_t count,
                                    const float *range, uint8_t *to) {
    Ints faults = {0};
    const float inverse = 1 / range[0], zero = range[1];
    const size_t whole = count - count % LANES;
    for (size_t i = 0; i < whole; i += LANES) {
        Floats values = NAME(input_at)(x, factors, i, i + LANES);
        faults |= (Ints)(values * 0); /* a zero, or NaN */
        NAME(store_bytes)(to + i, values * inverse, zero, LANES);
    }
    if (whole < count) {
        Floats values = NAME(input_at)(x, factors, whole, count);
        faults |= (Ints)(values * 0);
        NAME(store_bytes)(to + whole, values * inverse, zero, count - whole);
    }
    return NAME(sum_of)((Floats)faults) == 0;
}

/* Turn the sums of some outputs back into floats, given the range that the input was rounded in. */
INLINE TARGET Floats NAME(rescale)(Ints sums, const float *range, Ints weight_sums, Floats scales,
                                   Floats bias) {
    Ints exact = sums - ((int32_t)range[1] - BYTE_OFFSET) * weight_sums;
    return __builtin_convertvector(exact, Floats) * (range[0] * scales) + bias;
}

#include PER_SET

#undef NAME
#undef TARGET
#undef LANES
#undef VNNI
#undef SDOT
#undef BYTE_OFFSET
#undef MM
#undef Words
