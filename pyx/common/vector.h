/* Vector primitives on GCC/Clang vector types. REAL_BITS and the compiler's target choose the variant. */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define NATIVE_BYTES 64
#define X86_NAME(op, type) _mm512_##op##_##type
#elif defined(__AVX2__)
#define NATIVE_BYTES 32
#define X86_NAME(op, type) _mm256_##op##_##type
#else
#define NATIVE_BYTES 16
#define X86_NAME(op, type) _mm_##op##_##type
#endif
#ifndef VECTOR_BYTES /* set it to 64 to test AVX-512's tiling on a CPU without it */
#define VECTOR_BYTES NATIVE_BYTES
#endif
#if defined(__x86_64__) && VECTOR_BYTES == NATIVE_BYTES
#include <immintrin.h>
#define X86_BYTES VECTOR_BYTES
#else
#define X86_BYTES 0
#endif
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#if REAL_BITS == 32
typedef float real;
typedef int32_t lane_int;
typedef uint32_t lane_bits;
#define X86(op) X86_NAME(op, ps)
#else
typedef double real;
typedef int64_t lane_int;
typedef uint64_t lane_bits;
#define X86(op) X86_NAME(op, pd)
#endif
#define LANES (VECTOR_BYTES * 8 / REAL_BITS)
#define QUAD_LANES (128 / REAL_BITS) /* shuffles within 128 bits are the cheap ones */
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef vec unaligned_vec __attribute__((aligned(1), may_alias)); /* with memcpy, GCC may take it through the stack */
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_bits uvec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
#define CACHE_LINE 64
#define PRIMITIVE static inline __attribute__((always_inline))
/* vector.pxd explains OUT_OF_LINE. */
#define JOINED(a, b) a##b
#define NUMBERED(name, number) JOINED(name, number)
#define OUT_OF_LINE void NUMBERED(spent_, __COUNTER__)(void) {} static __attribute__((noinline, unused)) void

#define EACH_2(f, i, k) f(i, k), f(i + 1, k)
#define EACH_4(f, i, k) EACH_2(f, i, k), EACH_2(f, i + 2, k)
#define EACH_8(f, i, k) EACH_4(f, i, k), EACH_4(f, i + 4, k)
#if LANES == 2
#define EACH_LANE(f, k) EACH_2(f, 0, k)
#elif LANES == 4
#define EACH_LANE(f, k) EACH_4(f, 0, k)
#elif LANES == 8
#define EACH_LANE(f, k) EACH_8(f, 0, k)
#else
#define EACH_LANE(f, k) EACH_8(f, 0, k), EACH_8(f, 8, k)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f, k) __builtin_shufflevector(a, b, EACH_LANE(f, k))
#else
#define SHUFFLE(a, b, f, k) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, k)})
#endif
#define SAME(i, k) (k)
#define COUNT(i, k) (i)
#define UNZIP(i, k) (2 * (i) + (k))
#define SPREAD(i, k) ((i) % 2 ? LANES + (i) : (i) / 2)
#define HALF_QUAD (QUAD_LANES / 2)
#define DEAL(i, k) ((i) / QUAD_LANES * QUAD_LANES + (i) % HALF_QUAD * 2 + ((i) & HALF_QUAD ? LANES + (k) % 2 : (k) / 2))
#define UNDEAL(i, k) ((i) % (LANES / 2) / HALF_QUAD * QUAD_LANES + (i) / (LANES / 2) * HALF_QUAD + (i) % HALF_QUAD)
#define ZIP(i, k) ((i) / QUAD_LANES * QUAD_LANES + (i) % QUAD_LANES / 2 + (i) % 2 * LANES + (k) * QUAD_LANES / 2)
#define SWAP_LOW(i, k) (((i) & (k) ? LANES + (i) - (k) : (i)) % (2 * LANES))
#define SWAP_HIGH(i, k) (((i) & (k) ? LANES + (i) : (i) + (k)) % (2 * LANES))
#define FLIP(i, k) (((i) ^ (k)) % LANES)
#define BY_BLOCK(a, b, f, n) \
    (n == 1 ? SHUFFLE(a, b, f, 1) : n == 2 ? SHUFFLE(a, b, f, 2) : n == 4 ? SHUFFLE(a, b, f, 4) : SHUFFLE(a, b, f, 8))

