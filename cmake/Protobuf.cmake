# Since 22.0 protobuf needs parts of Abseil, which only its own package knows. Debian 12 has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()

# Writes a source file that includes the generated code of all `stems`. Each has private arrays of
# the same two names.
function(moiety_join_messages unit stems)
  set(headers "")
  set(bodies "")
  foreach(stem ${stems})
    string(MAKE_C_IDENTIFIER ${stem} name)
    string(APPEND headers "#include \"${stem}.h\"\n")
    string(APPEND bodies "#define schemas schemas_${name}\n"
      "#define file_default_instances instances_${name}\n#include \"${stem}.cc\"\n"
      "#undef schemas\n#undef file_default_instances\n")
  endforeach()
  file(CONFIGURE OUTPUT ${unit} CONTENT "${headers}${bodies}")
endfunction()

# Compiles every .proto file below the current folder into `target`.
function(moiety_add_protos target)
  file(GLOB_RECURSE stems CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
  list(TRANSFORM stems REPLACE "\\.proto$" .pb)
  set(generated ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${generated})
  set(units "")
  foreach(stem ${stems})
    string(REGEX REPLACE "\\.pb$" .proto proto ${PROJECT_SOURCE_DIR}/${stem})
    add_custom_command(
      OUTPUT ${generated}/${stem}.cc ${generated}/${stem}.h
      COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR} --cpp_out ${generated} ${proto}
      DEPENDS ${proto})
    target_sources(${target} PRIVATE ${generated}/${stem}.h)
    list(APPEND units ${generated}/${stem}.cc)
  endforeach()
  # One unit compiles much faster, but later versions keep adding private names that would clash.
  if(Protobuf_VERSION VERSION_LESS 4)
    set(units ${generated}/${target}_messages.cc)
    moiety_join_messages(${units} "${stems}")
  endif()
  target_sources(${target} PRIVATE ${units})
  set_source_files_properties(${units} PROPERTIES COMPILE_OPTIONS "-w;-Og")
  target_include_directories(${target} SYSTEM PUBLIC ${generated})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()
