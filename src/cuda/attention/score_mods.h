/* Which set of score mods (variant.h) suits a problem best. */
#pragma once

#include "core/problem.h"
#include "cuda/variant.h"

/* Whether to copy the bias into fragments: see lib/bias_fragment.h. */
bool ak_suits_fragments(const attention_problem *p, bool forward);

/* Whether TMA can read the bias where it is. */
bool ak_is_bias_in_rows(const attention_problem *p);

/* The narrowest set that takes the problem. A job with no such variant falls back on ALL_MODS. */
int ak_score_mods_for(const attention_problem *p, bool forward);

/* The same for sm90's forward, which needs no copy of a bias that is in rows. */
int ak_sm90_forward_mods(const attention_problem *p);
