cmake_minimum_required(VERSION 3.21)
file(STRINGS include/attnkit.h version REGEX "define AK_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(attnkit VERSION ${version} LANGUAGES C)

option(AK_CUDA "Build the GPU kernels if nvcc is found" ON)
option(AK_STRICT "Fail on warnings, and on spills or serialised wgmma in tuned kernels" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_DEFAULT_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${AK_STRICT}>:-Werror>)

find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)

# The Python extension and the tests of internals link these objects directly.
add_library(attnkit_objects OBJECT
  src/core/call.c
  src/core/fault.c
  src/core/mask.c
  src/core/status.c
  src/api/args.c
  src/api/attention.c
  src/api/attention_args.c
  src/api/attention_backward.c
  src/api/cache_scales.c
  src/api/check.c
  src/api/decode.c
  src/api/decode_args.c
  src/api/jagged.c
  src/api/jagged_args.c
  src/api/mask.c
  src/api/merge.c
  src/api/overlap.c
  src/api/window.c)
target_include_directories(attnkit_objects PUBLIC include src)
target_link_libraries(attnkit_objects PUBLIC OpenMP::OpenMP_C Threads::Threads m ${CMAKE_DL_LIBS})
include(src/cpu/cpu.cmake)
include(src/cuda/cuda.cmake)

# By name, so that a program that links the static library need not look for OpenMP.
set(system_libraries ${OpenMP_C_LIB_NAMES} pthread m ${CMAKE_DL_LIBS})
list(REMOVE_DUPLICATES system_libraries)
add_library(attnkit SHARED)
add_library(attnkit_static STATIC)
set_target_properties(attnkit PROPERTIES VERSION ${version} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(attnkit_static PROPERTIES OUTPUT_NAME attnkit)
target_link_libraries(attnkit_static INTERFACE ${system_libraries})
foreach(library attnkit attnkit_static)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:attnkit_objects>)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  add_library(attnkit::${library} ALIAS ${library})
endforeach()
include(cmake/install.cmake)

option(AK_PROGRAMS "Build the tests, the benchmark and the examples" ${PROJECT_IS_TOP_LEVEL})
if(AK_PROGRAMS)
  enable_testing()
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_subdirectory(tests)
  add_subdirectory(bench)
  add_subdirectory(examples)
endif()

option(AK_PYTHON "Build the Python package in <build>/python, for Python_EXECUTABLE" OFF)
if(AK_PYTHON)
  include(python/python.cmake)
endif()
