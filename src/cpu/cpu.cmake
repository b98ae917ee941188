option(AK_PORTABLE512 "For tests: add AK_ISA=portable512, AVX-512's shapes on any CPU" OFF)

target_sources(attnkit_objects PRIVATE src/cpu/dispatch.c src/cpu/attention/schedule.c src/cpu/decode/splits.c
  src/cpu/lib/threads.c src/cpu/mask/prepare.c)

# Compiles the kernels once more, with the given flags.
function(add_isa name)
  target_sources(attnkit_objects PRIVATE src/cpu/kernels_${name}.c)
  set_property(SOURCE src/cpu/kernels_${name}.c PROPERTY COMPILE_OPTIONS -fno-math-errno ${ARGN})
  string(TOUPPER ${name} upper)
  set_property(SOURCE src/cpu/dispatch.c APPEND PROPERTY COMPILE_DEFINITIONS HAS_${upper})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  add_isa(avx512_bf16 ${avx512} -mavx512bf16)
  add_isa(avx512 ${avx512})
  add_isa(avx2 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon_bf16 -march=armv8.2-a+bf16)
  add_isa(neon)
endif()
add_isa(portable)
if(AK_PORTABLE512)
  add_isa(portable512 -Wno-psabi) # no vector crosses a file's edge
endif()
