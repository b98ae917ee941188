/* The loops that limits.py times for the CPU's limits. It compiles them for the machine at hand. */
#include <stdint.h>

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

/* Returns the floating-point operations done. */
int64_t multiply_add(int threads, int64_t rounds) {
    int64_t flops = 0;
#pragma omp parallel num_threads(threads) reduction(+ : flops)
    {
        volatile vec opaque = (vec){0} + 0x1p-20f; /* or the compiler folds the loop away */
        vec factor = opaque, sums[CHAINS];
        for (int i = 0; i < CHAINS; i++) sums[i] = opaque;
        for (int64_t round = 0; round < rounds; round++) {
#pragma GCC unroll 24
            for (int i = 0; i < CHAINS; i++) sums[i] += sums[i] * factor;
        }
        for (int i = 0; i < CHAINS; i++) opaque = sums[i];
        flops += 2 * rounds * CHAINS * (int64_t)(sizeof(vec) / sizeof(float));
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
