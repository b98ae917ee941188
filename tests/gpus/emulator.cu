// The Blackwell forward on a Hopper GPU: the kernel's own text, over emulators for tcgen05.cuh.
//
// They are written from the tcgen05 chapter of the PTX manual, and share no constant with the
// kernel. Tensor memory is global memory, and a product decodes its descriptors and multiplies
// element by element. They refuse what the manual forbids, and the modes that they do not model.
// After a refusal, all that the CTA loads is NaN.
//
// Products run at their commit, in the issuing warp and so beside the others. Loads and stores
// complete at once, so their order is checked by bookkeeping: a warp holds the columns that it has
// used until it has waited and fenced, and after a commit or such a fence it must fence again.
#include "emulator.h"

#include "cuda/ptx/sm90.cuh"

enum { LANES = 128, COLUMNS = 512, BANKS = 132, WARPS = 12, QUEUE = 8 };
constexpr uint32_t POISON = 0x7fff7fff; // NaN in every type

__device__ control emulator_control;
__device__ uint32_t banks[BANKS][COLUMNS][LANES];
__device__ int bank_is_taken[BANKS];

struct Product {
    uint64_t a, b;
    uint32_t d, instruction;
    product_kind kind; // PV has its A in tensor memory
    bool accumulate;
};

struct Warp {
    Product queue[QUEUE];
    int queued;
    unsigned held; // groups of 32 columns
    bool fenced, loading, storing;
};

struct State {
    Warp warps[WARPS];
    int bank, columns;
    bool refused;
};
static_assert(sizeof(State) <= EMULATOR_SMEM_BYTES);

extern __shared__ __align__(1024) char dynamic_smem[];

DEVICE unsigned kernel_smem_bytes() {
    unsigned bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
    return bytes - EMULATOR_SMEM_BYTES;
}

DEVICE volatile State *state() { return (State *)(dynamic_smem + kernel_smem_bytes()); }
DEVICE volatile Warp *own_warp() { return &state()->warps[threadIdx.x / 32]; }
DEVICE bool is_skipped(ordering step) { return emulator_control.skipped & step; }

DEVICE bool require(bool rule, int line = __builtin_LINE()) {
    if (rule) return true;
    state()->refused = true;
    atomicCAS(&emulator_control.refusing_line, 0, line);
    return false;
}

// ---- Allocation ----

// The kernel allocates before its first barrier, so the state starts here.
DEVICE void tcgen05_alloc(uint32_t *address, int columns) {
    int bank = blockIdx.x % BANKS;
    if (lane_id() == 0) {
        while (atomicCAS(&bank_is_taken[bank], 0, 1)) bank = (bank + 1) % BANKS;
        for (volatile Warp &w : state()->warps) {
            w.held = w.queued = 0;
            w.fenced = w.loading = w.storing = false;
        }
        state()->bank = bank;
        state()->columns = columns;
        state()->refused = false;
        require(columns >= 32 && columns <= COLUMNS && __popc(columns) == 1);
        *address = 0;
    }
    bank = uniform(bank);
    __threadfence();
    for (int i = lane_id(); i < COLUMNS * LANES / 4; i += 32)
        ((uint4 *)banks[bank])[i] = {POISON, POISON, POISON, POISON};
    __syncwarp();
}

DEVICE void tcgen05_dealloc(uint32_t address, int columns) {
    require(address == 0 && columns == state()->columns && own_warp()->fenced);
    for (volatile Warp &w : state()->warps) require(!w.held && !w.queued);
    __threadfence();
    __syncwarp();
    if (lane_id() == 0) atomicExch(&bank_is_taken[state()->bank], 0);
}

DEVICE bool is_allocated(uint32_t address, int lanes, int columns) {
    return (address >> 16) + lanes <= LANES && (address & 0xffff) + columns <= state()->columns;
}

DEVICE uint32_t *cell(uint32_t address) {
    return &banks[state()->bank][address & 0xffff][address >> 16];
}

DEVICE unsigned groups_of(uint32_t address, int columns) {
    const int first = address & 0xffff;
    return (2U << (first + columns - 1) / 32) - (1U << first / 32);
}

// ---- Order ----

// A load or store that was not awaited stays held.
DEVICE void tcgen05_fence_before_sync() {
    volatile Warp *w = own_warp();
    __syncwarp();
    if (!is_skipped(FENCE_BEFORE) && !w->loading && !w->storing) w->held = 0;
    w->fenced = false;
    __syncwarp();
}

