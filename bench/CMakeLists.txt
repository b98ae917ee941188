add_library(timing STATIC attention.c merge.c timing.c)
target_link_libraries(timing PUBLIC test_support)

add_executable(attnkit_bench main.c)
target_link_libraries(attnkit_bench PRIVATE timing attnkit_objects)
