# The CUDA back end's host code, on a mock of eight GPUs. The static runtime accepts no driver but
# NVIDIA's, so the mock takes the place of both. dlopen finds a loaded library by its soname.
add_library(ferry_mock_cuda SHARED mock_driver.cpp mock_runtime.cpp)
add_library(ferry_mock_nvml SHARED mock_nvml.cpp)
set_target_properties(ferry_mock_cuda PROPERTIES OUTPUT_NAME cuda)
set_target_properties(ferry_mock_nvml PROPERTIES OUTPUT_NAME nvidia-ml)
set_target_properties(ferry_mock_cuda ferry_mock_nvml PROPERTIES SOVERSION 1 CXX_VISIBILITY_PRESET default)
target_include_directories(ferry_mock_cuda SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(ferry_mock_cuda PRIVATE ferry_options)
target_link_libraries(ferry_mock_nvml PUBLIC ferry_mock_cuda PRIVATE ferry_options)

# With its own architectures.cpp, so that the tests do not depend on this build's architectures.
ferry_add_tests(ferry_cuda_tests ferry_engine processes.cpp group_test.cpp device_test.cpp
  shared_memory_test.cpp sleep_test.cpp ${PROJECT_SOURCE_DIR}/src/cuda/architectures.cpp)
target_compile_definitions(ferry_cuda_tests PRIVATE FERRY_ARCHITECTURES="80-real,90,100-real,120-real")
target_link_libraries(ferry_cuda_tests PRIVATE ferry_mock_nvml)
target_link_options(ferry_cuda_tests PRIVATE LINKER:--no-as-needed)
# A call that the mock lacks is then an error of the linker's.
set_target_properties(ferry_cuda_tests PROPERTIES CUDA_RUNTIME_LIBRARY None)
