// Copies and stores that are predicated, or that take only some of their bytes: for unaligned rows
// and for the edges of a grid.
#pragma once

#include "cuda/ptx/common.cuh"

// Starts to copy 16 bytes, of which the first `bytes` are read and the rest are zeros.
DEVICE void cp_async_zfill(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
}

// The same, and prefetches the whole cache line to the L2.
DEVICE void cp_async_zfill_l2(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
}

DEVICE void cp_async_zfill_if(bool condition, uint32_t to, const char *from, int bytes) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0;"
                 "@p cp.async.cg.shared.global [%0], [%1], 16, %2;}" ::"r"(to),
                 "l"(from), "r"(bytes), "r"((int)condition)
                 : "memory");
}

// 8 bytes, which are zeros unless `exists`.
DEVICE void cp_async_8(void *to, const void *from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(smem_address(to)), "l"(from),
                 "r"(exists ? 8 : 0)
                 : "memory");
}

DEVICE void cp_async_4(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(to)), "l"(from)
                 : "memory");
}

// Keeps the barrier's phase open until the thread's copies so far have landed. It is no arrival.
DEVICE void cp_async_hold(uint64_t *bar) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(smem_address(bar)) : "memory");
}

// The thread arrives at the barrier once its copies so far have landed.
DEVICE void cp_async_mbarrier_arrive(uint64_t *bar) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(smem_address(bar))
                 : "memory");
}

// For results that are not read again soon, and so should not push inputs out of the L2.
DEVICE void store_streaming_if(bool condition, char *to, uint4 x) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::
            "l"(to),
        "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"((int)condition)
        : "memory");
}