PRIMITIVE vec v_all(real x) { return (vec){EACH_LANE(SAME, x)}; }
PRIMITIVE ivec i_all(lane_int x) { return (ivec){EACH_LANE(SAME, x)}; }
PRIMITIVE ivec i_count(void) { return (ivec){EACH_LANE(COUNT, 0)}; }
PRIMITIVE real v_lane(vec v, int i) { return v[i]; }
PRIMITIVE vec v_load(const real *p) { return *(const unaligned_vec *)p; }
#define STRIDED(i, k) p[(i) * (k)]
PRIMITIVE vec v_load_strided(const real *p, intptr_t step) { return (vec){EACH_LANE(STRIDED, step)}; }
PRIMITIVE void v_store(real *p, vec v) { *(unaligned_vec *)p = v; }
PRIMITIVE ivec v_bits(vec v) { return (ivec)v; }
PRIMITIVE vec v_from_bits(ivec v) { return (vec)v; }
PRIMITIVE ivec v_greater(vec a, vec b) { return (ivec)(a > b); }
PRIMITIVE ivec v_at_least(vec a, vec b) { return (ivec)(a >= b); }
PRIMITIVE ivec v_equal(vec a, vec b) { return (ivec)(a == b); }
PRIMITIVE ivec i_greater(ivec a, ivec b) { return (ivec)(a > b); }
PRIMITIVE ivec i_equal(ivec a, ivec b) { return (ivec)(a == b); }
PRIMITIVE ivec i_shifted(ivec v, int bits) { return (ivec)((uvec)v << bits); }
PRIMITIVE vec v_select(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
PRIMITIVE vec v_abs(vec v) { return (vec)((ivec)v & ~(ivec)v_all(-0.0)); }
PRIMITIVE vec v_evens(vec a, vec b) { return SHUFFLE(a, b, UNZIP, 0); }
PRIMITIVE vec v_spread(vec a, vec b) { return SHUFFLE(a, b, SPREAD, 0); }
PRIMITIVE vec v_deal_evens(vec a, vec b) { return SHUFFLE(a, b, DEAL, 0); }
PRIMITIVE vec v_deal_mixed(vec a, vec b) { return SHUFFLE(a, b, DEAL, 1); }
PRIMITIVE vec v_deal_odds(vec a, vec b) { return SHUFFLE(a, b, DEAL, 3); }
PRIMITIVE vec v_zip_low(vec a, vec b) { return SHUFFLE(a, b, ZIP, 0); }
PRIMITIVE vec v_zip_high(vec a, vec b) { return SHUFFLE(a, b, ZIP, 1); }
PRIMITIVE vec v_swap_low(vec a, vec b, int block) { return BY_BLOCK(a, b, SWAP_LOW, block); }
PRIMITIVE vec v_swap_high(vec a, vec b, int block) { return BY_BLOCK(a, b, SWAP_HIGH, block); }
PRIMITIVE vec v_flip(vec v, int block) { return BY_BLOCK(v, v, FLIP, block); }
PRIMITIVE void add_to_doubles(double *totals, vec v) {
    typedef double wide __attribute__((vector_size(8 * LANES), aligned(8)));
    *(wide *)totals += __builtin_convertvector(v, wide);
}
PRIMITIVE const real *opaque(const real *p) { __asm__("" : "+r"(p)); return p; }
PRIMITIVE intptr_t opaque_index(intptr_t i) { __asm__("" : "+r"(i)); return i; }
PRIMITIVE void prefetch(const void *p) { __builtin_prefetch(p, 0, 3); }
PRIMITIVE void prefetch_far(const void *p) { __builtin_prefetch(p, 0, 2); }

#if X86_BYTES
PRIMITIVE vec v_max(vec a, vec b) { return X86(max)(a, b); }
PRIMITIVE vec v_min(vec a, vec b) { return X86(min)(a, b); }
#else
PRIMITIVE vec v_max(vec a, vec b) { return v_select(v_greater(a, b), a, b); }
PRIMITIVE vec v_min(vec a, vec b) { return v_select(v_greater(b, a), a, b); }
#endif
#if X86_BYTES == 32 /* GCC would choose a permutation of 32-bit lanes, which is slow on AMD */
PRIMITIVE vec v_undeal(vec v) { return (vec)_mm256_permute4x64_pd((__m256d)v, 0xd8); }
#else
PRIMITIVE vec v_undeal(vec v) { return SHUFFLE(v, v, UNDEAL, 0); }
#endif
#ifdef __clang__
#define PICKED(i, k) v[k[i] & (LANES - 1)]
PRIMITIVE vec v_permute(vec v, ivec order) { return (vec){EACH_LANE(PICKED, order)}; }
#else
PRIMITIVE vec v_permute(vec v, ivec order) { return __builtin_shuffle(v, order); }
#endif
#if X86_BYTES == 64 && REAL_BITS == 32
PRIMITIVE vec v_or_nan(vec v, vec a, vec b) { return _mm512_mask_add_ps(v, _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q), a, b); }
#elif X86_BYTES == 64
PRIMITIVE vec v_or_nan(vec v, vec a, vec b) { return _mm512_mask_add_pd(v, _mm512_cmp_pd_mask(a, b, _CMP_UNORD_Q), a, b); }
#elif X86_BYTES == 32
PRIMITIVE vec v_or_nan(vec v, vec a, vec b) { return X86(or)(v, X86(cmp)(a, b, _CMP_UNORD_Q)); }
#elif X86_BYTES
PRIMITIVE vec v_or_nan(vec v, vec a, vec b) { return X86(or)(v, X86(cmpunord)(a, b)); }
#else
PRIMITIVE vec v_or_nan(vec v, vec a, vec b) { return (vec)((ivec)v | ~(v_equal(a, a) & v_equal(b, b))); }
#endif
#if X86_BYTES
PRIMITIVE vec v_once(vec v) { __asm__("" : "+v"(v)); return v; }
#else
PRIMITIVE vec v_once(vec v) { return v; }
#endif
#if X86_BYTES >= 32
PRIMITIVE vec v_fma(vec a, vec b, vec c) { return X86(fmadd)(a, b, c); }
#else
PRIMITIVE vec v_fma(vec a, vec b, vec c) { return a * b + c; }
#endif

