# Tests for the cards that the machine lacks: see pose.h.

foreach(math f16 bf16)
  foreach(head_size 64 128)
    if(NOT AK_KERNEL_FILTER OR "sm100_forward_${math}_d${head_size}" MATCHES "${AK_KERNEL_FILTER}")
      compile_variant(stand_ins stand_in_${math}_d${head_size} ${CMAKE_CURRENT_LIST_DIR}/stand_in.cu
                      sm90 sm100_forward ${math} ${head_size} 0)
    endif()
  endforeach()
endforeach()
list_variants(stand_ins cards/pose.c)

target_sources(attnkit_tests PRIVATE cards/choices.c cards/images.c cards/plans.c cards/pose.c
               cards/spoiled.c)
foreach(function ak_check_cluster ak_find_gpu ak_launch ak_on_gpu ak_open_fault_record
                 gpu_major_version)
  target_link_options(attnkit_tests PRIVATE LINKER:--wrap=${function})
endforeach()
