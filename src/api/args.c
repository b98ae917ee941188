#include "api/args.h"

#include <string.h>

/* ---- The tables. ARGS is the struct that the rows below it describe. ---- */

#define FIELD(member, role) FIELD_OF(ARGS, member, role)

/* `first_last` is the member with which the struct ended in the first release that had it, and so
 * never changes. */
#define TABLE(name, first_last, ...)                                                               \
    static const field name##_rows[] = {__VA_ARGS__};                                              \
    _Static_assert(COUNT_OF(name##_rows) <= MAX_FIELDS, "raise MAX_FIELDS");                       \
    const field_table name = {name##_rows, COUNT_OF(name##_rows), sizeof(ARGS),                    \
                              SIZE_THROUGH(first_last)}

#define END_OF(member) (offsetof(ARGS, member) + sizeof(__typeof__(((ARGS *)0)->member)))
#define SIZE_THROUGH(member)                                                                       \
    ((END_OF(member) + _Alignof(ARGS) - 1) / _Alignof(ARGS) * _Alignof(ARGS))

/* NOLINTBEGIN(bugprone-macro-parentheses): x is a member's name */
#define JAGGED(x, values_role, offsets_role)                                                       \
    FIELD(x.values, values_role), FIELD(x.offsets, offsets_role), FIELD(x.column_offsets, INPUT),  \
        FIELD(x.block_offsets, INPUT), FIELD(x.skip, INPUT), FIELD(x.transposed, INPUT)
#define PREPARED_MASK(x, role)                                                                     \
    FIELD(x.storage, role), FIELD(x.shape[0], INPUT), FIELD(x.shape[1], INPUT),                    \
        FIELD(x.shape[2], INPUT), FIELD(x.shape[3], INPUT)
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
#define ARGS ak_prepare_mask_args
TABLE(ak_prepare_mask_fields, partial_cells,
    PREPARED_MASK(prepared, OUTPUT),
    FIELD(mask, INPUT),
    FIELD(key_begin, INPUT),
    FIELD(key_end, INPUT),
    FIELD(blocks, INPUT),
    FIELD(block_size[0], INPUT),
    FIELD(block_size[1], INPUT),
    FIELD(partial_blocks, INPUT),
    FIELD(capacity, INPUT),
    FIELD(partial_cells, OUTPUT));
#undef ARGS

#define ARGS ak_attention_args
TABLE(ak_attention_fields, allow_tf32,
    FIELD(q, INPUT),
    FIELD(k, INPUT),
    FIELD(v, INPUT),
    FIELD(out, OUTPUT),
    FIELD(lse, OUTPUT),
    FIELD(q_offsets, INPUT),
    FIELD(k_offsets, INPUT),
    FIELD(length_limit, INPUT),
    FIELD(key_begin, INPUT),
    FIELD(key_end, INPUT),
    FIELD(alignment, INPUT),
    FIELD(diagonal, INPUT),
    FIELD(causal, INPUT),
    FIELD(window_left, INPUT),
    FIELD(window_right, INPUT),
    FIELD(mask, INPUT),
    FIELD(bias, INPUT),
    FIELD(scale, INPUT),
    FIELD(softcap, INPUT),
    FIELD(alibi_slopes, INPUT),
    FIELD(sinks, INPUT),
    FIELD(dropout, INPUT),
    FIELD(dropout_seed, INPUT),
    FIELD(upper_triangle, INPUT),
    FIELD(out_scale, INPUT),
    FIELD(allow_tf32, INPUT),
    FIELD(deterministic, INPUT),
    PREPARED_MASK(prepared_mask, INPUT),
    FIELD(bias_by_distance, INPUT),
    FIELD(bias_grid_width, INPUT));
#undef ARGS

#define ARGS ak_attention_backward_args
TABLE(ak_attention_backward_fields, deterministic,
    FIELD(grad_out, INPUT),
    FIELD(grad_lse, INPUT),
    FIELD(grad_q, OUTPUT),
    FIELD(grad_k, OUTPUT),
    FIELD(grad_v, OUTPUT),
    FIELD(grad_bias, OUTPUT),
    FIELD(grad_sinks, OUTPUT),
    FIELD(deterministic, INPUT));
#undef ARGS

#define ARGS ak_decode_args
TABLE(ak_decode_fields, deterministic,
    FIELD(q, INPUT),
    FIELD(k, INPUT),
    FIELD(v, INPUT),
    FIELD(out, OUTPUT),
    FIELD(lse, OUTPUT),
    FIELD(k_cache, UPDATED),
    FIELD(v_cache, UPDATED),
    FIELD(page_table, INPUT),
    FIELD(ring, INPUT),
    FIELD(lengths, INPUT),
    FIELD(length, INPUT),
    FIELD(key_begin, INPUT),
    FIELD(rotary_size, INPUT),
    FIELD(rotary_base, INPUT),
    FIELD(rotary_cos, INPUT),
    FIELD(rotary_sin, INPUT),
    FIELD(rotary_start, INPUT),
    FIELD(rotary_interleaved, INPUT),
    FIELD(rotary_same_queries, INPUT),
    FIELD(causal, INPUT),
    FIELD(window_left, INPUT),
    FIELD(window_right, INPUT),
    FIELD(scale, INPUT),
    FIELD(softcap, INPUT),
    FIELD(alibi_slopes, INPUT),
    FIELD(sinks, INPUT),
    FIELD(heads, INPUT),
    FIELD(deterministic, INPUT),
    FIELD(k_scale, UPDATED),
    FIELD(v_scale, UPDATED),
    FIELD(q_offsets, INPUT),
    FIELD(k_offsets, INPUT),
    FIELD(max_queries, INPUT),
    FIELD(lengths_include_new, INPUT),
    FIELD(slots, INPUT),
    FIELD(tree_mask, INPUT),
    FIELD(attention_chunk, INPUT),
    FIELD(free_sms, INPUT),
    FIELD(qv, INPUT),
    FIELD(key_slots, INPUT));
#undef ARGS

#define ARGS ak_merge_args
TABLE(ak_merge_fields, merged,
    FIELD(parts, INPUT),
    FIELD(part_count, INPUT),
    FIELD(merged.out, OUTPUT),
    FIELD(merged.lse, OUTPUT));
#undef ARGS

#define ARGS ak_merge_backward_args
TABLE(ak_merge_backward_fields, grad_parts,
    FIELD(grad_merged.out, INPUT),
    FIELD(grad_merged.lse, INPUT),
    FIELD(grad_parts, OUTPUT));
#undef ARGS

#define ARGS ak_window_attention_args
TABLE(ak_window_attention_fields, scale,
    FIELD(q, INPUT),
    FIELD(k, INPUT),
    FIELD(v, INPUT),
    FIELD(out, OUTPUT),
    FIELD(lse, OUTPUT),
    FIELD(grid[0], INPUT),
    FIELD(grid[1], INPUT),
    FIELD(grids, INPUT),
    FIELD(window[0], INPUT),
    FIELD(window[1], INPUT),
    FIELD(dilation[0], INPUT),
    FIELD(dilation[1], INPUT),
    FIELD(border, INPUT),
    FIELD(scale, INPUT));
#undef ARGS

#define ARGS ak_window_attention_backward_args
TABLE(ak_window_attention_backward_fields, grad_v,
    FIELD(grad_out, INPUT),
    FIELD(grad_lse, INPUT),
    FIELD(grad_q, OUTPUT),
    FIELD(grad_k, OUTPUT),
    FIELD(grad_v, OUTPUT));
#undef ARGS

#define ARGS ak_jagged_product_args
TABLE(ak_jagged_product_fields, allow_tf32,
    JAGGED(out, OUTPUT, INPUT),
    JAGGED(a, INPUT, INPUT),
    JAGGED(b, INPUT, INPUT),
    FIELD(max_length, INPUT),
    FIELD(allow_tf32, INPUT));
#undef ARGS

#define ARGS ak_jagged_softmax_args
TABLE(ak_jagged_softmax_fields, max_length,
    JAGGED(x, INPUT, INPUT),
    FIELD(out, OUTPUT),
    FIELD(grad_out, INPUT),
    FIELD(max_length, INPUT));
#undef ARGS

#define ARGS ak_jagged_map_args
TABLE(ak_jagged_map_fields, fill,
    FIELD(map, INPUT),
    JAGGED(out, OUTPUT, UPDATED),
    JAGGED(a, INPUT, INPUT),
    JAGGED(b, INPUT, INPUT),
    FIELD(max_length, INPUT),
    FIELD(fill, INPUT));
#undef ARGS

#define ARGS ak_jagged_offsets_args
TABLE(ak_jagged_offsets_fields, widths,
    FIELD(offsets, OUTPUT),
    FIELD(lengths, INPUT),
    FIELD(widths, INPUT));
#undef ARGS
/* clang-format on */

/* ---- Reading a struct ---- */

/* Catches `.scale = {0.125f}`, which would otherwise run with the default. */
static ak_status check_optionals(const field_table *table, const char *args) {
    for (const field *f = table->fields, *end = f + table->count; f < end; f++) {
        bool unset;
        if (f->kind == OPTIONAL_FLOAT_FIELD) {
            const ak_optional_float *option = (const void *)(args + f->offset);
            unset = !option->set && option->value != 0;
        } else if (f->kind == OPTIONAL_INT_FIELD) {
            const ak_optional_int *option = (const void *)(args + f->offset);
            unset = !option->set && option->value != 0;
        } else {
            continue;
        }
        if (unset)
            return FAIL(AK_INVALID, "%s has a value but is not set; give it with AK_SET", f->name);
    }
    return AK_OK;
}

ak_status ak_read_args(const field_table *table, void *to, const void *from) {
    if (!from) return FAIL(AK_INVALID, "the argument struct is NULL");
    const size_t stated = *(const size_t *)from;
    if (stated < table->first_size || stated % _Alignof(size_t))
        return FAIL(AK_INVALID, "size is %zu; set it to the sizeof of the argument struct", stated);
    if (stated > table->size)
        return FAIL(AK_UNSUPPORTED,
                    "size is %zu, but attnkit " AK_VERSION " knows %zu bytes of this struct; the "
                    "program was compiled against a later header",
                    stated, table->size);
    memcpy(to, from, stated);
    memset((char *)to + stated, 0, table->size - stated);
    return check_optionals(table, to);
}
