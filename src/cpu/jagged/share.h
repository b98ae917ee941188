/* How the tasks divide a jagged operation. A share is one task's part of one sample.
 *
 * A sample costs one unit, and more in proportion to its part of out. The cost before a sample then
 * follows from its offset alone. So tasks take equal runs of units and find their samples by a
 * search, and nothing has to count tiles first. */
#pragma once

#include "core/jagged.h"

enum { UNIT_ELEMENTS = 256, COST_RATE_BITS = 24 };

typedef struct {
    int each;     /* units of every sample */
    int64_t rate; /* units for each step of out's offsets, in fixed point */
} cost_rule;

INLINE cost_rule cost_rule_for(const jagged_problem *p) {
    const jagged *out = &p->operands[OPERAND_OUT];
    return (cost_rule){
        clamp_int((int64_t)out->rows * out->columns / UNIT_ELEMENTS + 1, 1, AK_MAX_LENGTH),
        divide_up((int64_t)out->columns << COST_RATE_BITS, UNIT_ELEMENTS)};
}

/* For samples -1 to B + 1, where -1 and B are the padding rows, which a dense operand lacks. B +
 * 1 reads no offset. */
INLINE int64_t cost_before(const jagged_problem *p, cost_rule rule, int sample) {
    const jagged *t = &p->operands[OPERAND_OUT];
    if (is_dense(t)) return (int64_t)rule.each * min_int(max_int(sample, 0), p->samples);
    int64_t offset = sample < 0 ? 0 : t->limit;
    if (sample >= 0 && sample <= p->samples)
        offset = within(integer_at(&t->starts, sample), offset);
    return (offset * rule.rate >> COST_RATE_BITS) + (int64_t)rule.each * (sample + 1);
}

INLINE int64_t total_cost(const jagged_problem *p, cost_rule rule) {
    return cost_before(p, rule, p->samples + 1);
}

typedef struct {
    sample_matrix m[OPERANDS];
    float from, to; /* 0 to 1 */
} work_share;

/* How far `unit` is through a sample's units. Two tasks get the same value for their border. */
INLINE float fraction_at(int64_t unit, int64_t first, int64_t end) {
    return unit <= first ? 0
           : unit >= end ? 1
                         : fminf((float)(unit - first) / (float)(end - first), 1);
}

/* The share's part of `count` things. */
INLINE offset_pair share_of(const work_share *s, int64_t count) {
    const offset_pair part = {(int64_t)((double)count * s->from + 0.5),
                              (int64_t)((double)count * s->to + 0.5)};
    return part;
}
