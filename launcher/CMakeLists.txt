file(GLOB sources CONFIGURE_DEPENDS */*.cc)
add_library(moiety_launcher STATIC ${sources})
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time)
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_proto(moiety_launcher launcher/config/config.proto)
moiety_add_proto(moiety_launcher launcher/checkpoint/manifest.proto)

add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
