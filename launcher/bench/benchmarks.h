// The work of `moiety bench`. All ranks make each call together; rank 0's result is the whole one.
#pragma once

#include <map>

#include "launcher/config/config.pb.h"
#include "launcher/doctor/table.h"
#include "parallel/comm/communicator.h"

namespace moiety {

struct Benchmark {
  Record figures;
  std::string text;
  std::map<std::string, std::string> files = {};  // plots and timelines, by name
};

// The figures that every benchmark starts with.
inline Record describe_job(const Communicator& link, DType precision) {
  return {{"device", link.device().description()},
          {"precision", precision_name(precision)},
          {"ranks", link.world().size()}};
}

struct LayerShape {
  int32_t tokens, width, expert_width, experts, top_k;
};

// "tokens,width,expert width,experts,k". Refuses anything else.
LayerShape parse_layer_shape(const std::string& text);

// These take the configuration resolved, and `repeats` counts timed passes or steps.

// One MoE layer with its router, with `tokens` on each rank. No shapes: the device's usual ones.
Benchmark bench_layer(World& world, const config::Run& run, std::vector<LayerShape> shapes,
                      int repeats);

// Messages from 1 KiB up to `largest` bytes. 0: up to a size that fills the device's links.
Benchmark bench_all_to_all(World& world, const config::Run& run, int64_t largest);

// Training steps on random tokens, and then one more on a timeline, beside the plan for that
// `hardware`. If it is empty, that is the one nearest to the device.
Benchmark bench_step(World& world, const config::Run& run, int repeats, std::string hardware);

// Training steps on the job's first 1, 2, 4, ... ranks, and on all.
Benchmark bench_scaling(World& world, const config::Run& run, int repeats);

}  // namespace moiety
