#include "cpu/attention/schedule.h"

#include "cpu/lib/threads.h"

/* A longer row block reads the keys fewer times, but must stay in the L2 cache. */
#define MOST_BLOCK_ROWS 512
#define MOST_BLOCK_BYTES (768 << 10)

/* Reading or writing a row takes about as long as scoring this many pairs. */
#define ROW_COST 8

static size_t gqa_rows(const attention_problem *p) {
    return size_product(total_rows(p, &p->queries), p->heads);
}

static int64_t longest_sequence(const attention_problem *p) {
    return max_i64((int64_t)p->queries.max_length * p->group, 1);
}

int ak_choose_block_rows(const attention_problem *p, int64_t row_bytes, int wanted_tasks,
                         int least_rows) {
    const size_t rows = gqa_rows(p);
    const int64_t longest = longest_sequence(p);
    int block = MOST_BLOCK_ROWS;
    while (block > PANEL && (block * row_bytes > MOST_BLOCK_BYTES ||
                             (block > least_rows && rows / block < (size_t)wanted_tasks)))
        block /= 2;
    /* Row blocks are made equal, since even the shortest reads all the keys. */
    return (int)divide_up(longest, divide_up(longest, block));
}

schedule ak_reserve_schedule(const attention_problem *p, ak_call *call, int block_rows) {
    const int block = (int)round_up(min_i64(block_rows, longest_sequence(p)), PANEL);
    const size_t sequences = sequence_count(p);
    return (schedule){.block_rows = block,
                      .threads = ak_thread_count(),
                      .most_tasks = gqa_rows(p) / block + sequences * p->kv_heads,
                      .first_block = ak_reserve(call, sizeof(int64_t) * sequences)};
}

static int64_t count_blocks(const attention_problem *p, const schedule *plan, int queries) {
    return max_i64(1, divide_up((int64_t)queries * p->group, plan->block_rows));
}

void ak_count_tasks(const attention_problem *p, schedule *plan) {
    int64_t blocks = 0;
    double pairs = 0;
    for (int index = 0; index < sequence_count(p); index++) {
        const range queries = rows_of(&p->queries, p->samples, p->samples, index);
        const range keys = rows_of(&p->keys, p->samples, p->samples, index);
        const double rows = (double)(queries.end - queries.begin) * p->group;
        plan->first_block[index] = blocks;
        blocks += count_blocks(p, plan, queries.end - queries.begin);
        pairs += (rows + ROW_COST) * (keys.end - keys.begin + ROW_COST);
    }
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
    const int index = last_at_most(plan->first_block, sequence_count(p), number);
    find_sequence(p, p->samples, index, &block->s);
    const int64_t last = plan->first_block[index] + count_blocks(p, plan, block->s.q_length) - 1;
    block->kv_head = spread_head((int)(task % p->kv_heads), p->kv_heads, plan->threads);
    block->first_row = (last - number) * plan->block_rows;
    block->rows =
        (int)min_i64(plan->block_rows, (int64_t)block->s.q_length * p->group - block->first_row);
}
