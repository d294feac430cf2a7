# Everything below the C API, as objects, so that unit tests can link to it too.
add_library(ferry_internal INTERFACE)
target_include_directories(ferry_internal INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ferry_internal INTERFACE ferry_options)

find_package(Threads REQUIRED)
add_library(ferry_core STATIC core/forks.cpp core/segment.cpp core/system.cpp core/tensor.cpp)
target_link_libraries(ferry_core PUBLIC ferry_internal Threads::Threads)

add_subdirectory(net)

add_library(ferry_engine STATIC
  cpu/cta.cpp
  cpu/device.cpp
  cpu/wait_queue.cpp
  cpu/workers.cpp
  cuda/architectures.cpp
  cuda/nvlink.cpp
  engine/bootstrap/links.cpp
  engine/bootstrap/node.cpp
  engine/bootstrap/node_memory.cpp
  engine/bootstrap/paths.cpp
  engine/communicator.cpp
  engine/gemm/portable.cpp
  engine/group/call_tracker.cpp
  engine/group/cta_budget.cpp
  engine/group/environment.cpp
  engine/group/fd_exchange.cpp
  engine/group/masks.cpp
  engine/group/placement.cpp
  engine/group/rank_info.cpp
  engine/group/settings.cpp
  engine/group/status_page.cpp
  engine/group/topology.cpp
  engine/group/watchdog.cpp
  engine/heap.cpp
  engine/launch/cpu.cpp
  engine/ops/arguments.cpp
  engine/ops/combine.cpp
  engine/ops/dispatch.cpp
  engine/ops/fault_text.cpp
  engine/ops/layer.cpp
  engine/ops/layer_arguments.cpp
  engine/ops/local.cpp
  engine/ops/masking.cpp
  engine/ops/outputs.cpp
  engine/ops/schedule.cpp
  engine/ops/sequencer.cpp
  engine/ops/sleep.cpp
  engine/ops/signals.cpp
  engine/ops/tiling.cpp
  engine/proxy/cpu_binding.cpp
  engine/proxy/inbox.cpp
  engine/proxy/network.cpp
  engine/proxy/ordered_link.cpp
  engine/proxy/proxy.cpp
  engine/proxy/trial.cpp
  engine/trace/description.cpp
  engine/trace/file.cpp
  engine/trace/labels.cpp
  engine/trace/nvtx_range.cpp
  engine/trace/ring.cpp
  engine/trace/tracer.cpp
  engine/trace/writer.cpp)
target_link_libraries(ferry_engine PUBLIC ferry_core ferry_net)

function(ferry_add_row_kernels name symbol)
  add_library(ferry_rows_${name} OBJECT cpu/rows.cpp)
  target_link_libraries(ferry_rows_${name} PRIVATE ferry_internal)
  target_compile_definitions(ferry_rows_${name} PRIVATE
    FERRY_ROW_KERNELS=${symbol} FERRY_ROW_KERNELS_NAME="${name}")
  target_compile_options(ferry_rows_${name} PRIVATE ${ARGN})
  target_sources(ferry_engine PRIVATE $<TARGET_OBJECTS:ferry_rows_${name}>)
endfunction()
ferry_add_row_kernels(portable kPortable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  ferry_add_row_kernels(avx2 kAvx2 -mavx2)
  ferry_add_row_kernels(avx512 kAvx512 -mavx512bw)
endif()

set_source_files_properties(cpu/rows.cpp engine/launch/cpu.cpp engine/communicator.cpp
  engine/trace/nvtx_range.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(cuda/architectures.cpp
  PROPERTIES COMPILE_DEFINITIONS FERRY_ARCHITECTURES="${FERRY_BUILT_ARCHITECTURES}")
if(FERRY_SANITIZE)
  set_source_files_properties(cpu/rows.cpp cpu/cta.cpp engine/launch/cpu.cpp engine/gemm/portable.cpp
                              PROPERTIES COMPILE_OPTIONS -O1)
endif()

if(FERRY_WITH_CUDA)
  set(cuda_sources
    cuda/device.cpp
    cuda/driver.cpp
    cuda/memory.cpp
    engine/launch/cuda.cu
    engine/launch/kernels_internode.cu
    engine/launch/kernels_internode_masks.cu
    engine/launch/kernels_fingerprints.cu
    engine/launch/kernels_local.cu
    engine/launch/kernels_intranode_masks.cu
    engine/launch/kernels_signals.cu
    engine/launch/kernels_intranode.cu)
  target_sources(ferry_engine PRIVATE ${cuda_sources})
  set_source_files_properties(${cuda_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  # By file, so that a compiler cache serves the others to builds with and without CUDA alike.
  set_source_files_properties(engine/communicator.cpp engine/trace/nvtx_range.cpp
                              PROPERTIES COMPILE_DEFINITIONS FERRY_WITH_CUDA)
  list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
  set_source_files_properties(cuda/device.cpp cuda/driver.cpp cuda/memory.cpp engine/trace/nvtx_range.cpp
                              PROPERTIES COMPILE_OPTIONS "${cuda_headers}")
  set(cuda_flags --expt-relaxed-constexpr --fmad=false --threads=0)
  target_compile_options(ferry_engine PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endif()

# The fused layer's kernels, which only Hopper can run. wgmma needs its callers inlined.
if(FERRY_WITH_CUDA AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4)
  set_source_files_properties(engine/launch/cuda.cu PROPERTIES COMPILE_DEFINITIONS FERRY_WITH_WGMMA)
  add_library(ferry_hopper OBJECT engine/gemm/hopper.cu engine/launch/kernels_overlap.cu)
  target_link_libraries(ferry_hopper PRIVATE ferry_internal)
  target_compile_options(ferry_hopper PRIVATE ${cuda_flags} -gencode=arch=compute_90a,code=sm_90a)
  set_target_properties(ferry_hopper PROPERTIES
    CUDA_ARCHITECTURES OFF UNITY_BUILD OFF FERRY_ALWAYS_OPTIMIZE ON)
  target_sources(ferry_engine PRIVATE $<TARGET_OBJECTS:ferry_hopper>)
endif()

add_library(ferry SHARED api/ferry.cpp api/probe.cpp api/probe_answers.cpp cuda/probe.cpp)
add_library(ferry::ferry ALIAS ferry)
if(FERRY_WITH_CUDA)
  set_source_files_properties(api/probe.cpp PROPERTIES
    COMPILE_DEFINITIONS FERRY_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
endif()
target_link_libraries(ferry PRIVATE ferry_engine)
target_compile_definitions(ferry PRIVATE FERRY_VERSION="${PROJECT_VERSION}")
target_include_directories(ferry PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The CUDA runtime inside must not stand in for the one that a framework brings.
target_link_options(ferry PRIVATE LINKER:--exclude-libs,ALL)
if(NOT FERRY_SANITIZE)
  target_link_options(ferry PRIVATE LINKER:--no-undefined)
endif()
if(NOT FERRY_PYTHON) # A wheel cannot hold the links that a versioned name needs.
  set_target_properties(ferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
