#include <iostream>
#include <nlohmann/json.hpp>

#include "launcher/commands/command.h"
#include "launcher/config/parse.h"
#include "launcher/config/run_folder.h"
#include "launcher/job/resolve.h"
#include "launcher/job/starting_weights.h"
#include "launcher/job/stored_run.h"
#include "launcher/media/reader.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

void print_features(const config::Run& run, Modality modality, const Arguments& arguments,
                    const Tower& tower, const ParameterStore& store) {
  // Numbers print with the digits that fp32 has.
  using Json = nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t,
                                    uint64_t, float>;
  const MediaReader reader(run.model(), run.data().media());
  for (const std::string& path : arguments.all(name_of(modality))) {
    const MediaItem item = reader.read({modality, path});
    Tape tape(false);
    const Tensor features = tower.encode(tape, {&store}, {&item}).values.value;
    const std::vector<float> values = ops::converted(features, DType::kF32).to_host<float>();
    Json line{{name_of(modality), path}, {"features", Json::array()}};
    for (auto row = values.begin(); row != values.end(); row += features.width()) {
      line["features"].push_back(std::vector(row, row + features.width()));
    }
    std::cout << line.dump(-1, ' ', false, Json::error_handler_t::replace) << std::endl;
  }
}

void features_of_published_encoder(World& world, Modality modality, const Arguments& arguments) {
  config::Run run;
  world.together("reading the encoder", [&] {
    config::Model& model = *run.mutable_model();
    apply_override(concat("model.", name_of(modality), ".fusion=EARLY"), run);
    (modality == Modality::kImage ? model.mutable_image()->mutable_encoder()
                                  : model.mutable_audio()->mutable_encoder())
        ->set_pretrained(arguments.operand(0));
    for (const std::string& assignment : arguments.overrides()) apply_override(assignment, run);
    resolve(run);
  });
  const Backend backend = start_backend(world, run);
  world.on_leader("encoding", [&] {
    ParameterStore store(*backend.device, backend.precision);
    const Tower tower({run.model(), modality}, Scope(store, 0).within(name_of(modality)));
    store.allocate(false);
    fill_starting_weights(run, store.value_slices());
    print_features(run, modality, arguments, tower, store);
  });
}

void features(World& world, const Arguments& arguments) {
  const std::filesystem::path folder = arguments.operand(0);
  bool is_published = false;
  world.together("reading the command", [&] {
    if (arguments.has("image") == arguments.has("audio")) refuse("give either --image or --audio");
    is_published = !exists(RunFolder(folder).config()) && exists(folder / "config.json");
  });
  const Modality modality = arguments.has("image") ? Modality::kImage : Modality::kAudio;
  if (is_published) return features_of_published_encoder(world, modality, arguments);
  const StoredRun stored(world, {world, folder, arguments.overrides()},
                         Purpose::generation(1, 1, 0));
  world.on_leader("encoding", [&] {
    const Tower& tower = stored.model->decoder.embedding().tower(modality);
    print_features(stored.run, modality, arguments, tower, stored.model->store);
  });
}

}  // namespace

extern const Command kFeaturesCommand{
    .name = "features",
    .operands = {"MODEL"},
    .summary = "Print what an encoder makes of images or clips, as one line of JSON for each.",
    .details =
        "MODEL is a run's output folder, or a Hugging Face folder of ViT, CLIP, SigLIP, DINOv2 or\n"
        "Whisper. A line's \"features\" has a row for each position, as last_hidden_state does.",
    .options = {{"image", "FILE", "an image; may be repeated"},
                {"audio", "FILE", "a clip; may be repeated"}},
    .run = features};

}  // namespace moiety
