// A wait that lasts for many blocks.
#pragma once

#include "cuda/ptx/common.cuh"

// A lone thread in mbarrier_wait spins, and slows the warps that share its scheduler.
DEVICE void mbarrier_wait_asleep(uint64_t *bar, uint32_t parity) {
    asm volatile("{.reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@p bra done; nanosleep.u32 200; bra again; done:}" ::"r"(smem_address(bar)),
                 "r"(parity)
                 : "memory");
}
