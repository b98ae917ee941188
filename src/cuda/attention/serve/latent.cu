// Latent attention (MLA) on Hopper, for the tasks of a schedule:
//
//     S = Qv V^T + Q K^T      P = exp(S - row_max)      O = rescale * O + P V
//
// A task has up to 64 rows, which share each load of a 576-wide key. Their O alone fills the
// registers of two warpgroups, so each of a CTA's four has its own role:
//
//     gather      draws the tasks, and copies blocks of keys by cp.async, from any slots
//     scores      holds the queries, makes S, and leaves it in shared memory
//     two values  each turn S into P, and add P V for half of the columns
//
// The softmax is thus done twice, but the scores' products never wait for it.
//
// A task's queries come down the pipeline ahead of its keys, as two blocks of the same shape. After
// its last S, one more step hands over the rows' plans. HEAD_SIZE is that of a partial's slice.
#include "cuda/attention/serve/task.cuh"
#include "cuda/lib/pipeline.cuh"
#include "cuda/lib/sm90_mma.cuh"
#include "cuda/ptx/partial_copy.cuh"

enum {
    BLOCK_KEYS = LATENT_BLOCK_KEYS,
    SCORES = BLOCK_KEYS / 2,
    COLUMNS = LATENT_COLUMNS + ROTARY_COLUMNS,
    STEPS = COLUMNS / 16,
    HELD_STEPS = 24, // of the queries, for which the scores have registers
    LATENT_SLABS = slabs_for(LATENT_COLUMNS),
    Q_BLOCKS = LATENT_ROWS / BLOCK_KEYS,
    OWN_SLICES = SERVE_SLICES / 2,
    STAGES = 5,
    TASK_STAGES = 8, // more tasks than the pipeline holds
    GATHER_REGISTERS = 32,
    VALUE_REGISTERS = 168,
    SCORE_REGISTERS = 512 - GATHER_REGISTERS - 2 * VALUE_REGISTERS,
};

struct __align__(8) BlockFlags {
    unsigned missing; // a bit for each key
    unsigned bad_entry;
};

struct Shared {
    Matrix<BLOCK_KEYS, COLUMNS> blocks[STAGES];
    Matrix<LATENT_ROWS, 16 * (STEPS - HELD_STEPS)> q; // their other steps
    float4 scores[2][SCORES / 4][128];
    BlockFlags flags[STAGES];
    RowPlans<WARP_ROWS> plans[4];
    Task tasks[TASK_STAGES]; // one with no rows ends the kernel
    Pipeline<STAGES> block_pipeline;
    Pipeline<2> score_pipeline;
};
static_assert(sizeof(Shared) <= LATENT_SMEM_BYTES);
extern __shared__ __align__(1024) char dynamic_smem[];
#define smem (*(Shared *)dynamic_smem)

DEVICE int warp_in_group() { return uniform(threadIdx.x / 32 % 4); }

DEVICE int count_blocks(const Task &t) {
    return (length_of(t.split.keys) + BLOCK_KEYS - 1U) / BLOCK_KEYS;
}

// ---- Gather ----

// By one warp. Lane i says where row i is, as (sample or page, head, row). Eight lanes copy each.
DEVICE void copy_block(unsigned item, const view *latent, const view *rotary, int sample, int head,
                       int row, bool bad_entry) {
    const BlockFlags flags = {__ballot_sync(ALL_LANES, sample < 0),
                              __ballot_sync(ALL_LANES, bad_entry)};
    const uint64_t starts[] = {(uint64_t)view_at(latent, sample, head, row, 0),
                               (uint64_t)view_at(rotary, sample, head, row, 0)};
    const int lane = lane_id() % 8;
    uint64_t *full = producer_acquire(&smem.block_pipeline, item);
#pragma unroll 2
    for (int i = 0; i < BLOCK_KEYS; i += 4) {
        const int own = i + lane_id() / 8;
        const char *from[2];
        UNROLL
        for (int j = 0; j < 2; j++)
            from[j] = (const char *)__shfl_sync(ALL_LANES, starts[j], own) + lane * VECTOR_BYTES;
        char *to = smem.blocks[item % STAGES][0][own] + (lane ^ own % 8) * VECTOR_BYTES;
        UNROLL
        for (int slab = 0; slab <= LATENT_SLABS; slab++)
            cp_async_once(to + slab * sizeof smem.blocks[0][0],
                          slab < LATENT_SLABS ? from[0] + slab * SLAB_ROW_BYTES : from[1],
                          !(flags.missing >> own & 1));
    }
    cp_async_hold(full);
    __syncwarp();
    if (elect_one()) {
        smem.flags[item % STAGES] = flags;
        mbarrier_arrive(full);
    }
}

