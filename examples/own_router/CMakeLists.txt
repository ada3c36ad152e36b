cmake_minimum_required(VERSION 3.25)
project(own_router CXX)

find_package(moiety 0.1 REQUIRED)
add_executable(own_router own_router.cc)
target_link_libraries(own_router PRIVATE moiety::parallel)
