// An expert-parallel layer whose router is a small network learns to tell letters apart.
#include <cstdio>

#include "parallel/comm/mpi_communicator.h"
#include "parallel/experts/dispatch.h"
#include "parallel/sharding/sharded_optimizer.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"
#include "runtime/ops/route.h"
#include "runtime/optim/adamw.h"

int main() {
  using namespace moiety;
  const MpiSession session;
  const World world;
  cpu::CpuDevice device;
  MpiCommunicator link(world, device);
  ParameterStore store(device, DType::kF32);
  const auto matrix = [&](const char* name, const Shape& shape, int32_t experts = 0) -> Parameter& {
    return store.declare({.name = name, .shape = shape, .deviation = 0.2F, .placement = {experts}});
  };
  const Parameter &letters = matrix("letters", {26, 16}), &head = matrix("head", {26, 16});
  const Parameter &hidden = matrix("hidden", {48, 16}), &scores = matrix("scores", {8, 24});
  const ops::ExpertWeights experts{&matrix("experts.up", {64, 16}, 8),
                                   &matrix("experts.down", {16, 32}, 8)};
  // Each rank holds only some of the 8 experts.
  ExpertGroup group(link, store, ExpertLayout(std::vector(world.size(), 0), 8, 0, 0));
  store.allocate(/*with_gradients=*/true);
  for (const Slice& slice : store.value_slices()) initialize(slice, /*seed=*/1);
  const AdamW adamw(0.9, 0.95, 1e-8);
  ShardedOptimizer optimizer(group, adamw);
  std::vector<int32_t> own;  // this rank's share of the batch
  for (int letter = world.rank(); letter < 26; letter += world.size()) own.push_back(letter);
  const Tensor ids = Tensor::from_host(device, own);
  for (int step = 1; step <= 60; ++step) {
    Tape tape;
    const Var x = ops::embed(tape, ids, letters);
    const Var features = ops::swiglu(tape, ops::linear(tape, x, hidden));  // the router
    const ops::Routing routing = ops::route(tape, ops::linear(tape, features, scores), {.k = 2});
    Dispatch dispatch(tape, group, experts, x, routing.choices, routing.gates);  // or any others
    const LossTerm mean{Tensor::zeros(device, DType::kF64, {1}), 1.0 / 26};
    ops::head_cross_entropy(tape, dispatch.mixed_outputs(), head, ids, mean);
    tape.backward();

    optimizer.update({step, /*learning_rate=*/0.02});
    std::vector<double> loss = mean.total.to_host<double>();
    world.sum(loss, "the loss");
    if (world.leads() && step % 10 == 1) printf("step %d loss %.4f\n", step, loss[0]);
  }
}
