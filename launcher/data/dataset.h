#pragma once

#include <vector>

#include "launcher/config/config.pb.h"
#include "launcher/data/token_source.h"
#include "model/batch.h"
#include "runtime/core/portable.h"

namespace moiety {

// Sources cut into samples. With S the sequence length, sample i of a source is its tokens i·S to
// i·S + S, both included.
class Dataset {
 public:
  using Sources = google::protobuf::RepeatedPtrField<config::Source>;

  // Opens the files and checks the start of each.
  Dataset(const Sources& sources, const config::Run& run);

  int64_t samples() const;
  bool has_text() const;
  // One line for each source. It changes if the source's tokens do, but not if its file moves.
  std::vector<std::string> fingerprints() const;

  // Samples of the endless training order.
  Batch training_batch(Range numbers) const;
  // Samples of one pass over all sources in turn.
  Batch sequential_batch(Range numbers) const;

 private:
  int64_t samples_in(size_t source) const { return (sources_[source]->size() - 1) / length_; }
  void append(size_t source, int64_t sample, Batch& batch) const;

  std::vector<std::unique_ptr<TokenSource>> sources_;
  std::vector<double> weights_;
  int64_t length_;
  int32_t vocabulary_;
  bool shuffle_;
  uint64_t seed_;
};

}  // namespace moiety
