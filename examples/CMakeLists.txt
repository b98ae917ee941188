add_executable(example_attention attention.c)
target_link_libraries(example_attention PRIVATE attnkit)
add_test(NAME example COMMAND example_attention)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION ": 0 0.5 1 1.5")

add_executable(example_decode decode.c)
target_link_libraries(example_decode PRIVATE attnkit)
add_test(NAME example_decode COMMAND example_decode)
set_tests_properties(example_decode PROPERTIES PASS_REGULAR_EXPRESSION "0 1 2 3 4 5 cpu_decode")
