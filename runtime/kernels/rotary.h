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

  template <class T>
  struct Pair {
    T first, second;
  };

  MOIETY_SHARED int64_t half() const { return rotated.size() / 2; }
  MOIETY_SHARED bool rotates_all() const { return rotated.size() == head_size; }

  // A lane or a vector takes both columns of its pairs.
  MOIETY_SHARED Runs pairs(bool aligned) const {
    return {half(), aligned && are_aligned(table, weight, stride, rotated.begin), heads_in_group,
            head_size};
  }

  // `group` may be null.
  MOIETY_SHARED auto read_pairs(const auto& held, const auto* group) const {
    const auto from = [&](int64_t column) {
      return held.read(group == nullptr ? nullptr : group + column);
    };
    return Pair<decltype(from(0))>{from(rotated.begin), from(rotated.begin + half())};
  }

  MOIETY_SHARED void store_pairs(auto at, auto* group, const auto& pair) const {
    at.store(group + rotated.begin, pair.first);
    at.store(group + rotated.begin + half(), pair.second);
  }

  // Gives rotate(at, first, second). `direction` is 1, or -1 for the transpose.
  MOIETY_SHARED auto rotation(const auto& held, int64_t token, float direction) const {
    const float* angles = table.fp32_row(positions[token]);
    const auto cosines = held.read_common(angles);
    const auto sines = held.read_common(angles + half());
    return [=](auto at, auto first, auto second) {
      const auto cosine = cosines(at);
      const auto sine = sines(at) * direction;
      return Pair<decltype(first)>{first * cosine - second * sine, second * cosine + first * sine};
    };
  }

  // Calls body(passes, first column) for the columns before the rotated ones, and those after.
  // Pairs are held in registers only if those columns can be left alone.
  template <class Team, class Held, class Body>
  MOIETY_SHARED void each_unrotated(const Team& team, const Held& /*pairs*/,
                                    const Body& body) const {
    if constexpr (!Held::kInRegisters) {
      for (int side = 0; side < 2; ++side) {
        const Range rest = side == 0 ? Range{0, rotated.begin} : Range{rotated.end, head_size};
        if (rest.size() > 0)
          body(Rereading<Team>{team, {rest.size(), false, heads_in_group, head_size}}, rest.begin);
      }
    }
  }
};

// One team for each group of each token. Without a norm, `out` may be `in`, and the other direction
// gives the gradient.
struct NormAndRotate {
  Matrix in, out;
  HeadGroups heads;
  float direction = 1;

  MOIETY_SHARED Runs runs() const {
    const bool only_pairs = heads.rotates_all() || in.data == out.data;
    return heads.pairs(only_pairs && are_aligned(in, out));
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const RunPlace place(index, heads.groups, heads.stride);
    const auto* group = place.in(team, in);
    auto* y = place.in(team, out);
    const bool normed = heads.weight != nullptr;
    team.hold(runs(), [&](const auto& held) {
      const auto x = heads.read_pairs(held, group);
      const auto weight = heads.read_pairs(held, heads.weight);
      const auto rotate = heads.rotation(held, place.row, direction);
      float scale = 1;
      if (normed) {
        float squares = held.sum(
            [&](auto at) { return x.first(at) * x.first(at) + x.second(at) * x.second(at); });
        heads.each_unrotated(team, held, [&](const auto& rest, int64_t first) {
          squares +=
              rest.sum([&](auto at) { return at.load(group + first) * at.load(group + first); });
        });
        scale = inverse_rms(squares, heads.width, heads.epsilon);
      }
      const auto scaled = [&](auto at, const auto& input, const auto& factor) {
        return normed ? input(at) * (factor(at) * scale) : input(at);
      };
      held.each([&](auto at) {
        heads.store_pairs(
            at, y,
            rotate(at, scaled(at, x.first, weight.first), scaled(at, x.second, weight.second)));
      });
      if (y == group) return;
      heads.each_unrotated(team, held, [&](const auto& rest, int64_t first) {
        const auto factor = rest.read(normed ? heads.weight + first : nullptr);
        rest.each(
            [&](auto at) { at.store(y + first, scaled(at, rest.read(group + first), factor)); });
      });
    });
  }
};

// For normed heads whose columns are all rotated. Turns `gradient` from the output's into the
// input's, in place.
struct NormAndRotateBackward {
  Matrix in, gradient, dweight_parts;
  HeadGroups heads;
  int64_t count;  // groups over all tokens
  int64_t in_part;

  MOIETY_SHARED Runs runs() const { return heads.pairs(are_aligned(in, gradient, dweight_parts)); }

  MOIETY_SHARED void operator()(const auto& team, int64_t part) const {
    float* sums = dweight_parts.fp32_row(part);
    team.hold(runs(), [&](const auto& held) {
      const auto weight = heads.read_pairs(held, heads.weight);
      auto first_sums = held.total(sums);
      auto second_sums = held.total(sums + heads.half());
      const int64_t end = smaller(count, (part + 1) * in_part);
      for (int64_t index = part * in_part; index < end; ++index) {
        const RunPlace place(index, heads.groups, heads.stride);
        auto* dgroup = place.in(team, gradient);
        const auto x = heads.read_pairs(held, place.in(team, in));
        const auto dy = heads.read_pairs(held, dgroup);
        const auto rotate = heads.rotation(held, place.row, -1);
        const TwoSums totals = held.sums(
            [&](auto at) {
              const auto back = rotate(at, dy.first(at), dy.second(at));
              return back.first * weight.first(at) * x.first(at) +
                     back.second * weight.second(at) * x.second(at);
            },
            [&](auto at) { return x.first(at) * x.first(at) + x.second(at) * x.second(at); });
        const RmsGradient norm(totals, heads.width, heads.epsilon);
        held.each([&](auto at) {
          auto back = rotate(at, dy.first(at), dy.second(at));
          back.first = norm.of(at, back.first, x.first(at), weight.first(at), first_sums);
          back.second = norm.of(at, back.second, x.second(at), weight.second(at), second_sums);
          heads.store_pairs(at, dgroup, back);
        });
      }
      first_sums.finish();
      second_sums.finish();
    });
  }
};

// Of a row's first `rotated` columns, puts the even ones before the odd ones, or undoes that.
struct Unpair {
  Matrix in, out;
  int64_t rotated, width;
  bool undoes;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    team.each_index(width, [&](int64_t column) {
      const int64_t moved = column < rotated ? column / 2 + column % 2 * (rotated / 2) : column;
      team.row(out, row)[undoes ? column : moved] = team.row(in, row)[undoes ? moved : column];
    });
  }
};

}  // namespace moiety::kernels
