cmake_minimum_required(VERSION 3.25)
project(ferry_example LANGUAGES C)

find_package(ferry 0.1 REQUIRED) # Or any later 0.x.

add_executable(moe_layer moe_layer.c)
target_link_libraries(moe_layer PRIVATE ferry::ferry)
