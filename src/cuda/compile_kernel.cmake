# Runs nvcc for one variant, and keeps its resource report beside the image. ptxas mentions spills
# and serialised wgmma only in passing, so a strict build looks for them here. General variants
# trade a few spills for their run-time options.

execute_process(COMMAND ${COMMAND} RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
file(WRITE ${IMAGE}.log "${log}")

set(faults "warning|\\(C75[0-9][0-9]\\)")
if(NOT GENERAL)
  string(APPEND faults "|[1-9][0-9]* bytes spill")
endif()
if(failed OR (STRICT AND log MATCHES "${faults}"))
  file(REMOVE ${IMAGE})
  message("${log}")
  message(FATAL_ERROR "${IMAGE} did not compile cleanly")
elseif(log MATCHES "${faults}")
  message("${log}")
endif()
