#include "launcher/train/training_loop.h"

#include <iostream>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "launcher/checkpoint/checkpoint.h"
#include "launcher/checkpoint/checksums.h"
#include "launcher/checkpoint/differences.h"
#include "launcher/checkpoint/hold.h"
#include "launcher/job/starting_weights.h"

namespace moiety {
namespace {

class Starter {
 public:
  using Path = std::filesystem::path;

  Starter(TrainingInputs& inputs, const RunFolder& folder, const World& world, Trainer& trainer)
      : inputs_(inputs), run_(inputs.run), folder_(folder), world_(world), trainer_(trainer) {
    world.together("reading training data", [&] {
      state_ = manifest_of(run_, *inputs.training);
      const std::vector<std::string> validation = inputs.validation->fingerprints();
      state_.mutable_validation_fingerprints()->Assign(validation.begin(), validation.end());
    });
    state_.set_byte_tokens(inputs.training->has_text());
    if (is_on(run_.lora())) state_.set_base_fingerprint(base_fingerprint(world, run_));
  }

  StartingPoint start() {
    const std::vector<std::string> own = leaders_list([&] {
      std::vector<Path> found = folder_.checkpoints();
      if (found.empty()) folder_.refuse_if_it_ever_saved();
      return found;
    });
    if (!own.empty()) {
      resume(own);
    } else if (!run_.checkpoint().branch_from().empty()) {
      branch(leaders_list([&] { return std::vector{hold_source_of_branch()}; }).front());
    } else {
      world_.together("setting the weights", [&] { trainer_.initialize_weights(); });
    }
    inputs_.branch_source.reset();
    return {state_, !own.empty()};
  }

 private:
  // The leader's list, on all ranks: hosts may see a shared folder at different moments.
  std::vector<std::string> leaders_list(const std::function<std::vector<Path>()>& list) const {
    std::string joined;
    world_.on_leader("looking for checkpoints", [&] {
      for (const Path& path : list()) joined += path.string() + '\0';
    });
    return absl::StrSplit(world_.broadcast(joined, 0, "looking for checkpoints"), '\0',
                          absl::SkipEmpty());
  }

  void resume(const std::vector<std::string>& newest_first) {
    std::vector<std::string> damages;
    for (const std::string& folder : newest_first) {
      std::string damage;
      world_.together("loading a checkpoint", [&] {
        try {
          load_own(folder);
        } catch (const DamagedCheckpoint& error) {
          damage = error.what();
        }
      });
      damage = world_.first_text(damage, "loading a checkpoint");
      if (damage.empty()) break;
      damages.push_back(damage);
    }
    if (damages.size() == newest_first.size()) {
      throw AgreedFailure(concat(folder_.path().string(), " has no sound checkpoint, and was left ",
                                 "as it is. Put one back, or choose another output:\n  ",
                                 absl::StrJoin(damages, "\n  ")),
                          2);
    }
    world_.on_leader("setting damaged checkpoints aside", [&] {
      for (size_t index = 0; index < damages.size(); ++index) {
        std::cerr << concat("warning: ", damages[index], ". The checkpoint is set aside as ",
                            folder_.set_aside(newest_first[index]).string(), "\n");
      }
    });
    take_over_progress();
    *state_.mutable_recipe() = stored_.recipe();
    tell("resuming after step ", state_.step(), " from ", newest_first[damages.size()]);
    if (stored_.has_unlogged()) {
      state_.set_unlogged(stored_.unlogged());
      state_.set_unlogged_diagnostics(stored_.unlogged_diagnostics());
    }
    name_changes();
  }

  void name_changes() {
    if (const std::string lines = setting_differences(stored_.run(), run_); !lines.empty()) {
      tell("note: these settings have changed since that checkpoint:", lines);
    }
    const auto& before = stored_.validation_fingerprints();
    if (before.empty() || std::ranges::equal(before, state_.validation_fingerprints())) return;
    tell("note: the validation data have changed, so earlier figures no longer count as the best");
    state_.mutable_recipe()->clear_watched();
  }

  void load_own(const Path& folder) {
    stored_ = read_manifest(folder);
    const std::string changes =
        architecture_differences(stored_, state_) + data_differences(stored_, state_);
    if (!changes.empty()) {
      refuse("cannot resume from ", folder.string(), ": the architecture or the training data ",
             "has changed. Undo that, or choose another output (checkpoint.branch_from can take ",
             "the weights to new data):", changes);
    }
    if (const std::string lines = teacher_differences(stored_.run(), run_); !lines.empty()) {
      refuse("cannot resume from ", folder.string(), ": the teacher has changed. Name the one ",
             "that it had, or choose another output with checkpoint.branch_from:", lines);
    }
    load(folder, true);
  }

