add_library(moiety_launcher STATIC)
set(left_out media/left_out)
if(NOT MOIETY_MEDIA)
  set(left_out "media/[^l]|media/log_mel")
endif()
# The stand-in wraps a call from commands/ into doctor/, so those two must be in different units.
moiety_add_sources(moiety_launcher EXCEPT "main.cc|${left_out}" UNITS
  "data|media"
  "commands|bench|generate|plan|report"
  "train|diagnostics|eval|losses|metrics|step|stop")
find_package(ZLIB REQUIRED)
# The static library's tar reader needs nothing else, but the shared one loads 30 MiB of ICU.
moiety_find_library(LibArchive archive.h "libarchive.a;archive")
moiety_find_library(Deflate libdeflate.h deflate)
target_link_libraries(moiety_launcher PUBLIC moiety_model absl::time Deflate LibArchive ZLIB::ZLIB)
if(MOIETY_MEDIA)
  find_package(Eigen3 REQUIRED)
  find_package(JPEG REQUIRED)
  find_package(PNG REQUIRED)
  moiety_find_library(Exif libexif/exif-data.h exif)
  moiety_find_library(Mpg123 mpg123.h mpg123)
  moiety_find_library(SndFile sndfile.h sndfile)
  moiety_find_library(Soxr soxr.h soxr)
  moiety_find_library(WebP webp/decode.h webp)
  moiety_find_library(WebPDemux webp/demux.h webpdemux)
  moiety_find_library(Zimg zimg.h zimg)
  target_link_libraries(moiety_launcher PUBLIC
    Eigen3::Eigen Exif JPEG::JPEG Mpg123 PNG::PNG SndFile Soxr WebP WebPDemux Zimg)
endif()
target_compile_definitions(moiety_launcher PUBLIC MOIETY_VERSION="${PROJECT_VERSION}")
moiety_add_protos(moiety_launcher)

include(report/page/Embed.cmake)
add_executable(moiety main.cc)
target_link_libraries(moiety PRIVATE moiety_launcher)
