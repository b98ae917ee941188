#include "cpu/attention/schedule.h"

#include "core/sequence.h"
#include "cpu/lib/threads.h"

/* A longer row block reads the keys fewer times, but must stay in the L2 cache. */
#define MOST_BLOCK_ROWS 512
#define MOST_BLOCK_BYTES (768 << 10)

/* Reading or writing a row takes about as long as scoring this many pairs. */
#define ROW_COST 8

schedule ak_reserve_schedule(const attention_problem *p, ak_call *call, int64_t row_bytes,
                             int granule) {
    /* A short sample needs little scratch. Padding sequences may be longer, and are cut to fit. */
    const int64_t longest = max_i64((int64_t)p->queries.max_length * p->group, 1);
    granule = (int)min_i64(granule, round_up(longest, PANEL));
    int most = MOST_BLOCK_ROWS;
    while (most / 2 >= granule && most * row_bytes > MOST_BLOCK_BYTES) most /= 2;
    const size_t sequences = sequence_count(p);
    const size_t rows = size_product(total_rows(p, &p->queries), p->heads);
    schedule plan = {granule, (int)min_i64(most, round_up(longest, granule)),
                     .most_tasks = rows / granule + sequences * p->kv_heads,
                     .sequences = (int)sequences};
    plan.first_block = ak_reserve(call, sizeof(int64_t) * sequences);
    plan.block_rows = ak_reserve(call, sizeof(int) * sequences);
    return plan;
}

static void find_scheduled(const attention_problem *p, const schedule *plan, int index,
                           sequence *s) {
    if (plan->listed)
        *s = plan->listed[index];
    else
        find_sequence(p, p->samples, index, s);
}

/* The pairs that a row scores at most, and its reading and writing. */
static int64_t row_cost(const schedule *plan, const sequence *s) {
    int64_t keys = min_i64(length_of(s->keys), (int64_t)s->band.end - s->band.begin);
    if (plan->step && plan->step->chunk.value) keys = min_i64(keys, plan->step->chunk.value);
    return max_i64(keys, 0) + ROW_COST;
}

static int64_t count_blocks(int64_t rows, int64_t block_rows) {
    return max_i64(1, divide_up(rows, block_rows));
}

void ak_count_tasks(const attention_problem *p, schedule *plan, int threads) {
    sequence s;
    double pairs = 0;
    for (int index = 0; index < plan->sequences; index++) {
        find_scheduled(p, plan, index, &s);
        pairs += ((double)s.q_length * p->group + ROW_COST) * (double)row_cost(plan, &s);
    }
    const double task_pairs = pairs * p->kv_heads / (TASKS_PER_THREAD * threads);
    int64_t blocks = 0;
    for (int index = 0; index < plan->sequences; index++) {
        find_scheduled(p, plan, index, &s);
        const int64_t rows = max_i64((int64_t)s.q_length * p->group, 1);
        const int fitting = (int)fmin(task_pairs / (double)row_cost(plan, &s), MOST_BLOCK_ROWS);
        const int most =
            min_int(max_int(fitting / plan->granule, 1) * plan->granule, plan->most_rows);
        /* Row blocks are made equal, since even the shortest reads all the keys. */
        plan->block_rows[index] =
            (int)round_up(divide_up(rows, count_blocks(rows, most)), plan->granule);
        plan->first_block[index] = blocks;
        blocks += count_blocks(rows, plan->block_rows[index]);
    }
    plan->threads = threads;
    plan->tasks = blocks * p->kv_heads;
    plan->work = pairs * p->kv_heads * (p->head_size + p->v_head_size);
}

/* The rows of neighbouring heads may be neighbours in memory, and threads that write side by side
 * take each other's cache lines. So tasks that run together get heads far apart. */
static int spread_head(int index, int heads, int threads) {
    const int thread = index % threads;
    return thread * (heads / threads) + min_int(thread, heads % threads) + index / threads;
}

void ak_find_row_block(const attention_problem *p, const schedule *plan, int64_t task,
                       row_block *block) {
    const int64_t number = task / p->kv_heads;
    const int index = last_at_most(plan->first_block, plan->sequences, number);
    find_scheduled(p, plan, index, &block->s);
    const int64_t rows = (int64_t)block->s.q_length * p->group, each = plan->block_rows[index];
    const int64_t last = plan->first_block[index] + count_blocks(rows, each) - 1;
    block->step = plan->step;
    block->kv_head = spread_head((int)(task % p->kv_heads), p->kv_heads, plan->threads);
    block->first_row = (last - number) * each;
    block->rows = (int)min_i64(each, rows - block->first_row);
}
