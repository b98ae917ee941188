// Blackwell's tensor memory: one small wrapper for each tcgen05 instruction. Whole warps call them.
//
// Tensor memory has 128 lanes of 512 32-bit columns, and an address is lane << 16 | column. Warp w
// of a CTA can load and store only the 32 lanes from 32 * (w % 4).
//
// The tests define this guard to put stand-ins in their place.
#ifndef SM100_TCGEN05_CUH
#define SM100_TCGEN05_CUH

#include "cuda/ptx/sm90.cuh"

// ---- Allocation. The address lands in shared memory. ----

DEVICE void tcgen05_alloc(uint32_t *address, int columns) {
    asm volatile(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(smem_address(address)),
        "r"(columns)
        : "memory");
}

DEVICE void tcgen05_dealloc(uint32_t address, int columns) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address),
                 "r"(columns)
                 : "memory");
}

// ---- Order ----

DEVICE void tcgen05_fence_before_sync() {
    asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
DEVICE void tcgen05_fence_after_sync() {
    asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}
DEVICE void tcgen05_wait_ld() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
DEVICE void tcgen05_wait_st() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// ---- Loads and stores of 16 lanes and 32 columns, in the register layouts of mma.sync ----

// clang-format off
#define FOUR(kind, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define SIXTEEN(kind) FOUR(kind, 0), FOUR(kind, 4), FOUR(kind, 8), FOUR(kind, 12)
#define REGISTERS "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}"

// An accumulator.
DEVICE void tcgen05_ld(float *x, uint32_t from) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x4.b32 " REGISTERS ", [%16];"
                 : SIXTEEN("=f") : "r"(from) : "memory");
}

DEVICE void tcgen05_st(uint32_t to, const float *x) {
    asm volatile("tcgen05.st.sync.aligned.16x256b.x4.b32 [%16], " REGISTERS ";"
                 :: SIXTEEN("f"), "r"(to) : "memory");
}

// An A operand, with two elements in each column.
DEVICE void tcgen05_st(uint32_t to, const uint32_t *x) {
    asm volatile("tcgen05.st.sync.aligned.16x128b.x8.b32 [%16], " REGISTERS ";"
                 :: SIXTEEN("r"), "r"(to) : "memory");
}

// ---- Products. One lane issues them, and elect.sync always picks the same. ----

#define ELECTED "{.reg .pred one, add; elect.sync _|one, 0xffffffff;"
#define MMA ELECTED "setp.ne.b32 add, %4, 0; @one tcgen05.mma.cta_group::1.kind::f16 "

// d = a b + (accumulate ? d : 0), with both operands in shared memory.
DEVICE void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, int accumulate) {
    asm volatile(MMA "[%0], %1, %2, %3, add;}"
                 :: "r"(d), "l"(a), "l"(b), "r"(instruction), "r"(accumulate) : "memory");
}

// The same with a in tensor memory.
DEVICE void tcgen05_mma(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, int accumulate) {
    asm volatile(MMA "[%0], [%1], %2, %3, add;}"
                 :: "r"(d), "r"(a), "l"(b), "r"(instruction), "r"(accumulate) : "memory");
}

// Arrives once, when all the warp's products so far are complete.
DEVICE void tcgen05_commit(uint64_t *bar) {
    asm volatile(ELECTED
                 "@one tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];}"
                 :: "r"(smem_address(bar)) : "memory");
}
// clang-format on

#endif
