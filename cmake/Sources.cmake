# Adds the .cc files below the current folder to `target`, so new files and folders need no line here.
#   ONLY, EXCEPT  regular expressions for the start of a file's path from the current folder
#   UNITS         folders that compile together, as in "data|media". All others make one more unit
#
# Parsing library headers takes most of a file's time, so with MOIETY_UNITY each unit is one
# translation unit, and private names must differ within it.
function(moiety_add_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 option "" "ONLY;EXCEPT" UNITS)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
  list(FILTER sources INCLUDE REGEX "^(${option_ONLY})")
  if(option_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "^(${option_EXCEPT})")
  endif()
  target_sources(${target} PRIVATE ${sources})

  set_target_properties(${target} PROPERTIES UNITY_BUILD ${MOIETY_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    set(group rest)
    foreach(unit ${option_UNITS})
      if(source MATCHES "^(${unit})/")
        string(REGEX MATCH "^[^|]+" group ${unit})
      endif()
    endforeach()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
