#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace moiety {

// A sequence of any length in at most `limit` parts, which is even. Each part is the merger of the
// same number of neighbours, but for the last.
template <class Part>
class Thinned {
 public:
  explicit Thinned(size_t limit) : limit_(limit) {}

  void add(const Part& item) {
    if (items_++ % width_ != 0) {
      parts_.back().merge(item);
      return;
    }
    if (parts_.size() == limit_) halve();
    parts_.push_back(item);
  }

  const std::vector<Part>& parts() const { return parts_; }
  int64_t width() const { return width_; }

 private:
  void halve() {
    for (size_t pair = 0; pair < limit_ / 2; ++pair) {
      Part merged = std::move(parts_[2 * pair]);
      merged.merge(parts_[2 * pair + 1]);
      parts_[pair] = std::move(merged);
    }
    parts_.resize(limit_ / 2);
    width_ *= 2;
  }

  size_t limit_;
  int64_t width_ = 1;
  int64_t items_ = 0;
  std::vector<Part> parts_;
};

}  // namespace moiety
