# libferry with intranode kernels that wait as if for NVLink. With the same name, LD_PRELOAD makes
# it stand in.
add_library(ferry_link_model SHARED EXCLUDE_FROM_ALL model.cu $<TARGET_OBJECTS:ferry>)
# This folder's cuda/link_hooks.cuh comes before the empty one.
target_include_directories(ferry_link_model BEFORE PRIVATE .)
target_link_libraries(ferry_link_model PRIVATE ferry_engine)
target_compile_options(ferry_link_model PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--fmad=false>")
# model.cu's definitions come before the archive's, so they are the ones that are kept.
target_link_options(ferry_link_model PRIVATE
  LINKER:--exclude-libs,ALL LINKER:--no-undefined LINKER:--allow-multiple-definition)
set_target_properties(ferry_link_model PROPERTIES
  OUTPUT_NAME ferry UNITY_BUILD OFF CUDA_ARCHITECTURES 90-real)
