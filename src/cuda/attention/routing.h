/* Routing by sequence. The table chooses a kernel by a varlen batch's mean lengths, which is all
 * that the host knows. Where some sequences may be far from those, a second kernel is launched too,
 * and the device gives each sequence to one of them. */
#pragma once

#include "cuda/attention/kernel.h"
#include "cuda/attention/tile_scheduler.h"

/* Whether the sequences of a forward may have few queries over many keys, and need
 * serve.cu for them. */
bool ak_may_hold_decodes(const attention_request *r);

/* The Hopper kernel for the long sequences of a batch that `chosen` takes, or one with no row. */
kernel_choice ak_choose_for_long(const attention_request *r, kernel_choice chosen, bool backward);

#define LONG_SEQUENCE 768

static const tile_route short_route = {.lengths = {0, LONG_SEQUENCE}},
                        long_route = {.lengths = {LONG_SEQUENCE, INT32_MAX}, .leaves_rest = true};
