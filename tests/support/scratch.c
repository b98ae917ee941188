#include "support/scratch.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CAPACITY ((size_t)2 << 30)

static _Thread_local char *stack;
static _Thread_local size_t used;

char *reserve_lazily(size_t bytes) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory != MAP_FAILED) return memory;
    perror("mmap");
    abort();
}

void *scratch(size_t bytes) {
    if (!stack) stack = reserve_lazily(CAPACITY);
    char *memory = stack + used;
    used += (bytes + 63) / 64 * 64;
    if (used <= CAPACITY) return memset(memory, 0, bytes);
    puts("out of scratch memory");
    abort();
}

size_t scratch_mark(void) { return used; }
void scratch_release(size_t mark) { used = mark; }
