add_library(moiety_launcher STATIC)
moiety_add_folders(moiety_launcher checkpoint config data hf job media train)
find_package(LibArchive REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
moiety_find_library(SndFile sndfile.h sndfile)
moiety_find_library(Soxr soxr.h soxr)
moiety_find_library(TurboJPEG turbojpeg.h turbojpeg)
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time
  LibArchive::LibArchive PNG::PNG SndFile Soxr TurboJPEG ZLIB::ZLIB)
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_protos(moiety_launcher)

if(MOIETY_SANITIZE)
  return()  # those builds are for the tests of ops, streams and ranks
endif()
moiety_add_folders(moiety_launcher commands diagnose generate plan report)
add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
