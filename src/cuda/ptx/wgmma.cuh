// wgmma for the variant's type.
#pragma once

#include "cuda/ptx/sm90.cuh"

// ---- Order ----

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler's front end from moving uses of x across a wgmma fence or wait.
template <int N> DEVICE void pin(float *x) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> DEVICE void pin(uint32_t *x) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i])::"memory");
}

// Declares the old contents of x dead. Without it, wgmmas of two widths on one array serialise.
template <int N> DEVICE void forget(float *x) {
    UNROLL
    for (int i = 0; i < N; i++) asm volatile("" : "=f"(x[i]));
}

// ---- Products. Inline PTX numbers its operands, so each width spells out its own. ----

// clang-format off
#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC16(i) ACC8(i), ACC8(i + 8)
#define ACC32(i) ACC16(i), ACC16(i + 16)
#define TEN(tens) ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4" \
                  ",%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9"
#define TO_9 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define TO_29 TO_9 TEN(1) TEN(2)
#define TO_59 TO_29 TEN(3) TEN(4) TEN(5)
#define TO_89 TO_59 TEN(6) TEN(7) TEN(8)

// Width, accumulator's registers, the numbers of the seven operands after them, accumulator.
#define WIDTHS(X) \
    X(8, "%0,%1,%2,%3", 4, 5, 6, 7, 8, 9, 10, "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])) \
    X(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14, ACC8(0)) \
    X(32, TO_9 ",%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22, ACC16(0)) \
    X(48, TO_9 TEN(1) ",%20,%21,%22,%23", 24, 25, 26, 27, 28, 29, 30, ACC16(0), ACC8(16)) \
    X(64, TO_29 ",%30,%31", 32, 33, 34, 35, 36, 37, 38, ACC32(0)) \
    X(80, TO_29 TEN(3), 40, 41, 42, 43, 44, 45, 46, ACC32(0), ACC8(32)) \
    X(96, TO_29 TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47", 48, 49, 50, 51, 52, 53, 54, \
      ACC32(0), ACC16(32)) \
    X(112, TO_29 TEN(3) TEN(4) ",%50,%51,%52,%53,%54,%55", 56, 57, 58, 59, 60, 61, 62, \
      ACC32(0), ACC16(32), ACC8(48)) \
    X(128, TO_59 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70, ACC32(0), ACC32(32)) \
    X(192, TO_89 ",%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102, \
      ACC32(0), ACC32(32), ACC32(64)) \
    X(256, TO_89 TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127", \
      128, 129, 130, 131, 132, 133, 134, ACC32(0), ACC32(32), ACC32(64), ACC32(96))

// TF32 takes the same 32 bytes of each row for a step, but only along columns.
#if MATH == MATH_TF32
#define STEP_PTX "k8.f32.tf32.tf32"
#define DIRECTIONS(a, b) ""
#else
#define STEP_PTX "k16.f32." HALF_PTX "." HALF_PTX
#define DIRECTIONS(a, b) ", %" #a ", %" #b
#endif

#define WGMMA(width, registers, b, accumulate) \
    ".reg .b64 b; mov.b64 b, {%" #b ", 0x40000040}; .reg .pred p; setp.ne.b32 p, %" #accumulate ", 0;" \
    "wgmma.mma_async.sync.aligned.m64n" #width STEP_PTX " {" registers "}, "

#define FROM_SHARED(width, registers, n0, n1, n2, n3, n4, n5, n6, ...) \
    if constexpr (N == width) \
        asm volatile("{.reg .b64 a; mov.b64 a, {%" #n2 ", 0x40000040};" WGMMA(width, registers, n0, n1) \
                     "a, b, p, 1, 1" DIRECTIONS(n3, n4) ";}" \
                     : __VA_ARGS__ : "r"(b), "r"(accumulate), "r"(a), "n"((int)A), "n"((int)B)); \
    else

#define FROM_REGISTERS(width, registers, n0, n1, n2, n3, n4, n5, n6, ...) \
    if constexpr (N == width) \
        asm volatile("{" WGMMA(width, registers, n0, n1) \
                     "{%" #n2 ", %" #n3 ", %" #n4 ", %" #n5 "}, b, p, 1, 1, %" #n6 ";}" \
                     : __VA_ARGS__ \
                     : "r"(b), "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"((int)B)); \
    else

// d (64 x N) = a b + (accumulate ? d : 0), with both operands in shared memory.
template <int N, Direction A, Direction B>
DEVICE void wgmma(float *d, uint32_t a, uint32_t b, int accumulate) {
    WIDTHS(FROM_SHARED) static_assert(N < 0, "no such width");
}

// The same with a in four registers.
template <int N, Direction B>
DEVICE void wgmma(float *d, const uint32_t *a, uint32_t b, int accumulate) {
    WIDTHS(FROM_REGISTERS) static_assert(N < 0, "no such width");
}
// clang-format on
