#include "cuda/faults.h"

#include <pthread.h>
#include <stdatomic.h>

#include "cuda/driver.h"

static _Atomic uint64_t *_Atomic word;

/* A forked child does not inherit the mapping, but may still run CPU calls that look for faults. */
static void forget_word(void) { word = NULL; }

static ak_status map_word(void *unused) {
    (void)unused;
    void *memory;
    if (word) return AK_OK;
    TRY(DRIVER(cuMemHostAlloc, &memory, sizeof *word,
               CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP));
    memset(memory, 0, sizeof *word);
    pthread_atfork(NULL, NULL, forget_word);
    word = memory;
    return AK_OK;
}

ak_status ak_open_fault_record(operation source, fault_record *record) {
    if (!word) TRY(ak_set_up(map_word, NULL));
    *record = (fault_record){(volatile uint64_t *)word, source};
    return AK_OK;
}

ak_status ak_check_faults(void) {
    static const char *const names[] = {
        [OP_ATTENTION] = "attention",
        [OP_ATTENTION_BACKWARD] = "attention backward",
        [OP_DECODE] = "decode",
        [OP_WINDOW] = "window attention",
        [OP_WINDOW_BACKWARD] = "window attention backward",
        [OP_JAGGED] = "jagged",
    };
    const uint64_t found = word && *word ? atomic_exchange(word, 0) : 0;
    if (!found) return AK_OK;
    return FAIL(AK_INVALID, "an earlier %s call on a GPU failed at sample %d: %s",
                names[recorded_operation(found)], recorded_sample(found),
                ak_fault_rule(recorded_fault(found)));
}
