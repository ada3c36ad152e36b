add_library(moiety_launcher STATIC)
moiety_add_folders(moiety_launcher checkpoint config data hf job media train)
find_package(Eigen3 REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
# The static library's tar reader needs nothing else, but the shared one loads 30 MiB of ICU.
moiety_find_library(LibArchive archive.h "libarchive.a;archive")
moiety_find_library(Exif libexif/exif-data.h exif)
moiety_find_library(SndFile sndfile.h sndfile)
moiety_find_library(Soxr soxr.h soxr)
moiety_find_library(TurboJPEG turbojpeg.h turbojpeg)
moiety_find_library(Zimg zimg.h zimg)
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time
  Eigen3::Eigen Exif LibArchive PNG::PNG SndFile Soxr TurboJPEG Zimg ZLIB::ZLIB)
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_protos(moiety_launcher)

if(MOIETY_SANITIZE)
  return()  # those builds are for the tests of ops, streams and ranks
endif()
moiety_add_folders(moiety_launcher commands diagnose generate plan report)
add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