DEVICE void tcgen05_fence_after_sync() {
    __syncwarp();
    if (!is_skipped(FENCE_AFTER)) own_warp()->fenced = true;
    __syncwarp();
}

DEVICE void tcgen05_wait_ld() {
    if (!is_skipped(WAIT_LD)) own_warp()->loading = false;
    __syncwarp();
}

DEVICE void tcgen05_wait_st() {
    if (!is_skipped(WAIT_ST)) own_warp()->storing = false;
    __syncwarp();
}

// ---- Loads and stores ----

DEVICE bool may_access(uint32_t address) {
    const unsigned lane = address >> 16, groups = groups_of(address, 32);
    require(__all_sync(ALL_LANES, address == (uint32_t)uniform(address)));
    require(own_warp()->fenced);
    if (lane_id() == 0) own_warp()->held = own_warp()->held | groups;
    __syncwarp();
    return require(lane / 32 == threadIdx.x / 32 % 4 && lane % 16 == 0 &&
                   is_allocated(address, 16, 32));
}

// Where a thread's register i lies from the first cell, in the shape 16 x BITS: each step of BITS
// is shared out among four threads, for lane l / 4 and then for the lane 8 below.
template <int BITS> DEVICE int place_of(int i) {
    const int run = BITS / 32 / 4;
    const int column = i / (2 * run) * 4 * run + lane_id() % 4 * run + i % run;
    return column * LANES + lane_id() / 4 + i / run % 2 * 8;
}

DEVICE void tcgen05_ld(float *x, uint32_t from) {
    const bool good = may_access(from) && !state()->refused;
    const uint32_t *first = cell(from);
    UNROLL
    for (int i = 0; i < 16; i++) x[i] = __uint_as_float(good ? first[place_of<256>(i)] : POISON);
    own_warp()->loading = true;
    __syncwarp();
}

template <int BITS, typename Word> DEVICE void store_words(uint32_t to, const Word *x) {
    require(!own_warp()->loading);
    if (may_access(to)) {
        uint32_t *first = cell(to);
        UNROLL
        for (int i = 0; i < 16; i++) memcpy(first + place_of<BITS>(i), x + i, 4);
    }
    own_warp()->storing = true;
    __syncwarp();
}

DEVICE void tcgen05_st(uint32_t to, const float *x) { store_words<256>(to, x); }
DEVICE void tcgen05_st(uint32_t to, const uint32_t *x) { store_words<128>(to, x); }

// ---- Products ----

DEVICE unsigned field(uint64_t word, int first, int last) {
    return word >> first & (2U << (last - first)) - 1;
}

// Element (i, k) of A or of B^T in shared memory, in the canonical layouts for 128-byte swizzle.
DEVICE uint16_t shared_element(uint64_t descriptor, bool transposed, int i, int k) {
    const unsigned leading = 16 * field(descriptor, 16, 29),
                   stride = 16 * field(descriptor, 32, 45);
    unsigned address = 16 * field(descriptor, 0, 13);
    if (transposed)
        address += i / 64 * leading + i % 64 * 2 + k / 8 * stride + k % 8 * 128;
    else
        address += i / 8 * stride + i % 8 * 128 + k * 2;
    const unsigned offset = (address ^ field(address, 7, 9) << 4) - smem_address(dynamic_smem);
    return require(offset < kernel_smem_bytes()) ? *(uint16_t *)(dynamic_smem + offset) : 0;
}

DEVICE void check_descriptor(uint64_t descriptor) {
    require(!field(descriptor, 14, 15) && !field(descriptor, 30, 31) && !field(descriptor, 53, 60));
    require(field(descriptor, 46, 48) == 1);
    require(!field(descriptor, 52, 52));     // absolute strides, which sm_100 lacks
    require(!field(descriptor, 49, 51));     // not modelled: a base offset
    require(field(descriptor, 61, 63) == 2); // not modelled: other swizzles
}

