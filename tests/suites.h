/* Each of these adds one file's tests to the runner. */
#pragma once

void add_attention_runtime_tests(void);
void add_attention_batch_tests(void);
void add_attention_cases(void);
void add_attention_numerics_tests(void);
void add_attention_far_tests(void);
void add_attention_error_tests(void);
void add_attention_random_tests(void);
void add_decode_cases(void);
void add_decode_runtime_tests(void);
void add_decode_error_tests(void);
void add_decode_random_tests(void);
void add_fault_caller_tests(void);
void add_fault_runtime_tests(void);
void add_jagged_cases(void);
void add_jagged_error_tests(void);
void add_merge_tests(void);
void add_window_cases(void);
void add_window_runtime_tests(void);
void add_window_error_tests(void);
void add_window_random_tests(void);
void add_released_tests(void);
void add_dropout_tests(void);
void add_element_tests(void);
void add_plan_tests(void);
void add_stand_in_tests(void);