// Keeps the memory busy while the kernel before ends.
DEVICE void prefetch_key(const attention_problem *p, int kv_head, key_place at) {
    if (at.page < 0) return;
    UNROLL
    for (int slab = 0; slab < LATENT_SLABS; slab++)
        prefetch_to_l2(view_at(&p->v, at.page, kv_head, at.row, 0) + slab * SLAB_ROW_BYTES);
    prefetch_to_l2(view_at(&p->k, at.page, kv_head, at.row, 0));
}

DEVICE void describe_task(const Params *params, unsigned n) {
    const unsigned tasks = count_tasks(params);
    const unsigned task = n ? draw_task(params, gridDim.x, tasks) : blockIdx.x;
    smem.tasks[n % TASK_STAGES] = task < tasks ? task_at(params, task) : Task{};
}

// The four warps take the pipeline's items in turn, which hides each one's waits.
DEVICE void gather(const Params *params) {
    enum { ROUND_KEYS = 4 * BLOCK_KEYS };
    const attention_problem *p = &params->problem.attention;
    unsigned item = warp_in_group(), first = 0; // the warp's next, and the task's first
    NO_UNROLL
    for (unsigned n = 0; smem.tasks[n % TASK_STAGES].split.rows;) {
        const Task &t = smem.tasks[n % TASK_STAGES];
        const bool has_queries = item - first < Q_BLOCKS;
        Walk w = start_walk(params, t);
        int key = t.split.keys.begin + (item - first - Q_BLOCKS) % 4 * BLOCK_KEYS + lane_id();
        TableEntry entry = start_entry(w, key);
        if (n == 0 && t.split.first_row == 0 && starts_early(params))
            prefetch_key(p, t.kv_head, locate(&w, key, entry));
        if (has_queries) {
            const int row = (item - first) * BLOCK_KEYS + lane_id();
            const RowPlace q = place_row(params, t, row);
            await_inputs(params);
            copy_block(item, &params->problem.qv, &p->q, row < t.split.rows ? q.at.sample : -1,
                       q.head, q.at.row, false);
            item += 4;
        }
        await_inputs(params);
        first += Q_BLOCKS + count_blocks(t);
        NO_UNROLL
        for (; (int)(first - item) > 0; item += 4, key += ROUND_KEYS) {
            const key_place at = locate(&w, key, entry);
            entry = start_entry(w, key + ROUND_KEYS);
            copy_block(item, &p->v, &p->k, at.page, t.kv_head, at.row, w.bad_entry);
        }
        n++;
        if (threadIdx.x == 0) describe_task(params, n);
        bar_sync(1, 128);
    }
    await_inputs(params);
    if (item != first) return;
    uint64_t *full = producer_acquire(&smem.block_pipeline, item);
    if (elect_one()) mbarrier_arrive(full);
}

// ---- Scores ----

DEVICE void plan_own_rows(const Params *params, const Task &t, unsigned next_step) {
    const int warp = warp_in_group();
    decode_step step = {};
    if (t.split.first_query >= 0) find_step(&params->problem, t.split.sample, &step);
    const RowPlace row = place_row(params, t, WARP_ROWS * warp + lane_id() % WARP_ROWS);
    await_inputs(params);
    producer_acquire(&smem.score_pipeline, next_step + 1); // the values have read the last plans
    plan_rows(params, t, row, &step.s, __ldcg(&params->schedule.samples[t.split.sample].key_end),
              &smem.plans[warp]);
    __syncwarp();
}

// Moves the warp's rows out of the pipeline.
DEVICE void take_queries(unsigned item, uint32_t *held) {
    const int warp = warp_in_group();
    const unsigned offset = lane_fragment_offset(fresh_lane_id());
    UNROLL
    for (int i = STEPS - 1; i >= 0; i--) {
        uint32_t *x = held + 4 * (i % HELD_STEPS);
        ldmatrix_x4(x, lane_fragment(smem.blocks[(item + warp / 2) % STAGES], warp % 2 * WARP_ROWS,
                                     i, offset));
        if (i >= HELD_STEPS)
            stmatrix_x4(lane_fragment(smem.q, WARP_ROWS * warp, i - HELD_STEPS, offset), x);
    }
    pin<4 * HELD_STEPS>(held);
    fence_proxy_async();
}

