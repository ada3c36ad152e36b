#pragma once

#include <array>

#include "launcher/config/data.pb.h"
#include "model/batch.h"

namespace moiety {

// Which media a row has.
struct RowKind {
  static constexpr int kCount = 4;

  int number = 0;  // 1 for images, plus 2 for audio

  // Of anything with a `modality`.
  static RowKind of(const auto& media) {
    RowKind kind;
    for (const auto& item : media) kind.number |= item.modality == Modality::kImage ? 1 : 2;
    return kind;
  }

  // A row is of text only if it has no media.
  bool is(Modality modality) const {
    return modality == Modality::kText ? number == 0 : (number & static_cast<int>(modality)) != 0;
  }

  double weight_in(const config::ModalityWeights& weights) const {
    return std::array{weights.text(), weights.image(), weights.audio(),
                      (weights.image() + weights.audio()) / 2}
        .at(number);
  }
};

}  // namespace moiety
