// Hopper's barriers and copies: one small wrapper for each PTX instruction.
#pragma once

#include <cuda.h>

#include "cuda/ptx/common.cuh"
#include "cuda/tma_rows.h"

DEVICE bool elect_one() {
    int chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}"
                 : "=r"(chosen));
    return chosen;
}

template <int N> DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

template <int N> DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// ---- Barriers ----

DEVICE void mbarrier_init(uint64_t *bar, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(bar)), "r"(arrivals));
}

DEVICE void mbarrier_arrive(uint64_t *bar) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(bar)) : "memory");
}

DEVICE void mbarrier_arrive_many(uint64_t *bar, int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(bar)), "r"(count)
                 : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(uint64_t *bar, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(bar)),
                 "r"(bytes)
                 : "memory");
}

DEVICE void mbarrier_wait(uint64_t *bar, uint32_t parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 "@!p bra again;}" ::"r"(smem_address(bar)),
                 "r"(parity)
                 : "memory");
}

// For the waits of loading threads, where every deadlock ends up. With -DBOUNDED_WAITS it traps
// after about a second instead of hanging the GPU.
DEVICE void mbarrier_wait_watched(uint64_t *bar, uint32_t parity) {
#ifdef BOUNDED_WAITS
    for (const unsigned start = clock(); (unsigned)clock() - start < 2000000000;) {
        int done;
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "selp.b32 %0, 1, 0, p;}"
                     : "=r"(done)
                     : "r"(smem_address(bar)), "r"(parity)
                     : "memory");
        if (done) return;
    }
    __trap();
#else
    mbarrier_wait(bar, parity);
#endif
}

DEVICE void fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Lets wgmma and TMA see this thread's earlier writes to shared memory.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Counters shared between CTAs ----

DEVICE unsigned load_acquire(const unsigned *counter) {
    unsigned value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

DEVICE void increment_release(unsigned *counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE void fence_proxy_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Four atomic additions in the L2, with no result.
DEVICE void add_vector_if(float *to, const float *x, int condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::
            "l"(to),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(condition));
}

// ---- Copies ----

enum { SLAB_ELEMENTS = MATH == MATH_TF32 ? SLAB_COLUMNS / 2 : SLAB_COLUMNS };

DEVICE int slice_column() { return SLICED ? blockIdx.z * V_HEAD_SIZE : 0; }

// A CTA counts slabs from the start of its slice.
DEVICE int column_of_slab(int slab) { return slice_column() + slab * SLAB_ELEMENTS; }

// Even a hint that changes nothing slows the loads of short sequences.
enum Reuse { READ_AGAIN, READ_ONCE, NO_HINT };

// The policies evict_first and evict_normal, as CUTLASS encodes them. As constants they need no
// registers.
DEVICE uint64_t l2_policy(Reuse reuse) {
    return (reuse == READ_ONCE ? 0x12f0ULL : 0x1000ULL) << 48;
}

DEVICE void prefetch_tensormap(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// One slab of the box that starts `row` rows into the run.
DEVICE void tma_load(void *to, const CUtensorMap *map, row_run run, int row, int slab,
                     uint64_t *bar, Reuse reuse) {
    if (reuse == NO_HINT) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(smem_address(to)),
                     "l"(map), "r"(column_of_slab(slab)), "r"(run.row + row), "r"(run.fine),
                     "r"(run.coarse), "r"(smem_address(bar))
                     : "memory");
        return;
    }
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(smem_address(to)),
                 "l"(map), "r"(column_of_slab(slab)), "r"(run.row + row), "r"(run.fine),
                 "r"(run.coarse), "r"(smem_address(bar)), "l"(l2_policy(reuse))
                 : "memory");
}

DEVICE void tma_prefetch(const CUtensorMap *map, row_run run, int slab) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(column_of_slab(slab)), "r"(run.row), "r"(run.fine), "r"(run.coarse)
                 : "memory");
}

DEVICE void tma_store(const void *from, const CUtensorMap *map, row_run run, int row, int slab) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%1, {%2, %3, %4, %5}], [%0], %6;" ::"r"(smem_address(from)),
                 "l"(map), "r"(column_of_slab(slab)), "r"(run.row + row), "r"(run.fine),
                 "r"(run.coarse), "l"(l2_policy(READ_ONCE))
                 : "memory");
}

DEVICE void bulk_load(void *to, const void *from, int bytes, uint64_t *bar) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(smem_address(to)),
        "l"(from), "r"(bytes), "r"(smem_address(bar))
        : "memory");
}

DEVICE void bulk_store(void *to, const void *from, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(smem_address(from)), "r"(bytes)
                 : "memory");
}

DEVICE void bulk_add(void *to, const void *from, int bytes) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(smem_address(from)), "r"(bytes)
        : "memory");
}

DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores, but for its last PENDING commits, have read their shared
// memory.
template <int PENDING = 0> DEVICE void bulk_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void bulk_wait_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Drops a 128-byte line from the L2 without writing it back to memory.
DEVICE void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// ---- Shared memory. Being volatile, these keep their place among the wgmmas. ----

DEVICE float4 load_shared(const float4 *from) {
    float4 x;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
                 : "r"(smem_address(from))
                 : "memory");
    return x;
}

DEVICE void store_shared_if(int condition, float4 *to, const float *x) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4};}" ::"r"(
            smem_address(to)),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(condition)
        : "memory");
}

DEVICE void stmatrix_x4(void *to, const uint32_t *r) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(smem_address(to)),
        "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
        : "memory");
}

// ---- Tensor cores ----

// A product runs along a shared-memory matrix's columns (K-major), or down its rows (MN-major).
enum Direction { ALONG_COLUMNS, DOWN_ROWS };

// Ties round to even, as they do in a TMA load.
DEVICE uint32_t cvt_rn_tf32(float x) {
    uint32_t bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
    return bits;
}
