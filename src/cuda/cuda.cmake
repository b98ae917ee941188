# Compiles each kernel variant to a fat binary, and embeds them all behind runtime/kernels.h.

if(AK_CUDA)
  include(src/cuda/toolkit.cmake)
endif()
if(NOT AK_CUDA OR NOT AK_NVCC)
  message(STATUS "attnkit: CPU-only build (AK_CUDA is off, or nvcc was not found)")
  target_sources(attnkit_objects PRIVATE src/cuda/absent.c)
  return()
endif()
message(STATUS "attnkit: GPU kernels by ${AK_NVCC}")

set(AK_NVCC_FLAGS "" CACHE STRING "Extra nvcc flags, such as -DBOUNDED_WAITS or -lineinfo")
set(AK_KERNEL_FILTER "" CACHE STRING "For development: build only variants matching this regex")

# A job's target. PTX serves the cards that come after the ones named here. compute_80 has no
# instructions for PDL or clusters, so a kernel that uses them where it can takes `any`.
set(target_any -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90])
set(target_sm80 -gencode=arch=compute_80,code=[sm_80,sm_90,compute_80])
set(target_sm90 -gencode=arch=compute_90a,code=sm_90a --use_fast_math) # none keeps fp32's accuracy
set(target_sm100 -gencode=arch=compute_100a,code=sm_100a --use_fast_math)

set(kernel_dir ${CMAKE_CURRENT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${kernel_dir})
separate_arguments(extra_flags UNIX_COMMAND "${AK_NVCC_FLAGS}")

# `head_sizes` is D, or D/Dv if they differ. Further arguments are nvcc's.
function(compile_variant table name path target job math head_sizes score_mods)
  string(TOUPPER "JOB_${job}" job)
  string(TOUPPER "MATH_${math}" math)
  string(REGEX MATCH "^[0-9]+" qk_size ${head_sizes})
  string(REGEX MATCH "[0-9]+$" v_size ${head_sizes})
  set(image ${kernel_dir}/${name}.fatbin)
  # A precise division is a real call, which makes ptxas serialise every wgmma. Under _GNU_SOURCE,
  # which g++ defines, glibc 2.42 declares an rsqrt that clashes with CUDA's.
  set(command ${AK_NVCC} -fatbin ${target_${target}} --compress-mode=size -prec-div=false
      -U_GNU_SOURCE -D_DEFAULT_SOURCE
      -Xptxas=-v -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -DKERNEL_NAME=${name}
      -DMATH=${math} -DVARIANT_QK_SIZE=${qk_size} -DVARIANT_V_SIZE=${v_size}
      -DSCORE_MODS=${score_mods} ${ARGN} ${extra_flags} -MD -MF ${image}.d -o ${image} ${path})
  add_custom_command(OUTPUT ${image} DEPFILE ${image}.d COMMENT "Building kernel ${name}" VERBATIM
    COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DIMAGE=${image} -DSTRICT=${AK_STRICT}
            -DSCORE_MODS=${score_mods} -P ${PROJECT_SOURCE_DIR}/src/cuda/compile_kernel.cmake)
  set_property(GLOBAL APPEND PROPERTY ${table}_images ${image})
  set_property(GLOBAL APPEND_STRING PROPERTY ${table}_rows
    "VARIANT(${name}, ${job}, ${math}, ${qk_size}, ${v_size}, ${score_mods}, \"${image}\")\n")
endfunction()

# Writes TABLE.inc, for the C file that embeds the table's images.
function(list_variants table embedder)
  get_property(images GLOBAL PROPERTY ${table}_images)
  get_property(rows GLOBAL PROPERTY ${table}_rows)
  file(CONFIGURE OUTPUT ${kernel_dir}/${table}.inc CONTENT "${rows}")
  set_source_files_properties(${embedder} PROPERTIES OBJECT_DEPENDS "${images}")
endfunction()

# Declares JOB_<NAME>: a source under src/cuda, its target, and any macros that it needs.
function(ak_job job source target)
  list(TRANSFORM ARGN PREPEND -D)
  set_property(GLOBAL PROPERTY job_${job} ${PROJECT_SOURCE_DIR}/src/cuda/${source} ${target} ${ARGN})
  string(TOUPPER "JOB_${job},\n" constant)
  set_property(GLOBAL APPEND_STRING PROPERTY jobs "${constant}")
endfunction()

function(add_variant job math head_sizes score_mods)
  string(REPLACE "/" "v" name "${job}_${math}_d${head_sizes}")
  string(REGEX REPLACE "_(any|d0)" "" name ${name})
  if(score_mods STREQUAL 1)
    string(APPEND name _mods)
  elseif(score_mods)
    string(APPEND name _${score_mods})
    string(TOUPPER ONLY_${score_mods} score_mods)
  endif()
  if(head_sizes AND AK_KERNEL_FILTER AND NOT name MATCHES "${AK_KERNEL_FILTER}")
    return()
  endif()
  get_property(macros GLOBAL PROPERTY job_${job})
  list(POP_FRONT macros path target)
  compile_variant(variants ${name} ${path} ${target} ${job} ${math} ${head_sizes} ${score_mods}
                  ${macros})
endfunction()

# Compiles each of the leading jobs for every combination.
function(ak_variants)
  cmake_parse_arguments(arg "" "" "MATH;HEAD_SIZES;SCORE_MODS" ${ARGN})
  if(NOT DEFINED arg_MATH)
    set(arg_MATH any)
  endif()
  if(NOT DEFINED arg_HEAD_SIZES)
    set(arg_HEAD_SIZES 0)
  endif()
  if(NOT DEFINED arg_SCORE_MODS)
    set(arg_SCORE_MODS 0)
  endif()
  foreach(job IN LISTS arg_UNPARSED_ARGUMENTS)
    foreach(math IN LISTS arg_MATH)
      foreach(head_sizes IN LISTS arg_HEAD_SIZES)
        foreach(score_mods IN LISTS arg_SCORE_MODS)
          add_variant(${job} ${math} ${head_sizes} ${score_mods})
        endforeach()
      endforeach()
    endforeach()
  endforeach()
endfunction()

include(src/cuda/variants.cmake)
list_variants(variants src/cuda/runtime/kernels.c)
get_property(jobs GLOBAL PROPERTY jobs)
file(CONFIGURE OUTPUT ${kernel_dir}/jobs.inc CONTENT "${jobs}")

target_include_directories(attnkit_objects SYSTEM PUBLIC ${AK_CUDA_INCLUDE_DIR})
target_include_directories(attnkit_objects PUBLIC ${kernel_dir})
file(GLOB_RECURSE host_files CONFIGURE_DEPENDS src/cuda/*.c)
list(FILTER host_files EXCLUDE REGEX "/absent.c$")
target_sources(attnkit_objects PRIVATE ${host_files})
set(AK_HAS_CUDA ON)
