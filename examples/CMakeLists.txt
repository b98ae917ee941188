add_executable(example_attention attention.c)
target_link_libraries(example_attention PRIVATE attnkit)
add_test(NAME example COMMAND example_attention)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION ": 0 0.5 1 1.5")
