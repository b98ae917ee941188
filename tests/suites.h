/* Each of these adds one file's tests to the runner. */
#pragma once

void add_attention_cases(void);
void add_merge_tests(void);
