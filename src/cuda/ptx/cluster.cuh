// Hopper's clusters: their barrier, and stores into another CTA's shared memory (DSMEM).
#pragma once

#include "cuda/ptx/common.cuh"

DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;"); }

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The address in CTA `rank` of the cluster that matches `own` in the caller's shared memory.
DEVICE uint32_t mapa(const void *own, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(smem_address(own)), "r"(rank));
    return address;
}

// Stores two floats, and counts their bytes at the mbarrier `bar`. Both addresses come from mapa.
DEVICE void st_async(uint32_t to, float x, float y, uint32_t bar) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
                 " [%0], {%1, %2}, [%3];" ::"r"(to),
                 "f"(x), "f"(y), "r"(bar)
                 : "memory");
}

// The same for four.
DEVICE void st_async(uint32_t to, const float *x, uint32_t bar) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
                 "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(bar)
                 : "memory");
}

DEVICE void mbarrier_arrive_remote(uint32_t bar) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(bar) : "memory");
}

// Waits for the first phase of `bar`, and then sees what other CTAs stored by st_async.
DEVICE void mbarrier_wait_cluster(uint64_t *bar) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"
                 " p, [%0], 0; @!p bra again;}" ::"r"(smem_address(bar))
                 : "memory");
}
