#pragma once

#include <memory>
#include <optional>
#include <string>

#include "launcher/config/config.pb.h"
#include "launcher/data/findings.h"
#include "model/batch.h"
#include "model/config/media_shape.h"
#include "runtime/base/error.h"

namespace moiety {

struct Preparation;
class RowFile;

struct RowPlace {
  const RowFile* file;
  int64_t place;
};

// What fixes the random choices about a training sample.
struct DrawKeys {
  uint64_t pass;  // the same throughout a pass over the source
  uint64_t draw;  // new each time that a sample is drawn
};

// A row whose media cannot be used. The message leaves out the row's name, which is slow to find.
class UnusableRow : public InputError {
 public:
  using InputError::InputError;
};

struct Skip {
  int64_t number;  // of the sample
  std::string cause;
};

// How much a source holds. Each figure is 0 if the source does not know it.
struct SourceSize {
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t longest = 0;  // the data.sequence_length that its longest row needs

  SourceSize operator+(const SourceSize& other) const {
    return {rows + other.rows, tokens + other.tokens, targets + other.targets,
            larger(longest, other.longest)};
  }
};

// One entry of data.train or data.validation, as numbered samples. Several threads may read it at
// once.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t samples() const = 0;
  virtual SourceSize extent() const = 0;
  virtual bool is_text() const = 0;
  virtual bool has_media() const { return false; }
  virtual ItemCounts most_items() const { return {}; }
  bool has_pairs() const { return most_items().sides == 2; }
  // The rows that a sample is made of, in its order. Empty unless they have answers or media.
  virtual std::vector<RowPlace> rows_in(int64_t /*index*/) const { return {}; }
  // It changes if the tokens do, but not if their files move.
  virtual std::string fingerprint() const = 0;
  // The same for where documents start, if that counts and is not in the tokens.
  virtual uint64_t document_fingerprint() const { return 0; }
  // One sequence. Without keys it is as the file has it, for validation. A source that may throw
  // UnusableRow also overrides `sample_name` and `repeats_row`.
  virtual Batch sample(int64_t index, const std::optional<DrawKeys>& keys) const = 0;
  virtual std::string sample_name(int64_t /*index*/,
                                  const std::optional<DrawKeys>& /*keys*/) const {
    return "";
  }
  // Whether oversampling gives the same row to an earlier index of this pass.
  virtual bool repeats_row(int64_t /*index*/, const DrawKeys& /*keys*/) const { return false; }
};

// Opens the files and checks the start of each. The result has at least one sample.
std::unique_ptr<SampleSource> open_source(const config::Source& settings, const config::Run& run,
                                          const Preparation& preparation, Findings& findings);

}  // namespace moiety
