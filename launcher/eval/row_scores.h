// Each row's log-probability, as `eval --log-probabilities` writes it.
#pragma once

#include <filesystem>

#include "launcher/data/dataset.h"
#include "launcher/job/local_model.h"

namespace moiety {

class RowScores {
 public:
  // Refuses sources that are not made of rows, and a file that cannot or must not be written. All
  // ranks construct it together.
  RowScores(const Dataset& data, std::filesystem::path file, const World& world);

  // With the final states of some samples of a source.
  void add(const LocalModel& model, size_t source, const Batch& batch, const Tensor& states);
  // One line for each row, in the order of the sources and their files. All ranks call this
  // together.
  void write() const;

 private:
  struct Score {
    size_t source;
    int64_t sample;
    int64_t document;  // in the sample
    int64_t targets;
    double sum;
  };

  std::string lines_of(const std::vector<Score>& scores) const;

  const Dataset& data_;
  std::filesystem::path file_;
  const World& world_;
  std::vector<Score> own_;
};

}  // namespace moiety
