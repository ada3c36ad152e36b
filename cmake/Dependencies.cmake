find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Protobuf REQUIRED)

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

# Compiles every .proto file below the current folder into `target`.
function(moiety_add_protos target)
  file(GLOB_RECURSE protos CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
  foreach(proto ${protos})
    string(REGEX REPLACE "\\.proto$" ".pb" stem ${PROJECT_BINARY_DIR}/generated/${proto})
    add_custom_command(
      OUTPUT ${stem}.cc ${stem}.h
      COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${PROJECT_BINARY_DIR}/generated
              ${PROJECT_SOURCE_DIR}/${proto}
      DEPENDS ${PROJECT_SOURCE_DIR}/${proto})
    target_sources(${target} PRIVATE ${stem}.cc)
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS "-w;-O0")
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()
