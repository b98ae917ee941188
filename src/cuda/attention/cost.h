/* The cost model: rough times in microseconds, by which the table chooses between kernels and the
 * planners divide their work. They leave out what all choices have in common, such as the traffic
 * with memory. A deterministic problem's cost never depends on its batch. */
#pragma once

#include "cuda/attention/kernel.h"

/* Of the sm90 kernels, with their work divided in the best way. */
double ak_sm90_forward_cost(const attention_problem *p, int sms);
double ak_sm90_backward_cost(const attention_problem *p, int sms);

double ak_short_forward_cost(const attention_problem *p, int sms);
double ak_short_backward_cost(const attention_problem *p, int sms);

bool ak_may_split_kv(const attention_problem *p);

/* The same, for a cache of any capacity. */
bool ak_always_splits_kv(const attention_problem *p);

/* As many as fill the GPU with one sample of a deterministic step, whatever the cache's capacity.
 */
int ak_most_fixed_splits(const attention_problem *p, int tile_rows, int resident_ctas);

/* The cheapest num_splits for split-KV, if `resident_ctas` tiles of queries run at once. */
int ak_count_kv_splits(const attention_problem *p, int tile_rows, int resident_ctas);

/* The cheapest number of head splits: the pieces into which a backward divides each GQA group, to
 * have more tiles of keys. None has more than `most_heads` query heads. */
int ak_count_head_splits(const attention_problem *p, int most_heads, int sms);
