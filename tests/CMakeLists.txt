# The benchmark and the demo use this too.
add_library(test_support STATIC
  attention/reference.c
  attention/fixture.c
  attention/values.c
  decode/calls.c
  decode/fixture.c
  decode/reference.c
  decode/storage.c
  jagged/fixture.c
  mask/fixture.c
  mask/structures.c
  support/accuracy.c
  support/array.c
  support/coverage.c
  support/gpu.c
  support/number.c
  support/random.c
  support/runner.c
  support/scratch.c
  support/fuzz.c
  support/stage.c
  window/fixture.c)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC attnkit_objects)
target_compile_definitions(test_support PUBLIC BUILT_WITH_CUDA=$<BOOL:${AK_HAS_CUDA}>)
target_compile_options(test_support PUBLIC -fno-math-errno -Wno-missing-field-initializers)

# One file that runs wherever it is copied.
add_executable(attnkit_tests
  main.c
  attention/batches.c
  attention/by_distance.c
  attention/cases.c
  attention/errors.c
  attention/far.c
  attention/masks.c
  attention/numerics.c
  attention/random.c
  attention/runtime.c
  attention/single_mods.c
  attention/wide.c
  core/dropout.c
  core/element.c
  cpu/balance.c
  decode/cases.c
  decode/eight_bit.c
  decode/errors.c
  decode/latent.c
  decode/random.c
  decode/runtime.c
  decode/serving.c
  decode/wide.c
  faults/runtime.c
  jagged/cases.c
  jagged/errors.c
  mask/cases.c
  mask/errors.c
  mask/reference.c
  mask/runtime.c
  merge/merge.c
  released/programs.c
  window/cases.c
  window/errors.c
  window/random.c
  window/runtime.c)
target_link_libraries(attnkit_tests PRIVATE test_support attnkit_objects)
if(AK_HAS_CUDA)
  target_sources(attnkit_tests PRIVATE faults/callers.c)
  include(gpus/gpus.cmake)
endif()

foreach(device cpu gpu)
  add_test(NAME ${device} COMMAND attnkit_tests --device ${device})
endforeach()
set_tests_properties(gpu PROPERTIES SKIP_RETURN_CODE 77)
