/* Macros and integer helpers that let the rules in src/core compile both as C11 and as CUDA. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __CUDACC__
#define INLINE static __host__ __device__ __forceinline__
#define CONSTEXPR static constexpr __host__ __device__
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define CONSTEXPR INLINE
#endif

#define LOG2_E 1.44269504088896341F
#define LN_2 0.69314718055994531F

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

CONSTEXPR int min_int(int a, int b) { return a < b ? a : b; }
CONSTEXPR int max_int(int a, int b) { return a > b ? a : b; }
CONSTEXPR int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
CONSTEXPR int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
CONSTEXPR int clamp_int(int64_t x, int low, int high) {
    return (int)min_i64(max_i64(x, low), high);
}

/* For a >= 0 and b > 0. */
CONSTEXPR int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
CONSTEXPR int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/* The last two are for x > 0. */
#ifdef __CUDA_ARCH__
INLINE int count_bits(uint32_t x) { return __popc(x); }
INLINE int lowest_bit(uint32_t x) { return __ffs(x) - 1; }
INLINE int highest_bit(uint32_t x) { return 31 - __clz(x); }
#else
INLINE int count_bits(uint32_t x) { return __builtin_popcount(x); }
INLINE int lowest_bit(uint32_t x) { return __builtin_ctz(x); }
INLINE int highest_bit(uint32_t x) { return 31 - __builtin_clz(x); }
#endif
