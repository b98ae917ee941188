#include "cuda/attention/score_mods.h"

#include "core/cache.h"
#include "cuda/attention/kernel.h"
#include "cuda/attention/tile_bias.h"

/* The copy must be read often enough to pay for itself and its launch, by blocks that start where
 * its fragments do. The backward gains more from each reading. */
bool ak_suits_fragments(const attention_problem *p, bool forward) {
    const double copies =
        (double)(p->bias.sample_stride ? p->samples : 1) * (p->bias.head_stride ? p->heads : 1);
    const double pairs = (double)p->samples * p->heads,
                 scores = pairs * p->queries.rows * p->keys.rows;
    const bool stays_small = p->bias_by_distance || repeats_fragments(p) ||
                             has_distinct_elements(&p->bias, p->queries.rows, p->keys.rows);
    if (p->bias.dtype == AK_F32 || !stays_small) return false;
    if (is_varlen(p) || p->key_begin.data || p->window_left < NO_WINDOW) return false;
    if (p->deterministic) return false; /* fragments may round otherwise, and the batch decides */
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
