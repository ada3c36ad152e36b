# Joins the report's page, style and scripts into one C++ string, in report_page.inc.
block()
  set(scripts format scales view frame line_chart heat_map cards metrics experts diagnostics tables
    plot main)
  list(TRANSFORM scripts APPEND .js)
  foreach(name page.html page.css ${scripts})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/${name})
    file(READ ${CMAKE_CURRENT_LIST_DIR}/${name} text)
    string(REGEX REPLACE ".*\\." "" kind ${name})
    string(APPEND ${kind} "${text}")
  endforeach()
  string(CONFIGURE "${html}" page @ONLY)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/report_page.inc
    CONTENT "R\"page(@page@)page\"\n" @ONLY)
endblock()
