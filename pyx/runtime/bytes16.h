/* Shuffles of 16 bytes, which every CPU has. `size` is that of an element, and must be a constant. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

typedef uint8_t bytes16 __attribute__((vector_size(16)));
typedef uint16_t bytes16_by2 __attribute__((vector_size(16)));
typedef uint32_t bytes16_by4 __attribute__((vector_size(16)));
typedef uint64_t bytes16_by8 __attribute__((vector_size(16)));
#define SHUFFLER static inline __attribute__((always_inline))

#define LIST_2(f, i, n, k) f(i, n, k), f(i + 1, n, k)
#define LIST_4(f, i, n, k) LIST_2(f, i, n, k), LIST_2(f, i + 2, n, k)
#define LIST_8(f, i, n, k) LIST_4(f, i, n, k), LIST_4(f, i + 4, n, k)
#define LIST_16(f, i, n, k) LIST_8(f, i, n, k), LIST_8(f, i + 8, n, k)
#ifdef __clang__
#define PICK(type, n, f, k) (bytes16)__builtin_shufflevector((type)a, (type)b, LIST_##n(f, 0, n, k))
#else
#define PICK(type, n, f, k) (bytes16)__builtin_shuffle((type)a, (type)b, (type){LIST_##n(f, 0, n, k)})
#endif
#define PICK_BY_SIZE(f, k) \
    (size == 1 ? PICK(bytes16, 16, f, k) : size == 2 ? PICK(bytes16_by2, 8, f, k) \
     : size == 4 ? PICK(bytes16_by4, 4, f, k) : PICK(bytes16_by8, 2, f, k))
#define IN_TURN(i, n, k) ((i) / 2 + (i) % 2 * n + k * n / 2)
#define EVERY_SECOND(i, n, k) (2 * (i) + k)
#define FIRST(i, n, k) 0
#define BACKWARDS(i, n, k) (n - 1 - (i))

SHUFFLER void b_fetch(const char *p, ptrdiff_t ahead) { __builtin_prefetch((const char *)((uintptr_t)p + ahead), 0, 2); }
SHUFFLER bytes16 b_load(const char *p) { bytes16 v; memcpy(&v, p, sizeof v); return v; }
SHUFFLER void b_store(char *p, bytes16 v) { memcpy(p, &v, sizeof v); }
SHUFFLER bytes16 b_zip_low(bytes16 a, bytes16 b, int size) { return PICK_BY_SIZE(IN_TURN, 0); }
SHUFFLER bytes16 b_zip_high(bytes16 a, bytes16 b, int size) { return PICK_BY_SIZE(IN_TURN, 1); }
SHUFFLER bytes16 b_odds(bytes16 a, bytes16 b, int size) {
#ifdef __SSE2__ /* GCC would take five shuffles */
    if (size == 2) return (bytes16)_mm_packs_epi32(_mm_srai_epi32((__m128i)a, 16), _mm_srai_epi32((__m128i)b, 16));
#endif
    return PICK_BY_SIZE(EVERY_SECOND, 1);
}
SHUFFLER bytes16 b_evens(bytes16 a, bytes16 b, int size) {
#ifdef __SSE2__
    const __m128i evens = _mm_set1_epi32(1);
    if (size == 2) return (bytes16)_mm_packs_epi32(_mm_madd_epi16((__m128i)a, evens), _mm_madd_epi16((__m128i)b, evens));
#endif
    return PICK_BY_SIZE(EVERY_SECOND, 0);
}

/* SSE2 cannot shuffle bytes freely, so shifts finish the job for small elements. */
SHUFFLER bytes16 b_reversed(bytes16 a, int size) {
    bytes16 b = a;
    a = size == 8 ? PICK(bytes16_by8, 2, BACKWARDS, 0) : PICK(bytes16_by4, 4, BACKWARDS, 0);
    if (size <= 2) a = (bytes16)((bytes16_by4)a << 16 | (bytes16_by4)a >> 16);
    if (size == 1) a = (bytes16)((bytes16_by2)a << 8 | (bytes16_by2)a >> 8);
    return a;
}
SHUFFLER bytes16 b_all(const char *p, int size) { bytes16 a = {0}; memcpy(&a, p, size); bytes16 b = a; return PICK_BY_SIZE(FIRST, 0); }
