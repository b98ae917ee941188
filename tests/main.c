#include "suites.h"
#include "support/runner.h"

static void add_tests(void) {
    add_attention_cases();
    add_merge_tests();
}

int main(int argc, char **argv) { return run_tests(argc, argv, add_tests); }
