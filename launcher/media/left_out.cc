// Stands in for the code that needs the media libraries, in a build with MOIETY_MEDIA=OFF.
#include "launcher/media/reader.h"

namespace moiety {

LogMel::LogMel(const config::Audio& format)
    : hop_(format.hop()), max_frames_(format.max_frames()) {}

MediaReader::MediaReader(config::Model model, config::Media /*settings*/,
                         config::Augment /*augment*/)
    : model_(std::move(model)), log_mel_(model_.audio()), cache_room_(0) {
  if (takes_media(model_)) check_modality({});
}

void MediaReader::check_modality(const MediaFile& /*file*/) const {
  refuse("this build reads no images or audio. Build again with tools/setup -DMOIETY_MEDIA=ON");
}

MediaItem MediaReader::read(const MediaFile& file, std::optional<uint64_t> /*key*/) const {
  check_modality(file);
  return {};
}

void MediaReader::check_present(const MediaFile& file) const { check_modality(file); }

void MediaReader::with_bytes(const MediaFile& file,
                             const std::function<void(std::string_view)>& /*use*/) const {
  check_modality(file);
}

}  // namespace moiety
