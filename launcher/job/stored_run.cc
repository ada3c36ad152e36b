#include "launcher/job/stored_run.h"

#include "launcher/checkpoint/checkpoint.h"
#include "launcher/checkpoint/run_folder.h"
#include "launcher/config/resolve.h"
#include "launcher/job/memory.h"

namespace moiety {

StoredRun::StoredRun(World& world, const std::string& folder,
                     const std::vector<std::string>& overrides) {
  std::filesystem::path checkpoint;
  world.together("reading the run", [&] {
    checkpoint = RunFolder(folder).newest_checkpoint();
    manifest = read_manifest(checkpoint);
    run = read_config(RunFolder(folder).config(), overrides);
    resolve(run);
  });
  // A job that is still training may have finished another in the meantime.
  checkpoint = world.broadcast(checkpoint, 0, "reading the run");
  backend = start_backend(world, run);
  model = std::make_unique<LocalModel>(run, *backend.communicator, backend.precision);
  micro_batch = choose_micro_batch(run, *model, backend.memory_budget, false);
  world.together("loading the weights", [&] {
    model->store.allocate(false);
    load_weights(checkpoint, *model);
  });
}

}  // namespace moiety