/* Copies under `room` bytes in fixed-size pieces, as a call to memcpy would spill every register. */
#define COPY_PIECE(size) if (room > size && n & size) { memcpy(to, from, size); to += size; from += size; }
PRIMITIVE void copy_short(char *to, const char *from, size_t n, size_t room) {
    COPY_PIECE(32) COPY_PIECE(16) COPY_PIECE(8) COPY_PIECE(4) COPY_PIECE(2)
}
#if X86_BYTES == 64
PRIMITIVE vec v_load_part(const real *p, int n) { return X86(maskz_loadu)((1u << n) - 1, p); }
PRIMITIVE void v_store_part(real *p, vec v, int n) { X86(mask_storeu)(p, (1u << n) - 1, v); }
#else
#if X86_BYTES == 32
PRIMITIVE vec v_load_part(const real *p, int n) { return X86(maskload)(p, (__m256i)(i_all(n) > i_count())); }
#else
PRIMITIVE vec v_load_part(const real *p, int n) { vec v = {0}; copy_short((char *)&v, (const char *)p, n * sizeof *p, sizeof v); return v; }
#endif
/* AVX2's masked store is microcoded on AMD. */
PRIMITIVE void v_store_part(real *p, vec v, int n) { copy_short((char *)p, (const char *)&v, n * sizeof *p, sizeof v); }
#endif

