// A small wrapper for each PTX instruction that all GPUs have. MATH selects the 16-bit type.
#pragma once

#include "cuda/variant.cuh"

#define DEVICE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define ALL_LANES 0xffffffffU

#if MATH == MATH_F16
#define HALF_PTX "f16"
#else
#define HALF_PTX "bf16"
#endif

// ---- Warps ----

DEVICE int lane_id() { return threadIdx.x % 32; }

// For rare paths: what is computed from this cannot be hoisted into a register that a loop needs.
DEVICE unsigned fresh_lane_id() {
    unsigned lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// The same for threadIdx.x.
DEVICE unsigned fresh_thread_id() {
    unsigned id;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
    return id;
}

// Tells ptxas that x is the same in every lane, so it may live in a uniform register.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// Whether x or y is above its limit in any lane. Written in C, this is one instruction longer,
// which is enough for ptxas to reorder the Hopper forward's softmax and spill.
DEVICE bool any_above(float x, float x_limit, float y, float y_limit) {
    int any;
    asm volatile("{.reg .pred p; setp.gt.ftz.f32 p, %1, %2; setp.gt.or.ftz.f32 p, %3, %4, p;"
                 " vote.sync.any.pred p, p, -1; selp.b32 %0, 1, 0, p;}"
                 : "=r"(any)
                 : "f"(x), "f"(x_limit), "f"(y), "f"(y_limit));
    return any;
}

// Inclusive.
template <typename Count> DEVICE Count warp_prefix_sum(Count x) {
    UNROLL
    for (int step = 1; step < 32; step *= 2) {
        const Count before = __shfl_up_sync(ALL_LANES, x, step);
        if (lane_id() >= step) x += before;
    }
    return x;
}

// ---- Programmatic dependent launch (PDL). A kernel launched with `pdl` may start once the one
// before has called pdl_launch_dependents, and must call pdl_wait before it touches that one's
// memory. ----

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_and_wait() {
    pdl_launch_dependents();
    pdl_wait();
}

// ---- Arithmetic ----

// Takes the next digit of a mixed-radix number.
template <typename Number> DEVICE int take_digit(Number *number, unsigned base) {
    if (base == 1) return 0;
    const int digit = *number % base;
    *number /= base;
    return digit;
}

// All the bits from bit `count` up, for any count.
DEVICE uint64_t shifted_ones(int count) {
    uint64_t bits;
    asm("shl.b64 %0, -1, %1;" : "=l"(bits) : "r"(max(count, 0)));
    return bits;
}

DEVICE float ex2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Good to 11 bits.
DEVICE float tanh_approx(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// Two elements of the variant's 16-bit type.
DEVICE uint32_t pack_halves(float low, float high) {
    uint32_t pair;
    asm("cvt.rn." HALF_PTX "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Ties round away from zero.
DEVICE uint32_t cvt_rna_tf32(float x) {
    uint32_t bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}

// d (16 x 8) += a b, over 16 terms of the variant's 16-bit type.
DEVICE void mma_m16n8k16(float *d, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_PTX "." HALF_PTX ".f32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same over 8 terms of TF32.
DEVICE void mma_m16n8k8(float *d, const uint32_t *a, const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Transposes a matrix of 16-bit elements, of which each thread holds a pair.
DEVICE uint32_t transposed_8x8(uint32_t pair) {
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// ---- Global memory ----

// `word` unless `exists`. Written in C, the compiler would wait for each load to select its result.
template <int BYTES> DEVICE uint32_t load_if(const void *from, int exists, uint32_t word = 0) {
#define LOAD_AS(type)                                                                              \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global." type " %0, [%1];}"           \
                 : "+r"(word)                                                                      \
                 : "l"(from), "r"(exists))
    if (BYTES == 1) LOAD_AS("u8");
    if (BYTES == 2) LOAD_AS("u16");
    if (BYTES == 4) LOAD_AS("u32");
#undef LOAD_AS
    return word;
}

DEVICE void load_vector_if(uint32_t *words, const void *from, int exists) {
    words[0] = words[1] = words[2] = words[3] = 0;
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(from), "r"(exists));
}

DEVICE void load_vector(uint32_t *words, const void *from) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
}

// Being volatile, this stays ahead of the waits that hide its trip to memory.
DEVICE uint64_t load_early(const uint64_t *from) {
    uint64_t word;
    asm volatile("ld.global.u64 %0, [%1];" : "=l"(word) : "l"(from));
    return word;
}

// Being volatile, two of these make one trip to memory, even if a branch needs only the first.
template <typename Four> DEVICE Four load_now(const Four *from) {
    union {
        Four whole;
        uint4 words;
    } x;
    asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.words.x), "=r"(x.words.y), "=r"(x.words.z), "=r"(x.words.w)
                 : "l"(from)
                 : "memory");
    return x.whole;
}

DEVICE void prefetch_to_l1(const void *line) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(line));
}

DEVICE void prefetch_to_l2(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// ---- Shared memory ----

// After this the compiler reads values from memory again, instead of holding them in registers.
DEVICE void compiler_barrier() { asm volatile("" ::: "memory"); }

DEVICE uint32_t smem_address(const void *p) { return (uint32_t)__cvta_generic_to_shared(p); }

DEVICE void ldmatrix_x4(uint32_t *r, const void *from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(smem_address(from))
                 : "memory");
}

DEVICE void ldmatrix_x4_trans(uint32_t *r, const void *from) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(smem_address(from))
                 : "memory");
}

// 16 bytes, which are zeros unless `exists`.
DEVICE void cp_async(void *to, const void *from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem_address(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

// The same for data that the L2 should drop first. If ptxas 13.0 finds a uniform term in this one's
// shared address, it emits an illegal instruction. The mask changes no address, but hides its
// terms.
DEVICE void cp_async_once(void *to, const void *from, bool exists) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("{.reg .b32 a; and.b32 a, %0, 0x7fffffff;"
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [a], [%1], 16, %2, %3;}" ::"r"(
                     smem_address(to)),
                 "l"(from), "r"(exists ? 16 : 0), "l"(policy)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Barriers ----

DEVICE void bar_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void bar_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
