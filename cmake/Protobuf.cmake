# Since 22.0 protobuf needs parts of Abseil, which only its own package knows. Debian 12 has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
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
