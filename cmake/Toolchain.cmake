# Languages, optimisation and warnings.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# An installed program keeps the MPI and CUDA that it was built with, whatever modules are loaded.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# Only kernels are hot. They ask for more, and the rest compiles faster.
set(CMAKE_CXX_FLAGS_RELEASE ${MOIETY_HOST_OPTIMIZATION})
# With Debian 12's compiler only: a warning that a later one learns must not stop a user's build.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>")
# On Arm the compiler would fuse products and sums, and a seed would give other weights than on x86.
# Its char would also be unsigned.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fsigned-char;-Wno-psabi>")
endif()

if(MOIETY_SANITIZE)
  # This builds as quickly as -O0, since there is less code to instrument, and runs much faster.
  # The usual build judges the warnings.
  set(CMAKE_CXX_FLAGS_RELEASE "-Og -g1 -fno-omit-frame-pointer -w")
  add_compile_options(-fsanitize=${MOIETY_SANITIZE} -fno-sanitize-recover=all)
  if(MOIETY_SANITIZE MATCHES address)
    # Checks written out at every access would double the build's time. So ASan's are calls, and
    # UBSan leaves out those on pointers, which the fuzzers keep.
    add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>
      -fno-sanitize=null,alignment,object-size,pointer-overflow,vptr)
  endif()
  add_link_options(-fsanitize=${MOIETY_SANITIZE})
  set(MOIETY_CUDA OFF)
endif()

if(MOIETY_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(MOIETY_CUDA AND CMAKE_CUDA_COMPILER)
  set(MOIETY_WITH_CUDA ON)
  set(wanted_architectures "$ENV{CUDAARCHS}")
  if(DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(wanted_architectures "${CMAKE_CUDA_ARCHITECTURES}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # CMake would make a PTX for each
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is from CUDA ${CMAKE_CUDA_COMPILER_VERSION}, and "
      "moiety needs 12.0 or later, for C++20. Remove the build folder and name another nvcc in "
      "CUDACXX, or build for the CPU with -DMOIETY_CUDA=OFF.")
  endif()
  include(cmake/CudaArchitectures.cmake)
  moiety_choose_architectures("${wanted_architectures}")
  # CMake 3.25.1 does not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O1")
else()
  set(MOIETY_WITH_CUDA OFF)
endif()
message(STATUS "CUDA back end: ${MOIETY_WITH_CUDA}")
