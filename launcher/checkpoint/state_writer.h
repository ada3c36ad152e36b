#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>

#include "launcher/checkpoint/checkpoint.h"

namespace moiety {

// Writes the slices that this rank owns into files that all ranks share. It does not communicate.
class StateWriter {
 public:
  // This rank's part of the checksums, and how many bytes they cover.
  struct Written {
    std::vector<checkpoint::File> files;
    int64_t bytes = 0;
  };

  explicit StateWriter(const ShardedOptimizer& optimizer)
      : optimizer_(optimizer), rank_(optimizer.experts().communicator().world().rank()) {}

  int64_t bytes_to_save() const;

  // Both refuse to write a value that is not finite, and sync the files.
  Written write(const std::filesystem::path& folder);
  // Copies the state to host memory, and returns the writing of that copy, for any thread. It must
  // have ended before the next call.
  std::function<Written()> copy(const std::filesystem::path& folder);

  // Touches the copy's pages on another thread, so that the first copy is as quick as later ones.
  void prepare_to_copy();

 private:
  struct Layout {
    StoredTensors tensors;
    std::string header;
    int64_t bytes = 0;
  };
  class PartFile;

  void lay_out();
  // This rank's slices of a part, by their places in its file.
  std::map<int64_t, Tensor> by_offset(size_t part) const;
  void reserve(int64_t bytes);

  const ShardedOptimizer& optimizer_;
  int rank_;
  std::vector<std::string> parts_ = optimizer_.saved_parts();
  std::vector<Layout> layouts_{parts_.size()};
  // Kept between saves, since fresh pages cost more than the copy does.
  std::shared_ptr<char> copy_;
  int64_t copy_bytes_ = 0;
  std::future<void> touching_;
};

}  // namespace moiety
