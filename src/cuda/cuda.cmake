# Compiles each kernel variant to a fat binary, and embeds them all behind the table of kernels.h.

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

# By folder. PTX serves the cards that come after the ones named here.
set(targets_ -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=[sm_90,compute_90])
set(targets_sm80 -gencode=arch=compute_80,code=[sm_80,sm_90,compute_80])
set(targets_sm90 -gencode=arch=compute_90a,code=sm_90a --use_fast_math) # all are 16-bit
set(targets_sm100 -gencode=arch=compute_100a,code=sm_100a --use_fast_math)
set(targets_jagged ${targets_}) # they start early, and compute_80 has no instruction to wait

set(kernel_dir ${CMAKE_CURRENT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${kernel_dir})
separate_arguments(extra_flags UNIX_COMMAND "${AK_NVCC_FLAGS}")

function(compile_variant table name path folder job math head_size general)
  string(TOUPPER "JOB_${job}" job)
  string(TOUPPER "MATH_${math}" math)
  set(image ${kernel_dir}/${name}.fatbin)
  # A precise division is a real call, which makes ptxas serialise every wgmma. Under _GNU_SOURCE,
  # which g++ defines, glibc 2.42 declares an rsqrt that clashes with CUDA's.
  set(command ${AK_NVCC} -fatbin ${targets_${folder}} --compress-mode=size -prec-div=false
      -U_GNU_SOURCE -D_DEFAULT_SOURCE
      -Xptxas=-v -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -DKERNEL_NAME=${name}
      -DMATH=${math} -DHEAD_SIZE=${head_size} -DGENERAL=${general} ${extra_flags}
      -MD -MF ${image}.d -o ${image} ${path})
  add_custom_command(OUTPUT ${image} DEPFILE ${image}.d COMMENT "Building kernel ${name}" VERBATIM
    COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${command}" -DIMAGE=${image} -DSTRICT=${AK_STRICT}
            -DGENERAL=${general} -P ${PROJECT_SOURCE_DIR}/src/cuda/compile_kernel.cmake)
  set_property(GLOBAL APPEND PROPERTY ${table}_images ${image})
  set_property(GLOBAL APPEND_STRING PROPERTY ${table}_rows
    "VARIANT(${name}, ${job}, ${math}, ${head_size}, ${general}, \"${image}\")\n")
endfunction()

# Writes TABLE.inc, for the C file that embeds the table's images.
function(list_variants table embedder)
  get_property(images GLOBAL PROPERTY ${table}_images)
  get_property(rows GLOBAL PROPERTY ${table}_rows)
  file(CONFIGURE OUTPUT ${kernel_dir}/${table}.inc CONTENT "${rows}")
  set_source_files_properties(${embedder} PROPERTIES OBJECT_DEPENDS "${images}")
endfunction()

function(add_variant source math head_size scores)
  string(REPLACE "/" "_" job ${source})
  string(REGEX REPLACE "_(any|d0|plain)" "" suffix "_${math}_d${head_size}_${scores}")
  set(name ${job}${suffix})
  if(head_size AND AK_KERNEL_FILTER AND NOT name MATCHES "${AK_KERNEL_FILTER}")
    return()
  endif()
  string(COMPARE EQUAL ${scores} general general)
  get_filename_component(folder ${source} DIRECTORY)
  compile_variant(variants ${name} ${PROJECT_SOURCE_DIR}/src/cuda/kernels/${source}.cu "${folder}"
                  ${job} ${math} ${head_size} ${general})
endfunction()

function(ak_kernel source)
  cmake_parse_arguments(arg "" "" "MATH;HEAD_SIZES;SCORES" ${ARGN})
  if(NOT arg_MATH)
    set(arg_MATH any)
  endif()
  if(NOT arg_HEAD_SIZES)
    set(arg_HEAD_SIZES 0)
  endif()
  if(NOT arg_SCORES)
    set(arg_SCORES plain)
  endif()
  foreach(math IN LISTS arg_MATH)
    foreach(head_size IN LISTS arg_HEAD_SIZES)
      foreach(scores IN LISTS arg_SCORES)
        add_variant(${source} ${math} ${head_size} ${scores})
      endforeach()
    endforeach()
  endforeach()
endfunction()

include(src/cuda/variants.cmake)
list_variants(variants src/cuda/kernels.c)

target_include_directories(attnkit_objects SYSTEM PUBLIC ${AK_CUDA_INCLUDE_DIR})
target_include_directories(attnkit_objects PRIVATE ${kernel_dir})
target_sources(attnkit_objects PRIVATE
  src/cuda/attention.c
  src/cuda/attention_backward.c
  src/cuda/backward_plan.c
  src/cuda/decode.c
  src/cuda/driver.c
  src/cuda/estimate.c
  src/cuda/faults.c
  src/cuda/jagged.c
  src/cuda/jagged_map.c
  src/cuda/jagged_plan.c
  src/cuda/jagged_product.c
  src/cuda/kernels.c
  src/cuda/key_parts.c
  src/cuda/merge.c
  src/cuda/plan.c
  src/cuda/pool.c
  src/cuda/short.c
  src/cuda/split_lse.c
  src/cuda/staging.c
  src/cuda/summed_gradients.c
  src/cuda/tensor_map.c
  src/cuda/tiles.c
  src/cuda/window.c)
set(AK_HAS_CUDA ON)
