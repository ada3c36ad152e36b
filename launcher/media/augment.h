// Random changes to images and clips. The key fixes them.
#pragma once

#include "launcher/config/media.pb.h"
#include "launcher/media/log_mel.h"
#include "launcher/media/picture.h"

namespace moiety {

// The result has the model's size, whatever the picture's.
Picture augmented(const Picture& picture, const config::Augment::Image& settings,
                  const config::Image& format, uint64_t key);

Spectrogram augmented(Spectrogram clip, const config::Augment::Audio& settings, int64_t max_frames,
                      uint64_t key);

}  // namespace moiety
