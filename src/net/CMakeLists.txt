add_library(ferry_net STATIC open.cpp)
target_sources(ferry_net PRIVATE choice.cpp choice_obstacles.cpp probe_files.cpp probe_host.cpp
  probe_interfaces.cpp probe_rdma.cpp probe_verbs.cpp)
target_link_libraries(ferry_net PUBLIC ferry_core ${CMAKE_DL_LIBS})
