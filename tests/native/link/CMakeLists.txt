# Between nodes without UCX, so that the sanitizers see both ends of every message.
ferry_add_tests(ferry_link_tests ferry_engine internode_test.cpp ordered_link_test.cpp job.cpp
  planted_test.cpp topology_test.cpp trip.cpp unruly_link.cpp)
# Within a shared unit, GCC objects to its members of types without linkage.
set_source_files_properties(unruly_link.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