#if X86_BYTES == 64 && REAL_BITS == 32
PRIMITIVE hvec h_load_part(const uint16_t *p, int n) { return (hvec)_mm256_maskz_loadu_epi16((1u << n) - 1, p); }
PRIMITIVE void h_store_part(uint16_t *p, hvec h, int n) { _mm256_mask_storeu_epi16(p, (1u << n) - 1, (__m256i)h); }
#else
#if X86_BYTES == 32 && REAL_BITS == 32 /* a load of pieces that were just stored would wait for them */
PRIMITIVE hvec h_load_part(const uint16_t *p, int n) {
    hvec pairs = (hvec)_mm_maskload_epi32((const int *)p, _mm_cmpgt_epi32(_mm_set1_epi32(n / 2), _mm_setr_epi32(0, 1, 2, 3)));
    return n & 1 ? pairs | ((hvec)((hvec){EACH_LANE(COUNT, 0)} == (uint16_t)(n - 1)) & p[n - 1]) : pairs;
}
#else
PRIMITIVE hvec h_load_part(const uint16_t *p, int n) { hvec h = {0}; copy_short((char *)&h, (const char *)p, 2 * n, sizeof h); return h; }
#endif
PRIMITIVE void h_store_part(uint16_t *p, hvec h, int n) { copy_short((char *)p, (const char *)&h, 2 * n, sizeof h); }
#endif
PRIMITIVE hvec h_load(const uint16_t *p) { hvec h; memcpy(&h, p, sizeof h); return h; }
PRIMITIVE void h_store(uint16_t *p, hvec h) { memcpy(p, &h, sizeof h); }

#if REAL_BITS == 64 /* float16 is only ever computed in float32 */
PRIMITIVE vec v_widen(hvec h) { __builtin_unreachable(); }
PRIMITIVE hvec v_narrow(vec v) { __builtin_unreachable(); }
#elif X86_BYTES == 64
PRIMITIVE vec v_widen(hvec h) { return _mm512_cvtph_ps((__m256i)h); }
PRIMITIVE hvec v_narrow(vec v) { return (hvec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif X86_BYTES == 32
PRIMITIVE vec v_widen(hvec h) { return _mm256_cvtph_ps((__m128i)h); }
PRIMITIVE hvec v_narrow(vec v) { return (hvec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__) && VECTOR_BYTES == 16
#include <arm_neon.h>
PRIMITIVE vec v_widen(hvec h) { return (vec)vcvt_f32_f16((float16x4_t)h); }
PRIMITIVE hvec v_narrow(vec v) { return (hvec)vcvt_f16_f32((float32x4_t)v); }
#else
#define LONG_PRIMITIVE static __attribute__((noinline, const, unused)) /* inlined, these would be a third of the code */
LONG_PRIMITIVE vec v_widen(hvec h) {
    ivec bits = __builtin_convertvector(h, ivec), size = bits & 0x7fff;
    vec normal = (vec)((size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23)));
    vec v = v_select(size < 0x400, __builtin_convertvector(size, vec) * 0x1p-24f, normal);
    return (vec)((ivec)v | ((bits > 0x7fff) & INT32_MIN));
}
LONG_PRIMITIVE hvec v_narrow(vec v) {
    /* Adding a power of two 2**13 times larger rounds to float16's precision, ties to even. */
    vec size = v_select(v_greater(v_abs(v), v_all(65536)), v_all(65536), v_abs(v));
    ivec power = (ivec)v_max(size, v_all(0x1p-14f)) & 0x7f800000, magic = power + (13 << 23);
    ivec steps = (ivec)(size + (vec)magic) - magic, number = v_equal(v, v);
    ivec bits = (number & ((power >> 13) - (113 << 10) + steps)) | (~number & 0x7e00);
    return __builtin_convertvector(bits | (((ivec)v >> 16) & 0x8000), hvec);
}
#endif