DEVICE bool check_instruction(uint32_t instruction) {
    const int n = 8 * field(instruction, 17, 22), m = 16 * field(instruction, 24, 28);
    require(!field(instruction, 3, 3) && !field(instruction, 6, 6) && !field(instruction, 23, 23) &&
            !field(instruction, 29, 29));
    require(field(instruction, 7, 9) <= 1 &&
            field(instruction, 10, 12) == field(instruction, 7, 9));
    require(!field(instruction, 0, 2) &&
            !field(instruction, 30, 31));   // not modelled: sparsity, shifts
    require(field(instruction, 4, 5) == 1); // not modelled: float16 sums
    return require(m == LANES && n >= 16 && n <= 256 && n % 16 == 0);
}

DEVICE float value_of(uint16_t element, uint32_t instruction, int negating_bit) {
    const float x =
        field(instruction, 7, 9) ? load_float(&element, AK_BF16) : load_float(&element, AK_F16);
    return field(instruction, negating_bit, negating_bit) ? -x : x;
}

DEVICE uint16_t a_element(const Product &p, int row, int k) {
    if (p.kind == QK) return shared_element(p.a, field(p.instruction, 15, 15), row, k);
    return cell(p.a)[k / 2 * LANES + row] >> k % 2 * 16;
}

DEVICE bool may_multiply(const Product &p, int columns) {
    const unsigned d = groups_of(p.d, columns), a = p.kind == PV ? groups_of(p.a, 8) : 0;
    require(!(d & a));
    require(lane_id() >= WARPS || !(state()->warps[lane_id()].held & (d | a)));
    if (p.kind == QK) check_descriptor(p.a);
    check_descriptor(p.b);
    return check_instruction(p.instruction) && require(is_allocated(p.d, LANES, columns)) &&
           require(p.kind == QK || (is_allocated(p.a, LANES, 8) && !field(p.instruction, 15, 15)));
}

DEVICE void multiply(const Product p) {
    enum { BATCH = 8 }; // of columns, whose loads overlap
    const int columns = 8 * field(p.instruction, 17, 22);
    if (!may_multiply(p, columns)) return;
    NO_UNROLL
    for (int row = lane_id(); row < LANES; row += 32) {
        float a[16], *sums = (float *)cell(p.d) + row;
        UNROLL
        for (int k = 0; k < 16; k++) a[k] = value_of(a_element(p, row, k), p.instruction, 13);
        NO_UNROLL
        for (int first = 0; first < columns; first += BATCH) {
            float x[BATCH];
            UNROLL
            for (int n = 0; n < BATCH; n++) x[n] = p.accumulate ? sums[(first + n) * LANES] : 0;
            // The lanes read two columns of B between them.
            UNROLL
            for (int n = 0; n < BATCH; n += 2) {
                const uint16_t b = shared_element(p.b, field(p.instruction, 16, 16),
                                                  first + n + lane_id() / 16, lane_id() % 16);
                const float own = value_of(b, p.instruction, 14);
                UNROLL
                for (int i = 0; i < 32; i++)
                    x[n + i / 16] += a[i % 16] * __shfl_sync(ALL_LANES, own, i);
            }
            UNROLL
            for (int n = 0; n < BATCH; n++) sums[(first + n) * LANES] = x[n];
        }
    }
}

// Products keep their order only if they have one accumulator.
DEVICE void enqueue(Product p) {
    Warp *w = (Warp *)own_warp();
    if (lane_id() == 0 &&
        require(w->fenced && w->queued < QUEUE && (!w->queued || w->queue[0].d == p.d)))
        w->queue[w->queued++] = p;
    __syncwarp();
}

DEVICE void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, int accumulate) {
    enqueue({a, b, d, instruction, QK, accumulate != 0});
}

DEVICE void tcgen05_mma(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, int accumulate) {
    enqueue({a, b, d, instruction, PV, accumulate != 0});
}

DEVICE void tcgen05_commit(uint64_t *bar) {
    Warp *w = (Warp *)own_warp();
    NO_UNROLL
    for (int i = 0; i < w->queued; i++) {
        Product p = w->queue[i];
        p.a ^= emulator_control.flips[p.kind][A_DESCRIPTOR];
        p.b ^= emulator_control.flips[p.kind][B_DESCRIPTOR];
        p.instruction ^= emulator_control.flips[p.kind][INSTRUCTION];
        multiply(p);
    }
    __syncwarp();
    w->queued = 0;
    w->fenced = false;
    __syncwarp();
    if (lane_id() == 0) mbarrier_arrive(bar);
}

#define SM100_TCGEN05_CUH
#include "cuda/attention/forward/sm100.cu"
