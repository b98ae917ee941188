#include "core/fault.h"

#define OFFSETS_RULE                                                                               \
    " must not be negative, decrease, pass the last row, or make a sample longer than the mask, "  \
    "the bias or max_queries"

const char *ak_fault_rule(fault kind) {
    static const char *const rules[] = {
        [BAD_Q_OFFSETS] = ("q_offsets" OFFSETS_RULE),
        [BAD_K_OFFSETS] = ("k_offsets" OFFSETS_RULE),
        [BAD_KEY_RANGE] = "0 <= key_begin <= key_end <= the sample's keys must hold",
        [BAD_DIAGONAL] = "diagonal must be within 10^9 of 0",
        [BAD_LENGTH] = ("a length must be neither negative nor beyond key_slots, and new keys "
                        "must fit in the cache"),
        [BAD_PAGE] = "each entry of page_table that is in use must name a page of the cache",
        [BAD_SLOT] =
            "each entry of slots or key_slots must be negative or name a slot of the cache",
        [BAD_SCALE] = "a fixed k_scale or v_scale must be positive and at most 2^119",
        [BAD_INT8_TOKEN] = "an int8 cache with a fixed scale holds only finite values",
        [BAD_RING_STEP] = "on a ring, new keys must not replace one that a query of the call sees",
        [BAD_ROTARY_POSITION] = "a rotary position must not be negative or pass the tables' end",
        [BAD_HEAD] = "each entry of heads must name a query head",
        [BAD_GRID] = "a grid must fit its padded size, and that must fit the sample's tokens",
        [BAD_OFFSETS] = "offsets must not be negative, decrease or pass the end",
        [BAD_BLOCK] = "a block must be square, or as large as its height and width say",
        [UNEQUAL_LENGTHS] = "the lengths of a product's matrices must agree",
        [BAD_SUM] = "lengths must be 0 to 10^9, and their sum must fit the offsets' dtype",
        [BAD_MASK] = "a prepared mask must hold all that a successful call prepared for its shape",
        [BAD_MASK_BLOCK] = "each entry of blocks must be -1, 0 or the number of a partial block",
        [BAD_MASK_CAPACITY] = "capacity must be at least the number of the mask's partial cells",
    };
    return rules[kind];
}
