#include <stdio.h>

#include "api/args.h"
#include "api/overlap.h"
#include "cpu/cpu.h"
#include "cuda/backend.h"

enum { MAX_TENSORS = 2 * (2 * AK_MAX_PARTS + 1) };

/* The tensors read so far. */
typedef struct {
    tensor_use uses[MAX_TENSORS];
    char names[MAX_TENSORS][24];
    int count;
    bool varlen;
    extents size;
} tensors;

/* `index` is negative for a partial that is not one of a list. */
static argument add_tensor(tensors *all, const char *name, int index, const char *member,
                           const ak_tensor *tensor, field_role role) {
    char *text = all->names[all->count];
    if (index < 0)
        (void)snprintf(text, sizeof *all->names, "%s.%s", name, member);
    else
        (void)snprintf(text, sizeof *all->names, "%s[%d].%s", name, index, member);
    const argument a = {text, tensor};
    all->uses[all->count++] = (tensor_use){a, role == OUTPUT};
    return a;
}

static ak_status read_partial(tensors *all, const char *name, int index,
                              const ak_partial *given_part, field_role role, unsigned dtypes,
                              partial_result *part) {
    const argument out = add_tensor(all, name, index, "out", &given_part->out, role);
    extents size = all->size;
    TRY(ak_read_view(out, dtypes, token_axes(all->varlen), size, &part->out));
    size.columns = 1;
    part->lse.dtype = AK_ABSENT;
    if (index < 0 && !given(ARGUMENT(given_part, lse))) return AK_OK;
    const argument lse = add_tensor(all, name, index, "lse", &given_part->lse, role);
    return ak_read_view(lse, DTYPE(AK_F32), lse_axes(all->varlen), size, &part->lse);
}

/* The first part sets the shape of all. */
static ak_status read_shape(const ak_merge_args *args, tensors *all, merge_problem *p) {
    if (args->part_count < 1 || args->part_count > AK_MAX_PARTS)
        return FAIL(args->part_count < 1 ? AK_INVALID : AK_UNSUPPORTED,
                    "part_count is %d, but must be 1 to %d", args->part_count, AK_MAX_PARTS);
    if (!args->parts) return FAIL(AK_INVALID, "parts is NULL");
    const argument first = {"parts[0].out", &args->parts->out};
    all->count = 0;
    all->varlen = first.tensor->rank == 3;
    TRY(ak_read_extents(first, FLOAT_DTYPES, token_axes(all->varlen), &all->size));
    TRY(ak_check_head_size(first.name, all->size.columns));
    *p = (merge_problem){.samples = (int)all->size.samples,
                         .heads = (int)all->size.heads,
                         .rows = (int)all->size.rows,
                         .columns = (int)all->size.columns,
                         .part_count = args->part_count};
    return AK_OK;
}

static ak_status read_parts(const ak_merge_args *args, tensors *all, merge_problem *p) {
    for (int i = 0; i < p->part_count; i++)
        TRY(read_partial(all, "parts", i, &args->parts[i], INPUT, FLOAT_DTYPES, &p->parts[i]));
    return AK_OK;
}

ak_status ak_merge(const ak_merge_args *given_args, const ak_context *context) {
    ak_merge_args args;
    tensors all;
    merge_problem p;
    TRY(ak_check_context(context));
    TRY(ak_read_args(&ak_merge_fields, &args, given_args));
    TRY(read_shape(&args, &all, &p));
    TRY(read_partial(&all, "merged", -1, &args.merged, OUTPUT, FLOAT_DTYPES, &p.merged));
    TRY(read_parts(&args, &all, &p));
    TRY(ak_check_uses(all.uses, all.count));
    return context->device == AK_CPU ? ak_cpu_merge(&p) : ak_cuda_merge(&p, context);
}

ak_status ak_merge_backward(const ak_merge_backward_args *given_args, const ak_context *context) {
    ak_merge_backward_args args;
    ak_merge_args forward;
    tensors all;
    merge_backward_problem b;
    merge_problem *p = &b.problem;
    TRY(ak_check_context(context));
    TRY(ak_read_args(&ak_merge_backward_fields, &args, given_args));
    if (!args.forward) return FAIL(AK_INVALID, "forward is NULL");
    if (!args.grad_parts) return FAIL(AK_INVALID, "grad_parts is NULL");
    TRY(ak_read_args(&ak_merge_fields, &forward, args.forward));
    TRY(read_shape(&forward, &all, p));
    TRY(read_parts(&forward, &all, p));
    for (int i = 0; i < p->part_count; i++)
        TRY(read_partial(&all, "grad_parts", i, &args.grad_parts[i], OUTPUT,
                         DTYPE(p->parts[i].out.dtype), &b.grad_parts[i]));
    TRY(read_partial(&all, "grad_merged", -1, &args.grad_merged, INPUT, FLOAT_DTYPES, &p->merged));
    TRY(ak_check_uses(all.uses, all.count));
    return context->device == AK_CPU ? ak_cpu_merge_backward(&b)
                                     : ak_cuda_merge_backward(&b, context);
}
