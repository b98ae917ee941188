#include "cuda/attention/routing.h"

#include "cuda/attention/decode/decode.h"
#include "cuda/attention/serve/serve.h"
#include "cuda/attention/table.h"

static bool may_route(const attention_request *r) {
    const attention_problem *p = r->problem;
    return p->queries.offsets.data && p->keys.offsets.data && p->samples && p->heads &&
           p->queries.rows && !p->deterministic && !r->families.forced && p->q.dtype != AK_F32;
}

bool ak_may_hold_decodes(const attention_request *r) {
    const attention_problem *p = r->problem;
    if (r->features & ~ak_serve_kernel.features) return false;
    /* decode.cu takes no slices. */
    if (is_sliced(p) && !is_varlen(p))
        return r->families.allowed & DECODE && p->samples && p->heads && p->queries.rows &&
               is_like_decode(p) && ak_has_few_queries(r);
    return may_route(r) && p->keys.rows >= 4L * p->queries.rows &&
           p->keys.rows >= 512L * p->samples;
}

/* A batch of only the longest sequence that the problem can have. */
static attention_problem longest_alone(const attention_problem *p) {
    attention_problem alone = *p;
    alone.samples = 1;
    side *const sides[] = {&alone.queries, &alone.keys};
    for (int i = 0; i < 2; i++)
        *sides[i] = (side){.rows = sides[i]->max_length,
                           .limit = sides[i]->max_length,
                           .max_length = sides[i]->max_length};
    return alone;
}

kernel_choice ak_choose_for_long(const attention_request *r, kernel_choice chosen, bool backward) {
    const attention_problem *p = r->problem;
    const kernel_choice none = {0};
    if (chosen.row->family != SHORT || !may_route(r) || r->features & SCORE_MOD_FEATURES ||
        max_int(p->queries.max_length, p->keys.max_length) < LONG_SEQUENCE)
        return none;
    /* The second kernel's launches take this long, even if it gets nothing. A length_limit suggests
     * that a sequence has that length. Without one they must be a small part of the call. */
    const double overhead = backward ? 15 : 5;
    if (!is_limited(p) && 0.03 * chosen.row->cost(r) < overhead) return none;

    attention_request request = *r;
    request.families.allowed = SM90;
    kernel_choice other;
    if ((backward ? ak_choose_backward : ak_choose_forward)(&request, &other) != AK_OK) return none;
    const attention_problem alone = longest_alone(p);
    request.problem = &alone;
    return chosen.row->cost(&request) - other.row->cost(&request) > overhead ? other : none;
}
