enable_language(C)
find_package(Threads REQUIRED)

add_executable(ferry_c99_test c99_test.c)
set_target_properties(ferry_c99_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(ferry_c99_test PRIVATE -Wall -Wextra -Wstrict-prototypes -pedantic-errors -Werror)
target_compile_definitions(ferry_c99_test PRIVATE EXPECTED_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferry_c99_test PRIVATE ferry ferry_options)
add_test(NAME c99 COMMAND ferry_c99_test)

# The test below builds the examples as a user does. These targets only let the linter see them.
add_executable(ferry_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/moe_layer.cpp)
target_link_libraries(ferry_example PRIVATE ferry ferry_options Threads::Threads)
add_executable(ferry_c_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/c/moe_layer.c)
target_link_libraries(ferry_c_example PRIVATE ferry)

# Likewise: scripts/fuzz builds this, with clang.
add_library(ferry_fuzzer OBJECT EXCLUDE_FROM_ALL ../fuzz/wire_fuzzer.cpp)
target_link_libraries(ferry_fuzzer PRIVATE ferry_internal)

add_test(NAME package COMMAND ${CMAKE_COMMAND}
  -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DSANITIZE=${FERRY_SANITIZE}
  -DGENERATOR=${CMAKE_GENERATOR} -DCOMPILER=${CMAKE_CXX_COMPILER} -DC_COMPILER=${CMAKE_C_COMPILER}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)

find_package(GTest CONFIG)
if(NOT GTest_FOUND)
  set(missing "GoogleTest is missing, so the native unit tests are skipped. Install it (on Debian \
and Ubuntu, libgtest-dev and libgmock-dev).")
  message(WARNING "${missing}")
  add_test(NAME unit-tests-need-GoogleTest COMMAND ${CMAKE_COMMAND} -E echo "${missing}")
  set_tests_properties(unit-tests-need-GoogleTest PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
  return()
endif()

include(GoogleTest)
function(ferry_add_tests name library)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE ${library} ferry_options GTest::gmock_main Threads::Threads)
  # Optimising GoogleTest's macros would take far longer than running them does.
  target_compile_options(${name} PRIVATE -O0)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300)
endfunction()

# These see only what a user does: the headers and the shared library.
ferry_add_tests(ferry_api_tests ferry
  abi_test.cpp allocator_failure_test.cpp cpp_api_test.cpp layer_test.cpp misuse_test.cpp)
ferry_add_tests(ferry_engine_tests ferry_engine
  fd_exchange_test.cpp heap_test.cpp lone_test.cpp masks_test.cpp pull_test.cpp rows_test.cpp
  trace_test.cpp)
if(FERRY_WITH_CUDA)
  add_subdirectory(cuda)
endif()
add_subdirectory(link)
add_subdirectory(net)
add_subdirectory(../rdma rdma)
