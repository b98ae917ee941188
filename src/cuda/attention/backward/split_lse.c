#include "cuda/attention/backward/split_lse_plan.h"

#include "cuda/runtime/repack.h"

ak_status ak_plan_lse_split(kernel_job job, const kernel *consumer, attention_problem *p,
                            ak_call *call, planned_lse_split *plan) {
    const int samples = p->queries.offsets.data ? 1 : p->samples, rows = p->queries.rows;
    const size_t count = size_product((size_t)samples * (size_t)p->heads, (size_t)rows);
    if (count > INT32_MAX)
        return FAIL(AK_UNSUPPORTED, "a backward on a GPU takes under 2^31 queries times heads");
    plan->source = (lse_source){p->lse, (int)count, divisor_of(rows), divisor_of(p->heads)};
    /* Dropout changes no score. */
    const int score_mods = consumer->score_mods == ONLY_DROPOUT ? NO_MODS : consumer->score_mods;
    const kernel *k =
        ak_find_kernel(job, consumer->math, consumer->head_size, consumer->v_head_size, score_mods);
    if (!k) return ak_no_kernel();
    plan->launch = (launch){.kernel = k,
                            .ctas = SPLIT_LSE_CTAS,
                            .threads = SPLIT_LSE_THREADS,
                            .smem_bytes = split_lse_smem_bytes(k->math, k->head_size),
                            .pdl = true};
    p->lse = ak_reserve_row_stats(samples, p->heads, rows, call);
    p->row_max = ak_reserve_row_stats(samples, p->heads, rows, call);
    p->row_max_flags = ak_reserve(call, SPLIT_LSE_CTAS);
    return AK_OK;
}