  Path hold_source_of_branch() const {
    auto& hold = inputs_.branch_source;
    try {
      if (!hold) hold = std::make_shared<CheckpointHold>(run_.checkpoint().branch_from());
      return hold->checkpoint();
    } catch (const InputError& error) {
      refuse("checkpoint.branch_from: ", error.what());
    }
  }

  void branch(const Path& folder) {
    const bool with_optimizer = run_.checkpoint().branch_optimizer();
    world_.together("loading a checkpoint", [&] {
      stored_ = read_manifest(folder);
      if (state_.has_base_fingerprint() && !stored_.has_base_fingerprint()) {
        refuse(
            "LoRA takes its base from model.pretrained, not from checkpoint.branch_from. Export ",
            folder.string(), ", and name that");
      }
      const std::string changes = weight_differences(stored_, state_);
      if (!changes.empty()) {
        refuse("cannot branch from ", folder.string(), ": the architecture differs:", changes);
      }
      if (with_optimizer && run_.train().steps() <= stored_.step()) {
        refuse(folder.string(), " is at step ", stored_.step(), ", but ",
               inputs_.epochs_set_steps ? concat("it has done train.epochs=", run_.train().epochs())
                                        : concat("train.steps is ", run_.train().steps()),
               ". Raise it, or set checkpoint.branch_optimizer=false to count from 1");
      }
      load(folder, with_optimizer);
    });
    if (!with_optimizer) {
      tell("starting from the weights of ", folder.string());
      return;
    }
    take_over_progress();
    const bool same_data = data_differences(stored_, state_).empty();
    if (!same_data) {
      state_.set_samples(0);
      state_.clear_skips();
    }
    tell("branching after step ", state_.step(), " from ", folder.string(),
         same_data ? "" : ", at the start of the new data");
  }

  void check_optimizer(const Path& folder) const {
    const config::Optimizer::Kind kind = stored_.run().optimizer().kind();
    if (kind == run_.optimizer().kind()) return;
    refuse(
        folder.string(), " has the state of optimizer.kind=", config::Optimizer::Kind_Name(kind),
        ", not of ", config::Optimizer::Kind_Name(run_.optimizer().kind()),
        ". To go on as it began, train with that run's own config.txtpb. To change the kind, take ",
        "the weights to another output with checkpoint.branch_from and ",
        "checkpoint.branch_optimizer=false");
  }

  void load(const Path& folder, bool with_optimizer) const {
    check_base(stored_, run_, state_.base_fingerprint());
    if (with_optimizer) {
      check_optimizer(folder);
      trainer_.restore(stored_.recipe(), stored_.step());
      trainer_.rebalancer().restore(stored_.balance());
    }
    trainer_.load_weights(folder);
    if (!with_optimizer) return;
    for (const std::string& part : trainer_.optimizer().saved_parts()) {
      if (part != kWeights) load_slices(folder, stored_, part, trainer_.optimizer().slices(part));
    }
  }

  void take_over_progress() {
    state_.set_step(stored_.step());
    state_.set_samples(stored_.samples());
    *state_.mutable_skips() = stored_.skips();
    state_.set_skipped_steps(stored_.skipped_steps());
    state_.set_skipped_in_a_row(stored_.skipped_in_a_row());
    trainer_.set_skipped_steps(stored_.skipped_steps());
    if (inputs_.schedule_length_given || !run_.train().stages().empty()) return;
    const int64_t length = stored_.run().optimizer().schedule_steps();
    run_.mutable_optimizer()->set_schedule_steps(length);
    *state_.mutable_run() = run_;
    if (length != run_.train().steps() &&
        run_.optimizer().schedule() != config::Optimizer::CONSTANT) {
      tell("note: the learning rate's schedule still ends at step ", length,
           ". Set optimizer.schedule_steps to change that");
    }
  }

  void tell(const auto&... parts) const {
    if (world_.leads()) std::cout << concat(parts...) << std::endl;
  }

  TrainingInputs& inputs_;
  config::Run& run_;
  const RunFolder& folder_;
  const World& world_;
  Trainer& trainer_;
  checkpoint::Manifest state_;
  checkpoint::Manifest stored_;
};

}  // namespace

StartingPoint find_starting_point(TrainingInputs& inputs, const RunFolder& folder,
                                  const World& world, Trainer& trainer) {
  return Starter(inputs, folder, world, trainer).start();
}

}  // namespace moiety
