/* From a dense mask to a source that describes it, and from that to a prepared mask. */
#pragma once

#include "mask/structures.h"
#include "support/stage.h"

typedef enum {
    PLAIN_MASK, /* not prepared */
    FROM_PAIRS,
    FROM_INTERVALS,
    FROM_BLOCKS, /* of bools, so the mask must be that coarse */
    FROM_PARTIAL_BLOCKS,
    MASK_FORMS
} mask_form;

const char *form_name(mask_form form);

/* The inputs of ak_prepare_mask, as arrays. */
typedef struct {
    int shape[AXES];
    array mask, key_begin, key_end, blocks;
    int block[2];
    array partial_blocks; /* along SAMPLES; without it, the blocks are bools */
    bool wide;            /* int64 for integers */
    layout layout;
} mask_source;

/* The mask may broadcast to the queries and keys. */
mask_source source_of(array mask, int queries, int keys, mask_form form, const int block[2]);

extern const operation mask_preparation;

ak_prepare_mask_args stage_source(stage *s, const mask_source *source);

/* What ak_prepare_mask_storage says. */
int storage_elements(const ak_prepare_mask_args *args);

/* Aligned to 16 bytes, and to no more. */
ak_tensor stage_storage(stage *s, int elements);
ak_tensor stage_count(stage *s);

/* These stage, call and read, and check that nothing else was written. Each works in a copy of a
 * stage that has no tensors yet, which thus stays free for another call. */
ak_optional_int count_partial_cells(stage s, const mask_source *source);
array prepare_mask(stage s, const mask_source *source, ak_optional_int capacity);

/* The steps of prepare_mask that follow stage_source. */
array run_preparation(stage *s, ak_prepare_mask_args args);

/* Copies what prepare_mask gave. */
ak_prepared_mask stage_prepared(stage *s, const int shape[AXES], array storage);
