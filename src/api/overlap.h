/* Outputs must not share memory with themselves or with other arguments. */
#pragma once

#include "api/check.h"

/* The first `outputs` of the checked arguments are written. Absent ones are skipped. */
ak_status ak_check_overlap(const argument *arguments, int count, int outputs);
