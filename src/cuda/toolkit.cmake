# Finds AK_NVCC, its AK_NVCC_VERSION, and the driver's headers in AK_CUDA_INCLUDE_DIR.
# CMake's FindCUDAToolkit also insists on a libcudart.so, which NVIDIA's wheels lack.

# CUDA_HOME, through which pip names its wheels, goes before CMAKE_PREFIX_PATH too.
find_program(AK_NVCC nvcc PATHS ENV CUDA_HOME PATH_SUFFIXES bin NO_DEFAULT_PATH)
find_program(AK_NVCC nvcc)
if(NOT AK_NVCC)
  return()
endif()

execute_process(COMMAND ${AK_NVCC} --version OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" AK_NVCC_VERSION "${text}")
if(AK_NVCC_VERSION VERSION_LESS 12.9)
  message(FATAL_ERROR "${AK_NVCC} is CUDA ${AK_NVCC_VERSION}, but attnkit needs 12.9 or later: "
                      "even 12.8 serialises the Hopper kernels' wgmma. "
                      "Name another with -DAK_NVCC, or build for the CPU with -DAK_CUDA=OFF.")
endif()

execute_process(COMMAND ${AK_NVCC} --dryrun -E -x cu /dev/null ERROR_VARIABLE text)
string(REGEX MATCH " INCLUDES=\"-I([^\"]+)" text "${text}")
find_path(AK_CUDA_INCLUDE_DIR cudaTypedefs.h HINTS ${CMAKE_MATCH_1} REQUIRED)
