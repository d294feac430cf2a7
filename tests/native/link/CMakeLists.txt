# Between nodes without UCX, so that the sanitizers see both ends of every message.
ferry_add_tests(ferry_link_tests ferry_engine internode_test.cpp ordered_link_test.cpp job.cpp
  fault_injection_test.cpp topology_test.cpp round_trip.cpp reordering_link.cpp)
# In a unity build, GCC objects to its members of types without linkage.
set_source_files_properties(reordering_link.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
