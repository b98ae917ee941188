// How a resident tile sees the streamed blocks, in every backward kernel.
#pragma once

#include "core/sequence.h"
#include "cuda/ptx/common.cuh"

// One iteration of a mainloop: a streamed block, from `row` on, for one query head.
struct Step {
    int row, head;
};

// The sequence as a tile of keys sees it: no other keys are in use.
DEVICE sequence narrowed(sequence s, range keys) {
    s.keys = keys;
    return s;
}

// The streamed rows that need no mask against resident rows [begin, end). Queries past the end of
// the sequence need none, since their lse is +inf. Keys past the end load as zeros, which would get
// weights, so they do.
template <bool TRANSPOSED> DEVICE range unmasked_rows(const sequence *s, int begin, int end) {
    if (!TRANSPOSED) return keys_seen_by_all(s, begin, end);
    range unmasked = queries_seeing_all(s, begin, end);
    if (unmasked.end == s->q_length) unmasked.end = INT32_MAX;
    return unmasked;
}
