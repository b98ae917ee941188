/* Fast divmod: division by a number that the host knows, as a multiply and a shift. A GPU's integer
 * division takes twenty instructions. */
#pragma once

#include "core/portable.h"

/* A zeroed divisor acts as infinity: the quotient is 0, and the remainder is x. */
typedef struct {
    int value;
    uint32_t factor;
    int shift;
} divisor;

static inline divisor divisor_of(int value) {
    divisor d = {value, 0, 31};
    while (value > (int64_t)1 << (d.shift - 31)) d.shift++;
    if (value) d.factor = (uint32_t)divide_up((int64_t)1 << d.shift, value);
    return d;
}

/* For x >= 0. */
INLINE int quotient(int x, divisor d) { return (int)((uint64_t)(uint32_t)x * d.factor >> d.shift); }
INLINE int modulo(int x, divisor d) { return x - quotient(x, d) * d.value; }
