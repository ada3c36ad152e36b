add_library(moiety_launcher STATIC)
moiety_add_folders(moiety_launcher checkpoint config data hf job media train)
find_package(ZLIB REQUIRED)
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time ZLIB::ZLIB)
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_protos(moiety_launcher)

if(MOIETY_SANITIZE)
  return()  # those builds are for the tests of ops, streams and ranks
endif()
moiety_add_folders(moiety_launcher commands diagnose generate plan report)
add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
