#pragma once

#include "attnkit.h"
#include "cuda/kernels/fault_record.h"

/* The process's one record, for a kernel of `source` to write to. Only within ak_on_gpu. */
ak_status ak_open_fault_record(operation source, fault_record *record);
