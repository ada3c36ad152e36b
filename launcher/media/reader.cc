#include "launcher/media/reader.h"

#include <algorithm>
#include <cmath>

#include "launcher/media/disk_file.h"
#include "launcher/media/sound.h"
#include "model/config/attention.h"

namespace moiety {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// Where a decoder shrinks an image, it stays this many times as large as it will be.
constexpr int64_t kSpareDetail = 4;
// A crop is taken from at most this many times the model's size.
constexpr double kLargestCropSource = 4;
constexpr int64_t kCacheEntryBytes = 512;

int64_t held_bytes(const Picture& picture) { return std::ssize(picture) * picture.front().bytes(); }
int64_t held_bytes(const Spectrogram& clip) { return clip.frames.bytes(); }

}  // namespace

MediaReader::MediaReader(config::Model model, config::Media settings, config::Augment augment)
    : model_(std::move(model)),
      settings_(std::move(settings)),
      augment_(std::move(augment)),
      log_mel_(model_.audio()),
      cache_room_(settings_.cache_mib() * kMebibyte) {}

void MediaReader::check_modality(const MediaFile& file) const {
  if (MediaShape(model_, file.modality).enabled()) return;
  const char* kind = name_of(file.modality);
  refuse(file.name, ": the model takes no ", kind, " files, since model.", kind, ".fusion is OFF");
}

void MediaReader::check_size(const MediaFile& file, int64_t bytes) const {
  if (bytes == 0) refuse(file.name, " is empty");
  if (bytes > settings_.max_file_mib() * kMebibyte) {
    refuse(file.name, " has ", bytes,
           " bytes, more than data.media.max_file_mib=", settings_.max_file_mib());
  }
}

void MediaReader::check_present(const MediaFile& file) const {
  check_size(file, file.bytes ? std::ssize(*file.bytes) : DiskFile(file.name).size());
}

void MediaReader::with_bytes(const MediaFile& file,
                             const std::function<void(std::string_view)>& use) const {
  std::optional<DiskFile> stored;
  check_size(file, file.bytes ? std::ssize(*file.bytes) : stored.emplace(file.name).size());
  const std::string copy = stored ? stored->read() : "";
  try {
    use(file.bytes.value_or(copy));
  } catch (const InputError& error) {
    refuse(file.name, ": ", error.what());
  }
}

Picture MediaReader::decode_picture(std::string_view bytes, bool for_cropping) const {
  const int64_t size = model_.image().size();
  const double zoom =
      for_cropping ? std::min(kLargestCropSource, 1 / std::sqrt(augment_.image().crop())) : 1;
  const int64_t wanted = std::lround(zoom * static_cast<double>(size));
  const int64_t uncut = std::lround(static_cast<double>(wanted) / model_.image().central_share());
  const Raster raster = decode_image(bytes, {settings_.max_megapixels(), kSpareDetail * uncut});
  return fit_picture(raster, model_.image(),
                     std::clamp(smaller(raster.width, raster.height), size, wanted));
}

Spectrogram MediaReader::decode_clip(std::string_view bytes) const {
  const config::Audio& format = model_.audio();
  const Sound sound = decode_sound(bytes, format.rate(), log_mel_.most_samples());
  if (sound.goes_on && !settings_.cut_long_clips()) {
    refuse("it is longer than the ", static_cast<double>(log_mel_.most_samples()) / format.rate(),
           " s of model.audio.max_frames=", format.max_frames(),
           ". Raise that, or set data.media.cut_long_clips=true");
  }
  return log_mel_.of(sound.samples);
}

std::shared_ptr<const MediaReader::Decoded> MediaReader::decoded(const MediaFile& file,
                                                                 bool for_cropping) const {
  // Members of archives may share a name, but not an address.
  const void* address = file.bytes ? file.bytes->data() : nullptr;
  const std::string key = concat(name_of(file.modality), for_cropping, address, " ", file.name);
  {
    const std::lock_guard lock(cache_mutex_);
    if (const auto kept = cache_.find(key); kept != cache_.end()) return kept->second;
  }
  std::shared_ptr<const Decoded> result;
  with_bytes(file, [&](std::string_view bytes) {
    result = file.modality == Modality::kImage
                 ? std::make_shared<Decoded>(decode_picture(bytes, for_cropping))
                 : std::make_shared<Decoded>(decode_clip(bytes));
  });
  const int64_t size =
      kCacheEntryBytes + std::visit([](const auto& item) { return held_bytes(item); }, *result);
  const std::lock_guard lock(cache_mutex_);
  if (size <= cache_room_ && cache_.emplace(key, result).second) cache_room_ -= size;
  return result;
}

MediaItem MediaReader::read(const MediaFile& file, std::optional<uint64_t> key) const {
  check_modality(file);
  const auto source = decoded(file, key.has_value());
  MediaItem item;
  item.modality = file.modality;
  item.augmented =
      key && !(file.modality == Modality::kImage ? has_only_defaults(augment_.image())
                                                 : has_only_defaults(augment_.audio()));
  std::vector<float> values;
  if (const auto* picture = std::get_if<Picture>(source.get())) {
    const config::Image& format = model_.image();
    values = normalized_pixels(key ? augmented(*picture, augment_.image(), format, *key) : *picture,
                               format);
  } else {
    const config::Audio& format = model_.audio();
    Spectrogram clip = std::get<Spectrogram>(*source);
    if (key) clip = augmented(std::move(clip), augment_.audio(), format.max_frames(), *key);
    item.sounding_frames = clip.sounding;
    values = clip.first_frames(format.pad() ? format.max_frames() : clip.sounding);
  }
  item.values = std::make_shared<std::vector<float>>(std::move(values));
  item.rows = {0, MediaShape(model_, file.modality).rows(item.sounding_frames)};
  return item;
}

}  // namespace moiety
