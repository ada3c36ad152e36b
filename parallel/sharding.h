// Who updates what. Every trained element has one owner among the ranks that hold it: the owner
// sums its gradient, keeps its optimizer state and sends the new value to the others.
#pragma once

#include <memory>
#include <vector>

#include "parallel/placement.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

struct Shard {
  const Parameter* parameter;
  Range elements;  // of this rank's tensor
  int owner;
  std::shared_ptr<const std::vector<int>> holders;  // in order, this rank among them

  bool replicated() const { return holders->size() > 1; }
};

// Shards that travel together. All ranks have the same list of buckets, each with the shards
// that it holds.
struct Bucket {
  std::vector<const Parameter*> parameters;
  std::vector<Shard> shards;
};

// In the order of the parameters. It needs no memory to have been allocated.
std::vector<Bucket> make_buckets(const ParameterStore& store, const Placement& placement, int rank,
                                 int ranks);

}  // namespace moiety
