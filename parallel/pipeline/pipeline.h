#pragma once

#include "parallel/comm/collectives.h"
#include "parallel/options.h"
#include "runtime/autograd/tape.h"

namespace moiety {

// What a pipeline needs of a model. A boundary is the tensors that pass from one chunk to the next.
struct PipelineWork {
  int64_t micro_batches;
  std::function<std::vector<Tensor>(int64_t micro_batch)> new_boundary;
  // Without stages: before each micro-batch, while nothing is in flight. With them, only once.
  std::function<void()> at_rest;
  // The first chunk has no inputs. The last has no outputs, and leaves its losses on the tape.
  std::function<std::vector<Var>(Tape&, int64_t micro_batch, int chunk,
                                 const std::vector<Var>& inputs)>
      forward;
  Tape::GradientReady ready;  // for the last micro-batch
};

// Forward and backward over all micro-batches, on one stage or several. All ranks call this
// together.
void run_pipeline(Communicator& communicator, const Mesh& mesh, const ExecutionOptions& options,
                  const PipelineWork& work);

// For a pass that goes through the stages by itself, with one tape on each rank. Each is the
// other's gradient, and compute waits for both.
void send_to_stage(Tape& tape, Communicator& communicator, const Mesh& mesh, int stage,
                   const std::vector<Var>& values);
std::vector<Var> receive_from_stage(Tape& tape, Communicator& communicator, const Mesh& mesh,
                                    int stage, const std::vector<Tensor>& room);

}  // namespace moiety
