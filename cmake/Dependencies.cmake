# What the runtime and parallel libraries link. The installed CMake package reads this file too.

# With a conda environment's compiler, its headers must win over any that the system has as well.
string(FIND ${CMAKE_CXX_COMPILER} "$ENV{CONDA_PREFIX}/" compiler_in_conda)
if(DEFINED ENV{CONDA_PREFIX} AND compiler_in_conda EQUAL 0)
  list(APPEND CMAKE_PREFIX_PATH $ENV{CONDA_PREFIX})
endif()

find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)

# Declares the imported target `name` for a library that ships no usable CMake package.
function(moiety_find_library name header library)
  if(TARGET ${name})
    return()
  endif()
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${ARGN} PATH_SUFFIXES include)
  find_library(${name}_LIBRARY NAMES ${library} NAMES_PER_DIR
    HINTS ${ARGN} PATH_SUFFIXES lib64 lib)
  if(NOT ${name}_INCLUDE_DIR OR NOT ${name}_LIBRARY)
    message(FATAL_ERROR "${name} was not found (${header} and its library). "
      "docs/install.md says how to get it or where to name it, and how to build without CUDA.")
  endif()
  add_library(${name} UNKNOWN IMPORTED)
  set_target_properties(${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

# Debian's CMake package for oneDNN would also demand OpenCL's headers.
moiety_find_library(oneDNN oneapi/dnnl/dnnl.h dnnl)
moiety_find_library(xxHash xxhash.h xxhash)

if(MOIETY_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  moiety_find_library(NCCL nccl.h nccl $ENV{NCCL_HOME} ${CUDAToolkit_LIBRARY_DIR}/..)
endif()
