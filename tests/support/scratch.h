/* A stack of memory for each thread. The runner empties it after every test, so tests free nothing
 * and touch the same pages again. */
#pragma once

#include <stddef.h>

/* Address space that costs memory only where it is touched. */
char *reserve_lazily(size_t bytes);

/* Zeroed. */
void *scratch(size_t bytes);

size_t scratch_mark(void);
void scratch_release(size_t mark);
