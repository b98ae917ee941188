#include "cuda/attention/table.h"

#include "cuda/attention/score_mods.h"

extern const attention_kernel ak_decode_kernel, ak_serve_kernel, ak_few_queries_forward,
    ak_short_forward, ak_sm100_forward, ak_sm90_forward, ak_sm80_forward, ak_short_backward,
    ak_fused_backward, ak_stored_backward, ak_sm90_backward, ak_sm80_fused_backward,
    ak_sm80_backward;

/* Each table goes from the most specialised kernel to the most general. */
static const attention_kernel *const forward_table[] = {
    &ak_decode_kernel,       /* decode/decode.c */
    &ak_serve_kernel,        /* serve/serve.c */
    &ak_few_queries_forward, /* forward/few_queries.c */
    &ak_short_forward,       /* forward/short.c */
    &ak_sm100_forward,       /* forward/sm100.c */
    &ak_sm90_forward,        /* forward/sm90.c */
    &ak_sm80_forward,        /* forward/sm80.c */
    NULL,
};

static const attention_kernel *const backward_table[] = {
    &ak_short_backward,      /* backward/short.c */
    &ak_fused_backward,      /* backward/fused.c */
    &ak_stored_backward,     /* backward/stored.c */
    &ak_sm90_backward,       /* backward/sm90.c */
    &ak_sm80_fused_backward, /* backward/sm80_fused.c */
    &ak_sm80_backward,       /* backward/sm80.c */
    NULL,
};

/* Names a feature that the nearest row lacks. */
static ak_status refuse(const attention_kernel *const *table, const attention_request *r) {
    feature_set fewest = r->features;
    for (; *table; table++) {
        const feature_set lacking = r->features & ~(*table)->features;
        if ((*table)->family & r->families.allowed &&
            __builtin_popcount(lacking) <= __builtin_popcount(fewest))
            fewest = lacking;
    }
    if (!fewest) return ak_no_kernel();
    return FAIL(AK_UNSUPPORTED, "no GPU kernel takes this call with %s", feature_name(fewest));
}

/* Each family offers its first row that takes the request. The cheapest offer wins, or the later of
 * two that tie. */
static ak_status choose(const attention_kernel *const *table, const attention_request *r,
                        kernel_choice *choice) {
    unsigned families = r->families.allowed;
    double least = LAST_RESORT;
    choice->row = NULL;
    for (int i = 0; table[i] && least > PREFERRED; i++) {
        const attention_kernel *row = table[i];
        if (!(row->family & families) || r->features & ~row->features) continue;
        const kernel *variant = row->variant(r);
        if (!variant) continue;
        families &= ~row->family;
        const double cost = row->family == r->families.forced ? PREFERRED : row->cost(r);
        if (cost <= least) {
            least = cost;
            *choice = (kernel_choice){row, variant};
        }
    }
    return choice->row ? AK_OK : refuse(table, r);
}

ak_status ak_choose_forward(const attention_request *r, kernel_choice *choice) {
    return choose(forward_table, r, choice);
}

ak_status ak_choose_backward(const attention_request *r, kernel_choice *choice) {
    return choose(backward_table, r, choice);
}

ak_status ak_make_request(const attention_problem *p, const ak_context *context,
                          attention_request *r) {
    *r = (attention_request){.problem = p, .features = features_of(p)};
    /* Once in fragments, a grid's table is like any bias. Both passes decide alike. */
    if (p->bias_grid.value && ak_suits_fragments(p, true)) r->features &= ~FEATURE_BIAS_GRID;
    TRY(ak_find_gpu(context, &r->device));
    return ak_find_families(r->device, &r->families);
}
