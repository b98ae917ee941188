/* The checks of an 8-bit cache's scales. */
#pragma once

#include "core/cache_scales.h"
#include "core/decode.h"
#include "core/status.h"

/* The caches must have passed their checks. */
ak_status ak_read_cache_scales(const ak_decode_args *args, cache_scales *scales);

/* Checks the values of fixed scales, and that int8 can hold the new tokens under them. It reads
 * the host's memory, and the steps must be valid. */
ak_status ak_check_scaled_values(const decode_problem *d);
