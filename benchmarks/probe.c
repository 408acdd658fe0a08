/* One thread's share of the two limits that floor.py measures. */
#include <stddef.h>
#include <string.h>

#if defined(__AVX512F__)
enum { BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { BYTES = 16, CHAINS = 24 };
#else
enum { BYTES = 16, CHAINS = 12 };
#endif
typedef float floats __attribute__((vector_size(BYTES)));
typedef int ints __attribute__((vector_size(BYTES), aligned(1)));

static volatile floats seed;
static _Thread_local volatile floats float_sink;
static _Thread_local volatile ints int_sink;

const int operations_per_step = 2 * CHAINS * BYTES / sizeof(float);

void multiply_add(long steps) {
    floats a = seed, b = seed, chain[CHAINS];
    for (int i = 0; i < CHAINS; i++) chain[i] = seed;
    for (long step = 0; step < steps; step++) {  /* inside `while (steps--)`, GCC 12 ignores the pragma */
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) chain[i] = chain[i] * a + b;
    }
    for (int i = 0; i < CHAINS; i++) float_sink = chain[i];
}

/* Reads and writes that many bytes, `repeats` times. memcpy can bypass the cache, which wins on large arrays. */
void stream(const ints *from, size_t read, ints *to, size_t written, int by_memcpy, long repeats) {
    size_t reads = read / BYTES, writes = written / BYTES, both = reads < writes ? reads : writes;
    while (repeats--) {
        ints seen = int_sink;
        if (by_memcpy) memcpy(to, from, both * BYTES);
        else for (size_t i = 0; i < both; i++) to[i] = from[i] ^ seen;
        for (size_t i = both; i + 4 <= reads; i += 4) seen ^= from[i] ^ from[i + 1] ^ from[i + 2] ^ from[i + 3];
        for (size_t i = both; i < writes; i++) to[i] = seen;
        int_sink = seen;
    }
}
