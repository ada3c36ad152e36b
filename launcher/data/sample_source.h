#pragma once

#include <memory>
#include <string>

#include "launcher/config/config.pb.h"
#include "model/batch.h"

namespace moiety {

// One entry of data.train or data.validation, as numbered samples. Several threads may read it at
// once.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t samples() const = 0;
  virtual bool is_text() const = 0;
  // It changes if the tokens do, but not if their files move.
  virtual std::string fingerprint() const = 0;
  virtual void append(int64_t sample, Batch& batch) const = 0;
};

// Opens the files and checks the start of each. The result has at least one sample.
std::unique_ptr<SampleSource> open_source(const config::Source& settings, const config::Run& run);

}  // namespace moiety
