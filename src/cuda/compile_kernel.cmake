# Runs nvcc for one variant, and keeps its resource report beside the image. ptxas mentions spills
# and serialised wgmma only in passing, so a strict build looks for them here.

execute_process(COMMAND ${COMMAND} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
file(WRITE ${IMAGE}.log "${log}")

set(faults "warning|\\(C75[0-9][0-9]\\)")
# Variants with score mods trade spills for their run-time options. The sm80 family fills all 255
# registers on two architectures, where a few values from outside the loop do not fit. So do the
# jagged kernels, those that split lse, float32's serving, that of 8-bit caches with three CTAs to an
# SM, the warps that widen 8-bit caches and the sliced forward's producer, within their own limits.
set(full "sm80_|serve_f32|serve_(e4m3|int8)_f16_d64|sm90_(8_bit|sliced_forward)_|jagged_|window_split_|split_")
if(NOT SCORE_MODS AND IMAGE MATCHES "/(${full})[^/]*$")
  string(APPEND faults "|[1-9][0-9][0-9]+ bytes spill stores")
elseif(NOT SCORE_MODS AND NOT IMAGE MATCHES "/emulator_[^/]*$")
  string(APPEND faults "|[1-9][0-9]* bytes spill")
endif()
if(failed OR (STRICT AND log MATCHES "${faults}"))
  file(REMOVE ${IMAGE})
  message("${log}")
  message(FATAL_ERROR "${IMAGE} did not compile cleanly")
elseif(log MATCHES "${faults}")
  message("${log}")
endif()
