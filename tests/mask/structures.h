/* Masks as models have them. Noise alone leaves no cell hidden or whole, and so nothing to skip. */
#pragma once

#include "support/array.h"

typedef enum {
    SCATTERED, /* each pair by chance */
    DOCUMENTS,
    PREFIX, /* causal, but for a prefix that every query sees */
    SINKS_AND_WINDOW,
    SHARED_PROMPT, /* each answer sees the prompt and its own past */
    RANDOM_BLOCKS, /* hidden, whole or scattered */
    SPARSE_CELLS, /* the same, but of 64 x 64, and so few that neighbouring rows share hardly any */
    KEY_HOLES,    /* padding: runs of keys that no query sees */
    EMPTY_STRIPES, /* single queries, and aligned runs of 128 queries or keys, see nothing */
    ALL_HIDDEN,
    ALL_VISIBLE,
    MASK_STRUCTURES
} mask_structure;

const char *structure_name(mask_structure structure);

mask_structure random_structure(void);
int random_block_size(void);

/* Each plane is drawn anew. `block` is in queries and keys. */
void draw_mask(array mask, mask_structure structure, const int block[2]);

/* Gives each block's first value to all its pairs. */
void coarsen_mask(array mask, const int block[2]);
