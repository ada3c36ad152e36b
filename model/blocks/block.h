#pragma once

#include "model/blocks/spec.h"

namespace moiety {

// h + f(norm(h)), or one of the other placements of the norm.
class Sublayer {
 public:
  Sublayer(const SublayerSpec& spec, int layer, const Scope& scope);

  void forward(Tape& tape, const Pass& pass, ResidualStream& hidden) const;
  Cost cost(const Workload& work) const;
  const Module& module() const { return *module_; }

 private:
  SublayerSpec spec_;
  uint64_t dropout_site_;
  std::optional<Norm> norm_, output_norm_;
  const Parameter* layer_scale_ = nullptr;
  Parameter* scale_ = nullptr;
  std::unique_ptr<Module> module_;
};

// A transformer layer, of the decoder or of an encoder.
class Block {
 public:
  Block(BlockSpec spec, int layer, const Scope& scope);
  // Adds a sublayer without dropout, before the one at `place`.
  void insert(int place, const SublayerSpec& spec, const Scope& scope);

  void forward(Tape& tape, const Pass& pass, ResidualStream& hidden) const;
  Cost cost(const Workload& work) const;

  const BlockSpec& spec() const { return spec_; }
  const std::deque<Sublayer>& sublayers() const { return sublayers_; }
  int unit() const { return unit_; }

 private:
  BlockSpec spec_;
  std::string name_;
  int unit_;
  std::deque<Sublayer> sublayers_;
};

// Of the blocks that are among the units: of none, of the first, of the first two, and so on. Equal
// ones are asked once, since planning asks hundreds of times.
std::vector<Cost> costs_so_far(const std::deque<Block>& blocks, const Workload& work, Range units);
inline Cost cost_of(const std::deque<Block>& blocks, const Workload& work) {
  return costs_so_far(blocks, work, {0, INT_MAX}).back();
}

}  // namespace moiety
