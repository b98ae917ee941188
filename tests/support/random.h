/* Property tests. An operation draws a problem, and then either checks its results or has its
 * arguments fuzzed. The test's name holds the seed of all that it draws. */
#pragma once

#include "support/stage.h"

/* Adds NAME/random_N and NAME/together_N, which run `valid`, and NAME/fuzz_N. */
void add_random_tests(const char *name, void (*valid)(const test *), void (*fuzzed)(const test *),
                      unsigned precisions);

bool one_in(int cases);
int between(int low, int high); /* both included */
#define ONE_OF(list) ((list)[between(0, LENGTH(list) - 1)])

/* Half are next to a multiple of 16, where tiles end; among the rest, each octave is as likely. */
int random_length(int low, int high);

/* A few are over 256, if the operation takes such. */
int random_head_size(int largest);
layout random_layout(void);
ak_optional_int random_window(int length);
ak_optional_float random_scale(void);
