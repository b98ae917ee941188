/* The loops that limits.py times for the CPU's limits. It compiles them for the machine at hand. */
#include <stdbool.h>
#include <stdint.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

/* Enough chains to hide an FMA's latency on every port, and few enough to stay in registers. */
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif

typedef float vec __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t bits __attribute__((vector_size(VECTOR_BYTES)));

/* Returns the floating-point operations done. With `bf16` they are dot products of pairs, on a CPU
 * that has AVX512-BF16. */
int64_t multiply_add(int threads, int64_t rounds, bool bf16) {
    int64_t flops = 0;
#pragma omp parallel num_threads(threads) reduction(+ : flops)
    {
        volatile vec opaque = (vec){0} + 0x1p-20f; /* or the compiler folds the loop away */
        vec factor = opaque, sums[CHAINS];
        for (int i = 0; i < CHAINS; i++) sums[i] = opaque;
        int64_t round = 0, products = 0;
#ifdef __AVX512BF16__
        for (; bf16 && round < rounds; round++, products += 2) {
#pragma GCC unroll 24
            for (int i = 0; i < CHAINS; i++)
                sums[i] = _mm512_dpbf16_ps(sums[i], (__m512bh)factor, (__m512bh)factor);
        }
#else
        (void)bf16;
#endif
        for (; round < rounds; round++, products++) {
#pragma GCC unroll 24
            for (int i = 0; i < CHAINS; i++) sums[i] += sums[i] * factor;
        }
        for (int i = 0; i < CHAINS; i++) opaque = sums[i];
        flops += 2 * products * CHAINS * (int64_t)(sizeof(vec) / sizeof(float));
    }
    return flops;
}

/* Each thread walks several streams at once, since the prefetcher may not fill the bus from one.
 * One load brings in a whole line. Returns the bytes read. */
int64_t read_memory(int threads, const bits *data, int64_t bytes, int streams) {
    enum { LINE = 64 / VECTOR_BYTES, STEP = 2 * LINE };
    int64_t length = bytes / VECTOR_BYTES / threads / streams / STEP * STEP;
#pragma omp parallel for num_threads(threads)
    for (int thread = 0; thread < threads; thread++) {
        const volatile bits *own = data + length * streams * thread;
        for (int64_t at = 0; at < length; at += STEP)
            for (int stream = 0; stream < streams; stream++)
                for (int i = 0; i < STEP; i += LINE) (void)own[stream * length + at + i];
    }
    return length * streams * threads * VECTOR_BYTES;
}
