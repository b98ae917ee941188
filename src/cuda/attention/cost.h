/* Rough times in microseconds, by which the planner chooses between kernels and divides their work.
 * They leave out what all choices have in common, such as the traffic with memory. */
#pragma once

#include "core/problem.h"

/* What the planner estimates by, so that a deterministic sample gets the same kernels in any batch.
 * That is the problem itself, or else `samples` like one of its own, with a typical length on each
 * packed side. */
attention_problem ak_problem_to_estimate(const attention_problem *p, int samples);

/* With the keys in `parts`. */
double ak_forward_time(const attention_problem *p, int tile_rows, int parts, int sms);

/* With each group of query heads in `shares`. */
double ak_backward_time(const attention_problem *p, int shares, int sms);

double ak_short_forward_time(const attention_problem *p, int sms);
double ak_short_backward_time(const attention_problem *p, int sms);

/* The quickest number of shares, if none may have more than `most_members` query heads. */
int ak_count_head_splits(const attention_problem *given, int most_members, int sms);
