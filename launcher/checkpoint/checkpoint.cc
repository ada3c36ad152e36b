#include "launcher/checkpoint/checkpoint.h"

#include "launcher/config/parse.h"
#include "runtime/io/safetensors.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

constexpr int kVersion = 1;
constexpr const char* kManifestFile = "manifest.txtpb";

struct StateFile {
  StatePart part;
  const char* name;
};
constexpr StateFile kWeightsFile{StatePart::kWeights, "model.safetensors"};
constexpr std::array kStateFiles{kWeightsFile, StateFile{StatePart::kMeans, "means.safetensors"},
                                 StateFile{StatePart::kVariances, "variances.safetensors"}};

// The tensors of the whole model, whichever of them this rank holds.
StoredTensors tensors_of(const LocalModel& model, StatePart part) {
  StoredTensors tensors;
  for (const Parameter& parameter : model.store.all()) {
    if (!parameter.trained && part != StatePart::kWeights) continue;
    const int count = parameter.of_experts() ? model.group.placement().experts() : 1;
    for (int expert = 0; expert < count; ++expert) {
      tensors[parameter.key_of_expert(expert)] = {"F32", parameter.shape};
    }
  }
  return tensors;
}

void write_own_slices(const fs::path& folder, const StateFile& state, const LocalModel& model,
                      const ShardedOptimizer& optimizer) {
  StoredTensors tensors = tensors_of(model, state.part);
  const std::string header = lay_out_safetensors(tensors);
  OutputFile file(folder / state.name, OutputFile::Mode::kOpenOrCreate);
  if (model.world().leads()) file.write_at(0, header);
  for (const Slice& slice : optimizer.slices(state.part)) {
    const std::vector<float> values = slice.data.to_host<float>();
    file.write_at(tensors.at(slice.key()).bytes.begin + slice.elements.begin * size_of(DType::kF32),
                  {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }
  file.sync();
}

}  // namespace

void save_checkpoint(const fs::path& folder, checkpoint::Manifest manifest, const LocalModel& model,
                     const ShardedOptimizer& optimizer) {
  const World& world = model.world();
  const fs::path partial = folder.parent_path() / ("partial-" + folder.filename().string());
  world.together("starting a checkpoint", [&] {
    if (world.leads()) fs::create_directories(partial);
  });
  world.together("writing a checkpoint", [&] {
    for (const StateFile& state : kStateFiles) write_own_slices(partial, state, model, optimizer);
  });
  world.together("finishing a checkpoint", [&] {
    if (!world.leads()) return;
    manifest.set_version(kVersion);
    OutputFile file(partial / kManifestFile, OutputFile::Mode::kCreateNew);
    file.append(to_text(manifest));
    file.sync();
    fs::rename(partial, folder);
  });
}

checkpoint::Manifest read_manifest(const fs::path& folder) {
  checkpoint::Manifest manifest;
  parse_file(folder / kManifestFile, manifest);
  if (manifest.version() != kVersion) {
    refuse(folder.string(), " has format version ", manifest.version(), ", but this moiety reads ",
           kVersion);
  }
  return manifest;
}

void load_weights(const fs::path& folder, const LocalModel& model) {
  const SafetensorsFile file(folder / kWeightsFile.name);
  const StoredTensors expected = tensors_of(model, StatePart::kWeights);
  for (const auto& [key, tensor] : file.tensors()) {
    if (!expected.contains(key)) refuse(folder.string(), " has ", key, ", which the model lacks");
  }
  for (const Slice& slice : model.store.value_slices()) {
    file.read_into(slice.data, slice.key(), slice.parameter->shape, slice.elements);
  }
}

}  // namespace moiety
