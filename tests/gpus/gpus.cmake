# Tests for the cards that the machine lacks: see fake_device.h.

foreach(math f16 bf16)
  foreach(head_size 64 128)
    if(NOT AK_KERNEL_FILTER OR "sm100_forward_${math}_d${head_size}" MATCHES "${AK_KERNEL_FILTER}")
      compile_variant(emulators emulator_${math}_d${head_size} ${CMAKE_CURRENT_LIST_DIR}/emulator.cu
                      sm90 sm100_forward ${math} ${head_size} 0)
    endif()
  endforeach()
endforeach()
list_variants(emulators gpus/fake_device.c)

target_sources(attnkit_tests PRIVATE gpus/choices.c gpus/images.c gpus/plans.c gpus/fake_device.c
               gpus/mutations.c)
foreach(function ak_check_cluster ak_find_gpu ak_launch ak_on_gpu ak_open_fault_record
                 gpu_major_version)
  target_link_options(attnkit_tests PRIVATE LINKER:--wrap=${function})
endforeach()
