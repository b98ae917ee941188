/* Takes a kernel's record of a bad value to its caller: a thread and a stream on a device. */
#pragma once

#include "attnkit.h"
#include "cuda/fault_record.h"

/* The record that this caller's kernels of `source` write to. Only within ak_on_gpu. */
ak_status ak_open_fault_record(const ak_context *context, operation source, fault_record *record);

/* What this caller's kernels have recorded so far, or 0. It takes no lock and no driver call. */
uint64_t ak_peek_fault(const ak_context *context);

/* Clears what ak_peek_fault found, and reports it as AK_INVALID. While the stream is being captured
 * it does neither, since the caller is then the graph. */
ak_status ak_collect_fault(const ak_context *context, uint64_t found);

/* Leaves this thread's records to any thread's ak_check_faults, as the thread's end does. */
void ak_disown_faults(void);
