#include <inttypes.h>

#include "api/args.h"
#include "api/attention_args.h"
#include "api/cache_scales.h"
#include "api/decode_args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

static ak_status refuse_slot(const decode_problem *d, int sample, int64_t slot) {
    return FAIL(AK_INVALID, "sample %d has slot %" PRId64 " in %d pages of %d, but %s", sample,
                slot, d->attention.cache.pages, d->page_slots.value, ak_fault_rule(BAD_SLOT));
}

static ak_status check_slots(const decode_problem *d, const decode_step *step) {
    if (slots_are_valid(d, step, 0, 1)) return AK_OK;
    const int sample = step->s.sample;
    int64_t largest = 0;
    for (int row = step->tokens.keys.begin; row < step->tokens.keys.end; row++)
        largest = max_i64(largest, token_integer(&d->slots, sample, row));
    return refuse_slot(d, sample, largest);
}

static ak_status check_key_slots(const decode_problem *d, const sequence *s) {
    for (int query = 0; query < s->q_length; query++)
        for (int entry = 0; entry < s->k_length; entry++) {
            const int64_t slot = listed_slot(d, s->sample, query, entry);
            if (!is_slot_valid(d, slot)) return refuse_slot(d, s->sample, slot);
        }
    return AK_OK;
}

static ak_status check_sample(const decode_problem *d, int sample) {
    const attention_problem *p = &d->attention;
    fault kind = step_offsets_fault(d, sample);
    if (kind)
        return ak_refuse_offsets(kind == BAD_Q_OFFSETS ? &p->queries : &d->new_keys, kind, sample);
    decode_step step;
    kind = find_step(d, sample, &step);
    if (!kind && !pages_are_valid(&p->cache, sample, step.at.used)) kind = BAD_PAGE;
    if (!kind) return has(&d->key_slots) ? check_key_slots(d, &step.s) : check_slots(d, &step);
    return FAIL(AK_INVALID, "sample %d has length %" PRId64 " %s %d new keys, but %s", sample,
                dense_tokens(d, sample).length, d->lengths_include_new ? "with its" : "and",
                length_of(step.tokens.keys), ak_fault_rule(kind));
}

/* Checks what the tensors hold, which the host can see only in a CPU call. */
static ak_status check_values(const decode_problem *d) {
    for (int i = 0; i < d->chosen_count; i++)
        if (!is_chosen_valid(d, i))
            return FAIL(AK_INVALID, "heads has %" PRId64 " for %d heads, but %s",
                        integer_at(&d->chosen, i), d->attention.heads, ak_fault_rule(BAD_HEAD));
    for (int sample = 0; sample < d->attention.samples; sample++) TRY(check_sample(d, sample));
    return ak_check_scaled_values(d);
}

/* Fixed scales are only read, so they may broadcast, or be one tensor. */
static ak_status check_overlap(const ak_decode_args *args, const decode_problem *d) {
    const cache_scales *scales = &d->attention.cache.scales;
    tensor_use uses[MAX_FIELDS];
    const int count = ak_list_uses(&ak_decode_fields, args, d->new_keys.rows > 0, uses);
    for (tensor_use *use = uses; use < uses + count; use++) {
        if (use->argument.tensor == &args->k_scale) use->written &= scales->k.per_token;
        if (use->argument.tensor == &args->v_scale) use->written &= scales->v.per_token;
    }
    return ak_check_uses(uses, count);
}

static ak_status decode(const ak_decode_args *given_args, ak_call *call) {
    ak_decode_args args;
    decode_problem d;
    TRY(ak_check_context(call->context));
    TRY(ak_describe_decode(given_args, &args, &d));
    if (!call->measure) TRY(check_overlap(&args, &d));
    if (call->context->device != AK_CPU) return ak_cuda_decode(&d, args.schedule_key, call);
    if (!call->measure) TRY(check_values(&d));
    return ak_cpu_decode(&d, call);
}

ak_status ak_decode(const ak_decode_args *args, const ak_context *context) {
    return decode(args, &(ak_call){.context = context});
}

ak_status ak_decode_workspace(const ak_decode_args *args, const ak_context *context,
                              size_t *bytes) {
    if (!bytes) return FAIL(AK_INVALID, "bytes is NULL");
    *bytes = 0;
    return decode(args, &(ak_call){.context = context, .measure = bytes});
}
