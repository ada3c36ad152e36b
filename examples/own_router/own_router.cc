// An expert-parallel layer whose router is a small network learns to tell letters apart.
#include <cstdio>

#include "parallel/comm/mpi_communicator.h"
#include "parallel/experts/dispatch.h"
#include "parallel/sharding/sharded_optimizer.h"
#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"
#include "runtime/ops/route.h"

int main() {
  using namespace moiety;
  const MpiSession session;
  const World world;
  cpu::CpuDevice device;
  MpiCommunicator link(world, device);
  ExpertGroup group(link, ExpertLayout(std::vector(world.size(), 0), /*experts=*/8, 0, 0),
                    ExecutionOptions());
  ParameterStore store(device, DType::kF32);
  const auto matrix = [&](const char* name, int64_t outputs, int64_t inputs) -> Parameter& {
    return store.declare({name, {outputs, inputs}, /*deviation=*/0.2F});
  };
  const Parameter &letters = matrix("letters", 26, 16), &head = matrix("head", 26, 16);
  const Parameter &hidden = matrix("hidden", 2 * 24L, 16), &scores = matrix("scores", 8, 24);
  Parameter &up = matrix("experts.up", 2 * 32L, 16), &down = matrix("experts.down", 16, 32);
  const int layer = group.add_layer(up, down);  // each rank holds only some of these experts
  store.allocate(/*with_gradients=*/true);
  for (const Slice& slice : store.value_slices()) initialize(slice, /*seed=*/1);
  ShardedOptimizer optimizer(store, group);
  std::vector<int32_t> own;  // this rank's share of the batch
  for (int letter = world.rank(); letter < 26; letter += world.size()) own.push_back(letter);
  const Tensor ids = Tensor::from_host(device, own);
  for (int step = 1; step <= 60; ++step) {
    store.request(store.all().size(), store.all().size());  // the weights that others updated
    Tape tape;
    const Var x = ops::embed(tape, ids, letters);
    const Var features = ops::swiglu(tape, ops::linear(tape, x, hidden));  // the router
    const ops::Routing routing = ops::route(tape, ops::linear(tape, features, scores), {.k = 2});
    SavedRouting choices{routing.choices, {}};  // any int32 [tokens, k] would do
    Dispatch dispatch(tape, group, layer, x, routing.gates, choices);
    dispatch.run_experts();
    const LossTerm mean{Tensor::zeros(device, DType::kF64, {1}), 1.0 / 26};
    ops::head_cross_entropy(tape, dispatch.mixed_outputs(), head, ids, mean);
    tape.backward();
    optimizer.reducer().finish();
    optimizer.update({step, /*learning_rate=*/0.02, 0.9, 0.95, 1e-8});
    std::vector<double> loss = mean.total.to_host<double>();
    world.sum(loss, "the loss");
    if (world.leads() && step % 10 == 1) printf("step %d loss %.4f\n", step, loss[0]);
  }
}
