add_library(ferry_net STATIC open.cpp)
target_link_libraries(ferry_net PUBLIC ferry_core ${CMAKE_DL_LIBS})
