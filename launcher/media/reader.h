#pragma once

#include <functional>
#include <mutex>
#include <unordered_map>
#include <variant>

#include "launcher/media/augment.h"
#include "launcher/media/media_file.h"
#include "model/config/media_shape.h"

namespace moiety {

// Turns files into what a model reads. Errors name the file, and only a fault of the file itself is
// an InputError. Several threads may use it at once.
class MediaReader {
 public:
  MediaReader(config::Model model, config::Media settings, config::Augment augment = {});

  const config::Model& model() const { return model_; }

  // The item's rows count from 0. With a key, it is augmented.
  MediaItem read(const MediaFile& file, std::optional<uint64_t> key = std::nullopt) const;
  // Refuses a file that is missing, empty or too large, without reading it.
  void check_present(const MediaFile& file) const;
  void with_bytes(const MediaFile& file, const std::function<void(std::string_view)>& use) const;
  // Refuses a file of a modality that the model does not take.
  void check_modality(const MediaFile& file) const;

 private:
  using Decoded = std::variant<Picture, Spectrogram>;

  void check_size(const MediaFile& file, int64_t bytes) const;
  Picture decode_picture(std::string_view bytes, bool for_cropping) const;
  Spectrogram decode_clip(std::string_view bytes) const;
  std::shared_ptr<const Decoded> decoded(const MediaFile& file, bool for_cropping) const;

  config::Model model_;
  config::Media settings_;
  config::Augment augment_;
  LogMel log_mel_;

  // Nothing is evicted: passes come in random order, so no item is likelier than another.
  mutable std::mutex cache_mutex_;
  mutable std::unordered_map<std::string, std::shared_ptr<const Decoded>> cache_;
  mutable int64_t cache_room_;
};

}  // namespace moiety
