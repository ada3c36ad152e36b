// Which Hugging Face tensor holds which elements of our parameters. The modules say what parameters
// there are, and a table of names says where a family keeps them.
#pragma once

#include "model/config/architecture.pb.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

enum class HfLayout : uint8_t {
  kPlain,
  kTransposed,  // each matrix of a stack
  kEitherWay,   // transposed unless the file has it in our shape
  kDepthwise,   // transposed, with an axis of 1 between the two: [channels, 1, taps]
  kKernel,      // of a convolution: there the channels come before the taps, and here after
  kLine,        // positions in time, of which the file may have more
  kGrid,        // a class token's position and then a square of them, of any side in the file
};

// A row of the table. Both names of a layer's parameter leave out the layer's prefix.
struct HfName {
  // A glob of our parameters' names. With ":q", the tensor holds only that part of a fused one.
  std::string ours;
  // "*" is "weight" or "bias". "#" is an expert's number; without it, the experts are stacked in
  // one tensor. Empty if the family has no such tensor, so that the parameter starts fresh.
  std::string theirs = {};
  Shape shape = {};  // if it is not ours. A -1 takes what is left, as in PyTorch's reshape.
  HfLayout layout = HfLayout::kPlain;
  // Where a row of ours is, if the rows are in another order. Both count from the start of the part
  // if `ours` names one.
  int64_t (*row_there)(const config::Model&, int64_t row) = nullptr;
};

// A tensor, and where in it some elements of ours lie.
struct HfTensor {
  // Elements of ours that are consecutive in this tensor too, from `first` on.
  struct Run {
    Range elements;
    int64_t first;
  };

  std::string name;  // empty if they start fresh
  Shape shape;       // before any transposing, which `first` and the runs leave out too
  Range ours;
  int64_t first = 0;  // the element of this tensor at which they start
  HfLayout layout = HfLayout::kPlain;
  std::vector<int64_t> rows_there = {};  // for each of our rows, if they are in another order

  Shape stored_shape() const;
  bool is_transposed() const {
    return layout == HfLayout::kTransposed || layout == HfLayout::kDepthwise;
  }
  bool is_rearranged() const { return is_transposed() || !rows_there.empty(); }
  // Of those of our `elements` that it holds.
  std::vector<Run> runs(Range elements) const;
};

// One part of a parameter, and of one expert if the parameter has experts.
struct HfPiece {
  std::string key;
  Shape key_shape;
  int32_t expert;
  // One for each row of the table that matches. Loading takes any, and export writes the first.
  std::vector<HfTensor> tensors = {};
  bool is_placeholder = false;  // the family always has it, but this model does not: zeros will do
  int mtp_layer = -1;           // from 0, if it is of multi-token prediction
};

struct HfNames {
  const char* layers;  // what comes before a layer's number
  std::vector<HfName> rows;

  // Fails if the table has no row for a part of the parameter.
  std::vector<HfPiece> pieces_of(const Parameter& parameter, const config::Model& model) const;
};

}  // namespace moiety
