add_library(moiety_launcher STATIC)
moiety_add_folders(moiety_launcher checkpoint commands config data diagnose generate hf job train)
find_package(ZLIB REQUIRED)
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time ZLIB::ZLIB)
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_protos(moiety_launcher)

add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
