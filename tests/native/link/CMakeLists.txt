# Between nodes without UCX, so that the sanitizers see both ends of every message.
ferry_add_tests(ferry_link_tests ferry_engine unruly_link.cpp)

# These share most of their templates, and compile several times faster as one unit. A file with
# options of its own would be left out of it, so -O0 comes from a library, after ferry_options' -O1.
target_sources(ferry_link_tests PRIVATE
  across_test.cpp channels_test.cpp job.cpp planted_test.cpp topology_test.cpp trip.cpp)
set_target_properties(ferry_link_tests PROPERTIES UNITY_BUILD ON)
add_library(ferry_unoptimised INTERFACE)
target_compile_options(ferry_unoptimised INTERFACE -O0)
target_link_libraries(ferry_link_tests PRIVATE ferry_unoptimised)
