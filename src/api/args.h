/* Reads an argument struct of any release. Its first member is its size, and it grows at the end.
 *
 * A program may leave anything in its struct's tail padding. So a release's first new field starts
 * at the previous release's sizeof, and the gap before it is never read. */
#pragma once

#include "core/portable.h"
#include "core/status.h"

/* The sizeof of a struct that ended with `field`. */
#define SIZE_THROUGH(type, field)                                                                  \
    round_up(offsetof(type, field) + sizeof(__typeof__(((type *)0)->field)), _Alignof(type))

#define FIRST_ENDED_WITH(type, field)                                                              \
    type:                                                                                          \
    SIZE_THROUGH(type, field)

/* The size in the first release that had the struct. These lines never change. */
#define FIRST_SIZE(args)                                                                           \
    _Generic(args, FIRST_ENDED_WITH(ak_attention_args, allow_tf32),                                \
             FIRST_ENDED_WITH(ak_attention_backward_args, deterministic),                          \
             FIRST_ENDED_WITH(ak_decode_args, deterministic),                                      \
             FIRST_ENDED_WITH(ak_merge_args, merged),                                              \
             FIRST_ENDED_WITH(ak_merge_backward_args, grad_parts),                                 \
             FIRST_ENDED_WITH(ak_window_attention_args, scale),                                    \
             FIRST_ENDED_WITH(ak_window_attention_backward_args, grad_v),                          \
             FIRST_ENDED_WITH(ak_jagged_product_args, allow_tf32),                                 \
             FIRST_ENDED_WITH(ak_jagged_softmax_args, max_length),                                 \
             FIRST_ENDED_WITH(ak_jagged_map_args, fill),                                           \
             FIRST_ENDED_WITH(ak_jagged_offsets_args, widths))

/* Copies the caller's struct to one of today's size. The fields that it lacks become zero. */
#define READ_ARGS(to, from) ak_read_args(to, sizeof *(to), FIRST_SIZE(*(to)), from)
ak_status ak_read_args(void *to, size_t size, size_t first_size, const void *from);
