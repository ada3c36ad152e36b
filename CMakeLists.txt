cmake_minimum_required(VERSION 3.25)
project(moiety VERSION 0.1.0 LANGUAGES C CXX)

option(MOIETY_CUDA "Build the CUDA back end if nvcc is found" ON)
option(MOIETY_TESTS "Build the tests" OFF)
set(MOIETY_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(runtime)
add_subdirectory(parallel)
add_subdirectory(model)
add_subdirectory(launcher)
if(MOIETY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
