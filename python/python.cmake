# The extension, and an importable copy of the package in <build>/python.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(*u.find_spec('tvm_ffi').submodule_search_locations)"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(package ${CMAKE_BINARY_DIR}/python/attnkit)
add_library(attnkit_extension MODULE
  python/extension/binding.c python/extension/module.c python/extension/operations.c
  python/extension/routes.c python/extension/torch.c python/extension/views.c)
target_compile_definitions(attnkit_extension PRIVATE
  Py_LIMITED_API=0x030A0000 NVCC_VERSION="${AK_NVCC_VERSION}")
target_include_directories(attnkit_extension SYSTEM PRIVATE ${tvm_ffi}/include) # for dlpack.h
target_link_libraries(attnkit_extension PRIVATE attnkit_objects Python::Module)
set_target_properties(attnkit_extension PROPERTIES
  OUTPUT_NAME _C PREFIX "" SUFFIX .abi3.so LIBRARY_OUTPUT_DIRECTORY ${package})
install(TARGETS attnkit_extension DESTINATION attnkit COMPONENT python EXCLUDE_FROM_ALL)

add_custom_target(attnkit_python ALL
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${CMAKE_CURRENT_LIST_DIR}/attnkit ${package})
add_dependencies(attnkit_python attnkit_extension)
