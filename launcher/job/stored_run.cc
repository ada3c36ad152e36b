#include "launcher/job/stored_run.h"

#include "launcher/checkpoint/checkpoint.h"
#include "launcher/config/parse.h"
#include "launcher/config/run_folder.h"
#include "launcher/hf/peft_names.h"
#include "launcher/job/reserve_memory.h"
#include "launcher/job/resolve.h"
#include "launcher/job/starting_weights.h"
#include "launcher/tokenizer/tokenizer_files.h"

namespace moiety {

StoredModel::StoredModel(const World& world, const std::string& folder,
                         const std::vector<std::string>& overrides) {
  namespace fs = std::filesystem;
  constexpr const char* kReading = "reading the run";
  world.together(kReading, [&] {
    run_folder = RunFolder::around(folder).path();
    if (fs::exists(fs::path(folder) / kAdapterConfigFile) &&
        !fs::exists(fs::path(folder) / "config.json"))
      refuse(folder,
             " holds only an adapter. Name its base instead, and add lora.adapter=", folder);
    const bool is_published =
        !fs::exists(RunFolder(folder).config()) && fs::exists(fs::path(folder) / "config.json");
    if (world.leads() && !is_published) hold = std::make_shared<CheckpointHold>(folder);
  });
  checkpoint = world.broadcast(hold ? hold->checkpoint() : "", 0, kReading);
  world.together(kReading, [&] {
    if (checkpoint.empty()) {
      run.mutable_model()->set_pretrained(folder);
      manifest.set_byte_tokens(has_byte_tokenizer(folder));
    } else {
      manifest = read_manifest(checkpoint);
      const fs::path config = RunFolder(folder).config();
      if (fs::exists(config)) {
        parse_file(config, run);
      } else {
        run.CopyFrom(manifest.run());
      }
      if (run.model().has_tokenizer() && fs::exists(kept_tokenizer(run_folder))) {
        run.mutable_model()->set_tokenizer(kept_tokenizer(run_folder));
      }
    }
    run.mutable_checkpoint()->clear_branch_from();
    for (const std::string& assignment : overrides) apply_override(assignment, run);
    if (run.checkpoint().has_branch_from()) {
      refuse("checkpoint.branch_from is for train. Give that checkpoint in place of ", folder);
    }
    resolve(run);
  });
}

void StoredModel::load_into(const LocalModel& model) const {
  const std::string base = checkpoint.empty() ? "" : base_fingerprint(model.world(), run);
  model.world().together("loading the weights", [&] {
    check_base(manifest, run, base);
    fill_weights(run, checkpoint, model.store, model.store.value_slices());
  });
}

StoredRun::StoredRun(World& world, const StoredModel& stored, Purpose purpose)
    : StoredModel(stored), backend(start_backend(world, run)) {
  model = std::make_unique<LocalModel>(
      run, *backend.communicator, backend.precision,
      reserve_memory(run, backend, survey_resources(run, backend), purpose));
  load_into(*model);
}

}  // namespace moiety