DEVICE void issue_products(float *s, const uint32_t *held, unsigned item) {
    const auto q = operand<ALONG_COLUMNS>(smem.q);
    issue_row_products<BLOCK_KEYS, COLUMNS, HELD_STEPS>(
        s, Operand<LATENT_ROWS>{q.low - step_of<ALONG_COLUMNS>(Operand<LATENT_ROWS>{}, HELD_STEPS)},
        operand<ALONG_COLUMNS>(smem.blocks[item % STAGES]), held);
}

DEVICE void make_scores(const Params *params) {
    const attention_problem *p = &params->problem.attention;
    const int warp = warp_in_group();
    unsigned item = 0, step = 0;
    NO_UNROLL
    for (unsigned n = 0;; n++) {
        if (n > 0) consumer_wait(&smem.block_pipeline, item);
        const Task &t = smem.tasks[n % TASK_STAGES];
        if (!t.split.rows) return await_inputs(params);
        plan_own_rows(params, t, step);
        consumer_wait(&smem.block_pipeline, item);
        consumer_wait(&smem.block_pipeline, item + 1);
        uint32_t q[4 * HELD_STEPS];
        take_queries(item, q);
        __syncwarp();
        UNROLL
        for (int i = 0; i < Q_BLOCKS; i++) consumer_release(&smem.block_pipeline, item++);

        bool bad_entry = false;
        const int begin = uniform(t.split.keys.begin), end = uniform(t.split.keys.end);
        const range plain = {uniform(smem.plans[warp].plain.begin),
                             uniform(smem.plans[warp].plain.end)};
        NO_UNROLL
        for (int key = begin; key < end; key += BLOCK_KEYS, item++, step++) {
            float s[1][SCORES];
            consumer_wait(&smem.block_pipeline, item);
            const BlockFlags flags = smem.flags[item % STAGES];
            issue_products(s[0], q, item);
            uint64_t *full = producer_acquire(&smem.score_pipeline, step);
            bad_entry |= flags.bad_entry != 0;
            wgmma_wait<0>();
            pin<SCORES>(s[0]);
            consumer_release(&smem.block_pipeline, item);
            UNROLL
            for (int i = 0; i < SCORES; i++) s[0][i] = __fmul_rn(s[0][i], plain_scale(p));
            finish_step_scores(p, &smem.plans[warp], plain, key, flags.missing, s);
            UNROLL
            for (int i = 0; i < SCORES / 4; i++)
                store_shared_if(true, &smem.scores[step % 2][i][threadIdx.x % 128], s[0] + 4 * i);
            mbarrier_arrive(full);
        }
        if (bad_entry) {
            record_bad_entry(params, t.split.sample);
            smem.plans[warp].invalid = true;
        }
        mbarrier_arrive(producer_acquire(&smem.score_pipeline, step++));
    }
}

// ---- Values ----

// Stores the rows' statistics, and returns their norms.
DEVICE float2 finish_rows(const Params *params, const Task &t, int half, const Softmax &softmax) {
    const partial_run run = t.split.partials;
    const int warp = fresh_thread_id() / 32 % 4, lane = fresh_lane_id();
    float norm[] = {1, 1};
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int in_warp = 8 * r + lane / 4, row = WARP_ROWS * warp + in_warp;
        const float sum = smem.plans[warp].invalid ? NAN : reduce_row_sum(softmax.sum[r]);
        if (row >= t.split.rows) continue;
        if (!run.count)
            norm[r] =
                finish_result(&params->problem.attention, smem.plans[warp].rows[in_warp].result,
                              softmax.row_max[r], sum, half == 0 && lane % 4 == 0);
        UNROLL
        for (int s = 0; s < OWN_SLICES && run.count; s++)
            store_partial_stats(
                partial_at(params, t.kv_head, OWN_SLICES * half + s, run.first + row * run.count),
                softmax.row_max[r], sum);
    }
    return {norm[0], norm[1]};
}

// Of two words that are 8 columns apart, an even lane gets its own first and its neighbour's, and
// an odd lane both second ones. The four lanes of a row then store whole sectors.
DEVICE uint2 pair_with_neighbour(uint32_t first, uint32_t second) {
    const bool odd = threadIdx.x % 2;
    const uint32_t other = __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
    return {odd ? other : first, odd ? second : other};
}

