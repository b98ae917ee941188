add_library(timing STATIC attention.c decode.c jagged.c merge.c timing.c window.c)
target_link_libraries(timing PUBLIC test_support)

add_executable(attnkit_bench main.c)
target_link_libraries(attnkit_bench PRIVATE timing attnkit_objects)

add_executable(attnkit_demo demo.c)
target_link_libraries(attnkit_demo PRIVATE timing attnkit_objects)

add_test(NAME demo COMMAND attnkit_demo)
add_test(NAME bench COMMAND attnkit_bench --pass=both --ragged=2 9x70x4/2x40 --op=merge 1x9x2x8
         --op=window 2x9/20x2x8 --op=jagged --sll=5 9x70x1x40)
