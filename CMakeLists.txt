cmake_minimum_required(VERSION 3.25)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ferry VERSION ${version} LANGUAGES CXX)

set(FERRY_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
set(FERRY_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")
option(FERRY_PYTHON "Build the Python module" OFF)
option(FERRY_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(cmake/Options.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(src)
if(FERRY_PYTHON)
  add_subdirectory(python/binding)
endif()