DEVICE void store_output(const Params *params, const Task &t, int half, float2 norm,
                         const float (&o)[OWN_SLICES][HEAD_SIZE / 2]) {
    const partial_run run = t.split.partials;
    const int thread = fresh_thread_id() % 128, column = thread % 2 * 8 + thread % 4 / 2 * 4;
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int row = thread / 32 * WARP_ROWS + 8 * r + thread % 32 / 4;
        const bool exists = row < t.split.rows;
        if (!__any_sync(ALL_LANES, exists)) break;
        UNROLL
        for (int s = 0; s < OWN_SLICES; s++) {
            const int slice = OWN_SLICES * half + s;
            const float *x = o[s] + 2 * r;
            if (run.count) {
                float *to =
                    partial_at(params, t.kv_head, slice, run.first + row * run.count) + column;
                UNROLL
                for (int i = 0; i < HEAD_SIZE / 2; i += 8) {
                    const uint2 a =
                        pair_with_neighbour(bits_of_float(x[i]), bits_of_float(x[i + 4]));
                    const uint2 b =
                        pair_with_neighbour(bits_of_float(x[i + 1]), bits_of_float(x[i + 5]));
                    if (exists) *(uint4 *)(to + 2 * i) = {a.x, b.x, a.y, b.y};
                }
                continue;
            }
            const RowPlace q = place_row(params, t, row);
            uint16_t *to = (uint16_t *)view_at(&params->problem.attention.out, q.at.sample, q.head,
                                               q.at.row, 0) +
                           slice * HEAD_SIZE + column;
            const float factor = r ? norm.y : norm.x;
            UNROLL
            for (int i = 0; i < HEAD_SIZE / 2; i += 8) {
                const uint2 four =
                    pair_with_neighbour(pack_halves(x[i] * factor, x[i + 1] * factor),
                                        pack_halves(x[i + 4] * factor, x[i + 5] * factor));
                if (exists) *(uint2 *)(to + 2 * i) = four;
            }
        }
    }
}

DEVICE void add_values(const Params *params, int half) {
    await_inputs(params);
    unsigned item = 0, step = 0;
    NO_UNROLL
    for (unsigned n = 0;; n++) {
        consumer_wait(&smem.block_pipeline, item);
        const Task &t = smem.tasks[n % TASK_STAGES];
        if (!t.split.rows) return;
        consumer_wait(&smem.block_pipeline, item + 1);
        UNROLL
        for (int i = 0; i < Q_BLOCKS; i++) consumer_release(&smem.block_pipeline, item++);

        float o[OWN_SLICES][HEAD_SIZE / 2] = {};
        Softmax softmax = {{LOWEST_MAX, LOWEST_MAX}, {0, 0}};
        NO_UNROLL
        for (const unsigned end = item + uniform(count_blocks(t)); item != end; item++, step++) {
            float s[SCORES];
            consumer_wait(&smem.score_pipeline, step);
            UNROLL
            for (int i = 0; i < SCORES / 4; i++)
                *(float4 *)(s + 4 * i) = load_shared(&smem.scores[step % 2][i][threadIdx.x % 128]);
            online_softmax<SCORES, OWN_SLICES * HEAD_SIZE / 2, ACCURATE_SLACK>(&softmax, LOG2_E, s,
                                                                               o[0]);
            uint32_t weights[SCORES / 2];
            pack_operand<SCORES>(weights, s);
            pin<SCORES / 2>(weights);
            pin<OWN_SLICES * HEAD_SIZE / 2>(o[0]);
            consumer_release(&smem.score_pipeline, step);
            wgmma_fence();
            auto *values = smem.blocks[item % STAGES] + half * LATENT_SLABS / 2;
            UNROLL
            for (int i = 0; i < OWN_SLICES; i++)
                issue_weighted_rows<BLOCK_KEYS, HEAD_SIZE>(o[i], weights,
                                                           values + i * slabs_for(HEAD_SIZE), true);
            wgmma_commit();
            wgmma_wait<0>();
            pin<OWN_SLICES * HEAD_SIZE / 2>(o[0]);
            consumer_release(&smem.block_pipeline, item);
        }
        consumer_wait(&smem.score_pipeline, step);
        const float2 norm = finish_rows(params, t, half, softmax);
        __syncwarp();
        consumer_release(&smem.score_pipeline, step++);
        store_output(params, t, half, norm, o);
    }
}

KERNEL(LATENT_THREADS, 1)(const __grid_constant__ Params params) {
    if (!starts_early(&params)) await_inputs(&params);
    if (threadIdx.x == 0) {
        describe_task(&params, 0);
    } else if (threadIdx.x == 32) {
        init_pipeline(&smem.block_pipeline, 1, 12);
        init_pipeline(&smem.score_pipeline, 128, 8);
    }
    __syncthreads();
    const int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<GATHER_REGISTERS>();
        gather(&params);
    } else if (warpgroup == 1) {
        setmaxnreg_inc<SCORE_REGISTERS>();
        make_scores(&params);
    } else {
        setmaxnreg_inc<VALUE_REGISTERS>();
        add_values(&params, warpgroup - 2);
    }
}
