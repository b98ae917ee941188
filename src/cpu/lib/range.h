/* Half-open ranges of rows or keys, beyond what core/sequence.h has. */
#pragma once

#include "core/sequence.h"

INLINE int length_of(range r) { return r.end - r.begin; }
INLINE bool contains(range r, int i) { return r.begin <= i && i < r.end; }
