#include "core/fault.h"

#define OFFSETS_RULE                                                                               \
    " must not be negative, decrease, pass the last row, or make a sample longer than the mask "   \
    "or bias"

const char *ak_fault_rule(fault kind) {
    static const char *const rules[] = {
        [BAD_Q_OFFSETS] = "q_offsets" OFFSETS_RULE,
        [BAD_K_OFFSETS] = "k_offsets" OFFSETS_RULE,
        [BAD_KEY_RANGE] = "0 <= key_begin <= key_end <= the sample's keys must hold",
        [BAD_DIAGONAL] = "diagonal must be within 10^9 of 0",
    };
    return rules[kind];
}
