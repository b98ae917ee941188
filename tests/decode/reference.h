/* What a decode call must give. The reference rotates in float64 and keeps its own copy of the
 * cache. In each step it appends the tokens of all samples, and then attends to each one's keys. */
#pragma once

#include "decode/fixture.h"

/* q or k after RoPE. */
expectation rotated(const decode_fixture *t, array tokens, bool are_queries);

/* Fills in the fixture's expectations. */
void find_expected(decode_fixture *t);
