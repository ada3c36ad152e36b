#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "launcher/bench/benchmarks.h"
#include "launcher/config/schema.h"
#include "launcher/doctor/random_tensor.h"
#include "launcher/job/reserve_memory.h"
#include "model/blocks/spec.h"
#include "model/config/architecture.h"

namespace moiety {
namespace {

std::vector<LayerShape> usual_shapes(const Device& device) {
  if (device.tiling().small_tasks) {
    return {{2048, 256, 64, 64, 8}, {2048, 256, 256, 16, 2}, {2048, 512, 256, 32, 4}};
  }
  // Those of SonicMoE's chart.
  return {{24576, 1536, 256, 128, 8}, {24576, 1536, 1024, 32, 2}, {32768, 4096, 1024, 128, 8}};
}

config::Model layer_architecture(const config::Run& run, const LayerShape& shape) {
  config::Model model;
  model.set_width(shape.width);
  model.mutable_attention()->set_head_size(2);  // unused, but it suits any width
  model.mutable_experts()->set_count(shape.experts);
  model.mutable_experts()->set_width(shape.expert_width);
  *model.mutable_router() = run.model().router();
  model.mutable_router()->set_top_k(shape.top_k);
  resolve_architecture(model);
  return model;
}

void refuse_unless_it_fits(const LayerShape& shape, const Backend& backend,
                           const ExpertLayout& layout) {
  const double rows = static_cast<double>(shape.tokens) * shape.top_k;
  const double weights = 3.0 * shape.width * shape.expert_width * layout.slots_of(0);
  const double activations =
      rows * (shape.width + 2.0 * shape.expert_width) + 4.0 * shape.tokens * shape.width;
  const double bytes = (weights + activations) * static_cast<double>(size_of(backend.precision)) +
                       sizeof(float) * (weights + 3.0 * shape.tokens * shape.experts);
  if (bytes > static_cast<double>(backend.device_bytes) ||
      2 * rows * static_cast<double>(layout.ep_group_of(0).size()) > INT32_MAX) {
    refuse("a layer of ", shape.experts, " experts of ", shape.width, " x ", shape.expert_width,
           " on ", shape.tokens, " tokens is too large for a rank. Give a smaller --shape");
  }
}

Record time_layer(const config::Run& run, const Backend& backend, const LayerShape& shape,
                  int repeats) {
  constexpr int kWarmPasses = 2;
  Device& device = *backend.device;
  const World& world = backend.communicator->world();
  const ExpertLayout layout(survey_resources(run, backend).hosts, shape.experts,
                            run.parallel().expert(), 0);
  world.together("planning memory", [&] { refuse_unless_it_fits(shape, backend, layout); });
  const int chunks = run.parallel().has_chunks() ? run.parallel().chunks() : 2;
  ParameterStore store(device, backend.precision);
  const Moe layer(moe_spec(layer_architecture(run, shape)), Scope(store, 0.02));
  const ExpertGroup group(*backend.communicator, store, layout,
                          {.chunks = run.parallel().overlap() ? chunks : 1});
  store.allocate(true);
  for (const Slice& slice : store.value_slices()) initialize(slice, run.seed());
  const Shape rows{shape.tokens, shape.width};
  const Tensor x = random_tensor(device, backend.precision, rows, concat("x", world.rank()));
  const Tensor dy = random_tensor(device, backend.precision, rows, "dy");
  const Pass pass{.store = &store, .experts = &group, .sequences = {device, {shape.tokens}}};

  // The host runs ahead, as it does in training.
  std::vector<std::array<EventPtr, 3>> marks(kWarmPasses + repeats);
  for (auto& [start, middle, end] : marks) {
    Tape tape;
    start = device.compute().record();
    const Var y = layer.forward(tape, pass, Var(x)).wait();
    middle = device.compute().record();
    y.grad->add(dy);
    tape.backward();
    end = device.compute().record();
  }
  backend.communicator->synchronize();
  const auto seconds = [&](size_t phase) {
    std::vector<double> each;
    for (size_t turn = kWarmPasses; turn < marks.size(); ++turn) {
      each.push_back(marks[turn][phase + 1]->seconds_since(*marks[turn][phase]));
    }
    return median_of(each);
  };
  // Forward: a multiply and an add for each weight of the gate, up and down projections.
  const double flops = 6.0 * shape.tokens * shape.top_k * shape.width * shape.expert_width;
  return {{"tokens", shape.tokens},
          {"width", shape.width},
          {"expert_width", shape.expert_width},
          {"experts", shape.experts},
          {"top_k", shape.top_k},
          {"forward_s", seconds(0)},
          {"backward_s", seconds(1)},
          {"forward_flops", flops / seconds(0)},
          {"backward_flops", 2 * flops / seconds(1)}};
}

}  // namespace

LayerShape parse_layer_shape(const std::string& text) {
  std::vector<int32_t> numbers;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    int32_t number = 0;
    numbers.push_back(absl::SimpleAtoi(part, &number) ? number : 0);
  }
  if (numbers.size() != 5 || std::ranges::min(numbers) < 1) {
    refuse("--shape needs five positive numbers (tokens,width,expert width,experts,k), not ", text);
  }
  const LayerShape shape{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
  config::Run run;
  *run.mutable_model() = layer_architecture(run, shape);
  check_limits(run);
  return shape;
}

Benchmark bench_layer(World& world, const config::Run& run, std::vector<LayerShape> shapes,
                      int repeats) {
  const Backend backend = start_backend(world, run);
  if (shapes.empty()) shapes = usual_shapes(*backend.device);
  Record figures = describe_job(*backend.communicator, backend.precision);
  for (const LayerShape& shape : shapes) {
    figures["rows"].push_back(time_layer(run, backend, shape, repeats));
    backend.device->pool().trim();
  }
  return {figures, table_of(figures["rows"], {{"tokens", "tokens"},
                                              {"width", "width"},
                                              {"expert_width", "expert width"},
                                              {"experts", "experts"},
                                              {"top_k", "k"},
                                              {"forward_s", "forward ms", 2, 1e-3},
                                              {"forward_flops", "TFLOP/s", 3, 1e12},
                                              {"backward_s", "backward ms", 2, 1e-3},
                                              {"backward_flops", "TFLOP/s", 3, 1e12}})};
}

}  // namespace moiety
