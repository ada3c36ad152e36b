# With a conda environment's compiler, its headers must win over any that the system has too.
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
# Since 22.0 protobuf needs parts of Abseil, which only its own package knows. Debian 12 has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()

# Declares the imported target `name` for a library that ships no usable CMake package.
function(moiety_find_library name header library)
  find_path(${name}_INCLUDE_DIR ${header} HINTS ${ARGN} PATH_SUFFIXES include REQUIRED)
  find_library(${name}_LIBRARY ${library} HINTS ${ARGN} PATH_SUFFIXES lib64 lib REQUIRED)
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
  include(${CMAKE_CURRENT_LIST_DIR}/GpuLibraries.cmake)
endif()

# Compiles every .proto file below the current folder into `target`, as one unit.
function(moiety_add_protos target)
  file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  set(headers "")
  set(bodies "")
  foreach(proto ${protos})
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${generated}/${proto})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated}
              ${PROJECT_SOURCE_DIR}/${proto}
      DEPENDS ${PROJECT_SOURCE_DIR}/${proto})
    target_sources(${target} PRIVATE ${stem}.h)
    # Every generated file has private arrays of these two names.
    string(MAKE_C_IDENTIFIER ${proto} name)
    string(APPEND headers "#include \"${stem}.h\"\n")
    string(APPEND bodies "#define schemas schemas_${name}\n"
      "#define file_default_instances instances_${name}\n#include \"${stem}.cc\"\n"
      "#undef schemas\n#undef file_default_instances\n")
  endforeach()
  set(unit ${generated}/${target}_messages.cc)
  file(CONFIGURE OUTPUT ${unit} CONTENT "${headers}${bodies}")
  target_sources(${target} PRIVATE ${unit})
  set_source_files_properties(${unit} PROPERTIES COMPILE_OPTIONS "-w;-O0")
  target_include_directories(${target} SYSTEM PUBLIC ${generated})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()
