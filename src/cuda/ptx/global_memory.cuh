// Accesses to global memory that C cannot spell: predicated by width, or ordered across the GPU.
#pragma once

#include "cuda/ptx/common.cuh"

// Loads 32 bits if `wide`, 16 if `narrow`, and gives 0 if neither. A branch would keep neighbouring
// loads from being in flight together.
DEVICE uint32_t load_either_if(const void *from, int wide, int narrow) {
    uint32_t bits = 0;
    asm volatile("{.reg .pred wide, narrow; setp.ne.b32 wide, %2, 0; setp.ne.b32 narrow, %3, 0;"
                 "@wide ld.global.b32 %0, [%1]; @narrow ld.global.u16 %0, [%1];}"
                 : "+r"(bits)
                 : "l"(from), "r"(wide), "r"(narrow));
    return bits;
}

// Of 2 or 4 bytes, with no branch.
template <int BYTES> DEVICE void store_if(void *to, uint32_t bits, int condition) {
#define STORE_AS(type)                                                                             \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global." type                         \
                 " [%0], %1;}" ::"l"(to),                                                          \
                 "r"(bits), "r"(condition))
    if (BYTES == 2) STORE_AS("u16");
    if (BYTES == 4) STORE_AS("u32");
#undef STORE_AS
}

DEVICE void store_relaxed(unsigned long long *to, unsigned long long x) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(x) : "memory");
}

// Returns the value before the addition.
DEVICE unsigned long long atomic_add_acq_rel(unsigned long long *to, unsigned long long x) {
    unsigned long long before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
                 : "=l"(before)
                 : "l"(to), "l"(x)
                 : "memory");
    return before;
}
