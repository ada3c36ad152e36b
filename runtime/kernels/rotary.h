#pragma once

#include "runtime/kernels/norm.h"

namespace moiety::kernels {

// A token's heads as `groups` runs of `width` columns, `stride` apart. A group is normalised as one
// and holds one or more heads. The first half of a head's rotated columns pairs with the second.
struct HeadGroups {
  const int32_t* positions;
  Matrix table;         // for each position, a cosine for each pair and then the sines
  const float* weight;  // of the norm; may be null
  int64_t groups, width, stride, head_size, heads_in_group;
  Range rotated;  // within a head
  float epsilon;

  // `direction` is 1, or -1 for the transpose. `factor(at, column)` scales the input first.
  template <class Team, class T, class Factor>
  MOIETY_SHARED void rotate(const Team& team, int64_t token, const T* x, T* y, float direction,
                            const Factor& factor) const {
    const int64_t half = rotated.size() / 2;
    const float* cosines = table.fp32_row(positions[token]);
    team.split(heads_in_group, half, [&](const auto& part, int64_t index) {
      const int64_t head = rotated.begin + index * head_size;
      part.each(half, [&](auto at) {
        const auto cosine = at.load(cosines);
        const auto sine = at.load(cosines + half) * direction;
        const auto first = at.load(x + head) * factor(at, head);
        const auto second = at.load(x + head + half) * factor(at, head + half);
        at.store(y + head, first * cosine - second * sine);
        at.store(y + head + half, second * cosine + first * sine);
      });
    });
  }
};

// One team for each group of each token.
struct NormAndRotate {
  Matrix in, out;
  HeadGroups heads;

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t token = index / heads.groups;
    const int64_t offset = index % heads.groups * heads.stride;
    const auto* x = team.row(in, token) + offset;
    const bool normed = heads.weight != nullptr;
    const float scale = normed ? inverse_rms(team, heads.width, x, heads.epsilon) : 1.0F;
    const auto factor = [&](auto at, int64_t column) {
      return normed ? at.load(heads.weight + column) * scale : at.fill(1);
    };
    auto* y = team.row(out, token) + offset;
    heads.rotate(team, token, x, y, 1, factor);
    if (heads.rotated.size() == heads.head_size) return;
    const auto only_norm = [&](int64_t first, int64_t count) {
      team.each(count,
                [&](auto at) { at.store(y + first, at.load(x + first) * factor(at, first)); });
    };
    for (int64_t head = 0; head < heads.width; head += heads.head_size) {
      only_norm(head, heads.rotated.begin);
      only_norm(head + heads.rotated.end, heads.head_size - heads.rotated.end);
    }
  }
};

// Turns `gradient` from the output's into the input's, in place.
struct NormAndRotateBackward {
  Matrix in, gradient, dweight_parts;
  HeadGroups heads;
  int64_t count;  // groups over all tokens

  MOIETY_SHARED void operator()(const auto& team, int64_t part) const {
    const bool normed = heads.weight != nullptr;
    float* dweight = normed ? dweight_parts.fp32_row(part) : nullptr;
    if (normed) team.each(heads.width, [&](auto at) { at.store(dweight, at.fill(0)); });
    const int64_t end = smaller(count, (part + 1) * kNormRowsPerTeam);
    for (int64_t index = part * kNormRowsPerTeam; index < end; ++index) {
      const int64_t token = index / heads.groups;
      const int64_t offset = index % heads.groups * heads.stride;
      auto* dy = team.row(gradient, token) + offset;
      heads.rotate(team, token, dy, dy, -1, [](auto at, int64_t) { return at.fill(1); });
      if (!normed) continue;
      team.sync();
      rms_norm_gradient(team, heads.width, team.row(in, token) + offset, dy, decltype(dy){},
                        heads.weight, heads.epsilon, dy, dweight);
    }
  }
};

}  // namespace moiety::kernels
