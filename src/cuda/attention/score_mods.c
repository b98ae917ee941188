#include "cuda/attention/score_mods.h"

#include "core/cache.h"
#include "cuda/attention/kernel.h"
#include "cuda/attention/tile_bias.h"
#include "cuda/runtime/repack.h"

/* Whether blocks of keys start at multiples of 16, and the batch may decide how a bias is read. */
static bool suits_only_bias(const attention_problem *p) {
    if (p->bias.dtype == AK_F32 || p->deterministic) return false;
    return !is_varlen(p) && !p->key_begin.data && p->window_left >= NO_WINDOW;
}

bool ak_is_bias_in_rows(const attention_problem *p) {
    return suits_only_bias(p) && !p->bias_by_distance && p->bias.row_stride &&
           ak_is_aligned(&p->bias, p->queries.rows, (int)round_up(p->keys.rows, 8));
}

/* The copy must be read often enough to pay for itself and its launch, by blocks that start where
 * its fragments do. The backward gains more from each reading. */
bool ak_suits_fragments(const attention_problem *p, bool forward) {
    const double copies =
        (double)(p->bias.sample_stride ? p->samples : 1) * (p->bias.head_stride ? p->heads : 1);
    const double pairs = (double)p->samples * p->heads,
                 scores = pairs * p->queries.rows * p->keys.rows;
    const bool stays_small = p->bias_by_distance || repeats_fragments(p) ||
                             has_distinct_elements(&p->bias, p->queries.rows, p->keys.rows);
    if (!suits_only_bias(p) || !stays_small) return false;
    /* A grid's table is expanded, so only while that takes no more than a few times what q does. */
    if (p->bias_grid.value)
        return scores >= 1.5e6 && copies * p->keys.rows <= 4 * pairs * p->head_size &&
               scores / pairs * copies <= INT32_MAX;
    if (repeats_fragments(p))
        return scores >= 1.5e6 &&
               copies * 16 * (p->queries.rows + p->keys.rows) <= fmin(scores / 2, INT32_MAX);
    return pairs >= (forward ? 4 : 2) * copies && scores >= 1.5e6 &&
           scores / pairs * copies <= INT32_MAX;
}

int ak_score_mods_for(const attention_problem *p, bool forward) {
    if (!has_score_mods(p)) return NO_MODS;
    switch (features_of(p) & SCORE_MOD_FEATURES) {
    case FEATURE_BIAS | FEATURE_MASK:
    case FEATURE_BIAS:
        return !p->mask.row_stride && ak_suits_fragments(p, forward) ? ONLY_BIAS : ALL_MODS;
    case FEATURE_ALIBI:
        return is_mapped(&p->cache) ? ALL_MODS : ONLY_ALIBI; /* its blocks go backwards */
    case FEATURE_SOFTCAP:
        return p->softcap > 0x1p-20F && p->softcap <= 256 ? ONLY_SOFTCAP : ALL_MODS;
    case FEATURE_DROPOUT: return ONLY_DROPOUT;
    default: return ALL_MODS;
    }
}

int ak_sm90_forward_mods(const attention_problem *p) {
    const bool alone = (features_of(p) & SCORE_MOD_FEATURES & ~FEATURE_MASK) == FEATURE_BIAS;
    return alone && !p->mask.row_stride && ak_is_bias_in_rows(p) ? ONLY_BIAS
                                                                 : ak_score_mods_for(p, true);
}
