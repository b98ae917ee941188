// Ends a scheduled step: combines the partials of each row that has several, and gives the rows of
// no valid sample their 0 or NaN. A warp takes a row, or a slice of one, at a time, unless a CTA's
// team up.
#include "cuda/attention/serve/partials.cuh"

DEVICE void blank_rows(const Params *params, range rows, bool invalid, unsigned warp,
                       unsigned warps) {
    const attention_problem *p = &params->problem.attention;
    Partial nothing = empty_partial();
    if (invalid) nothing.sum = NAN;
    NO_UNROLL
    for (uint64_t i = warp; i < (uint64_t)length_of(rows) * p->heads; i += warps) {
        const RowResult to = result_of(p, 0, i % p->heads, rows.begin + i / p->heads, -INFINITY);
        NO_UNROLL
        for (int column = 0; column < p->v_head_size; column += HEAD_SIZE)
            store_result(p, to, nothing, p->out.dtype, column);
    }
}

// Gives the first warp the sum of all the CTA's partials.
DEVICE void add_team(Partial *total) {
    __shared__ __align__(16) float shares[SERVE_COMBINE_WARPS][PARTIAL_FLOATS];
    __syncthreads();
    store_partial(shares[threadIdx.x / 32], *total);
    __syncthreads();
    *total = empty_partial();
    add_partials<SERVE_COMBINE_WARPS, PARTIAL_FLOATS, PARTIAL_FLOATS>(
        total, shares[0] + lane_id() * LANE_COLUMNS, shares[0] + HEAD_SIZE, SERVE_COMBINE_WARPS);
}

// serve.cu lets this kernel start once the schedule is written, so only the partials need the wait.
KERNEL(32 * SERVE_COMBINE_WARPS, 4)(const __grid_constant__ Params params) {
    const attention_problem *p = &params.problem.attention;
    const unsigned warp = blockIdx.x * SERVE_COMBINE_WARPS + threadIdx.x / 32;
    const unsigned warps = gridDim.x * SERVE_COMBINE_WARPS;
    static_assert(SERVE_COMBINE_WARPS == 1 << 2);
    const int team_bits = params.teams_up ? 2 : 0, member = warp & (1 << team_bits) - 1;
    const schedule_header header = *params.schedule.header;
    pdl_launch_dependents();
    NO_UNROLL
    for (unsigned i = warp >> team_bits; i < header.combined_queries * p->heads * params.slices;
         i += warps >> team_bits) {
        unsigned row = i;
        const int slice = take_digit(&row, params.slices);
        const combined_query query = params.schedule.combined_queries[row / p->heads];
        const int head = row % p->heads, in_group = modulo(head, params.group);
        const RowResult result = result_of(&params.problem, query.at, head);
        pdl_wait();
        Partial total = empty_partial();
        NO_UNROLL
        for (int part = 0; part < 2; part++) {
            const partial_run run = part ? query.own : query.shared;
            const range own = {run.count * member >> team_bits,
                               run.count * (member + 1) >> team_bits};
            add_stored_partials(&total,
                                partial_at(&params, quotient(head, params.group), slice,
                                           run.first + in_group * run.count + own.begin),
                                length_of(own));
        }
        if (params.teams_up) add_team(&total);
        if (member == 0) store_result(p, result, total, p->out.dtype, slice * HEAD_SIZE);
    }
    pdl_wait();
    if (blockIdx.x == 0 && threadIdx.x == 0) params.schedule.header->drawn = 0; // for a next layer
    if (!params.blanks) return;
    blank_rows(&params, {0, header.rows.begin}, false, warp, warps);
    blank_rows(&params, {header.rows.end, p->queries.rows}, header.valid < p->samples, warp, warps);
}
