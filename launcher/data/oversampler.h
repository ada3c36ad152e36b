#pragma once

#include <vector>

#include "launcher/data/row_kind.h"

namespace moiety {

// Fills each pass over a source with rows in proportion to their weights. A pass is as long as the
// source, and has each row its due number of times, rounded up or down at random.
class Oversampler {
 public:
  struct Row {
    RowKind kind;
    int32_t label;  // -1 if it has none
  };

  Oversampler() = default;
  Oversampler(const config::Oversampling& settings, const std::vector<Row>& rows);

  static bool reads_labels(const config::Oversampling& settings) {
    return settings.balance_labels() > 0 || !settings.labels().empty();
  }

  bool draws_nothing() const { return !ends_.empty() && ends_.back() == 0; }
  // The row at this place in the pass with this key.
  int64_t row_at(int64_t place, uint64_t pass_key) const;

 private:
  std::vector<double> ends_;  // the running sum of the weights; empty if all are 1
};

}  // namespace moiety
