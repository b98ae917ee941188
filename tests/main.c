#include "suites.h"
#include "support/runner.h"

static void add_tests(void) {
    add_attention_runtime_tests();
    add_mask_runtime_tests();
    add_attention_batch_tests();
    add_attention_mask_cases();
    add_attention_single_mod_cases();
    add_attention_by_distance_cases();
    add_attention_cases();
    add_attention_wide_cases();
    add_attention_numerics_tests();
    add_attention_far_tests();
    add_attention_error_tests();
    add_attention_random_tests();
    add_decode_cases();
    add_decode_serving_tests();
    add_decode_8_bit_tests();
    add_decode_wide_cases();
    add_decode_latent_tests();
    add_decode_runtime_tests();
    add_decode_error_tests();
    add_decode_random_tests();
    add_fault_runtime_tests();
    add_jagged_cases();
    add_jagged_error_tests();
    add_mask_cases();
    add_mask_error_tests();
    add_merge_tests();
    add_window_cases();
    add_window_runtime_tests();
    add_window_error_tests();
    add_window_random_tests();
    add_released_tests();
    add_dropout_tests();
    add_element_tests();
    add_balance_tests();
#if BUILT_WITH_CUDA
    add_fault_caller_tests();
    add_choice_tests();
    add_plan_tests();
    add_emulator_tests();
#endif
}

int main(int argc, char **argv) { return run_tests(argc, argv, add_tests); }
