// The settings of pipelines, context parallelism and sharded weights, as a mesh takes them.
#pragma once

#include "launcher/memory/memory_use.h"

namespace moiety {

// Of a pipeline.
int most_chunks(const config::Model& model);

// Why they do not suit so many ranks. Empty if they do.
std::string objection_to_axes(const config::Run& run, int ranks);

// Stages are cut by their FLOPs, with the encoders, the head and any teacher counted.
Axes axes_of(const config::Run& run, int ranks, ItemCounts items, int virtual_stages);

// The forward FLOPs of one sequence in each chunk.
std::vector<double> chunk_flops(const config::Run& run, const Axes& axes, ItemCounts items);

// A teacher is all in the last stage, where its logits are needed.
inline Axes axes_of_teacher(const Axes& student) {
  return {student.pipeline, student.context, false, std::vector(student.pipeline - 1, 0)};
}

}  // namespace moiety
