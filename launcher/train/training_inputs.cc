#include "launcher/train/training_inputs.h"

#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "launcher/checkpoint/differences.h"
#include "launcher/config/schema.h"
#include "launcher/data/row_length.h"
#include "launcher/data/token_record.h"
#include "launcher/job/earlier_run.h"
#include "launcher/job/resolve.h"
#include "launcher/job/row_survey.h"
#include "launcher/job/token_files.h"
#include "runtime/base/readable.h"

namespace moiety {
namespace {

constexpr int32_t kLeastFineTuningLength = 512;
// The default `data.held_out`.
constexpr int64_t kFewestRowsToHoldOut = 100;
constexpr double kHeldOutShare = 0.1;
constexpr double kMostHeldOutRows = 200;
// The default `train.global_batch`.
constexpr int64_t kRowsInStep = 32;
constexpr int64_t kFewestStepsInEpoch = 32;
// The default `optimizer.warmup_steps`.
constexpr int64_t kStepsPerWarmupStep = 20;
constexpr int64_t kMostWarmupSteps = 100;

// Fills in what the user left unset. A run that resumes, or branches with the optimizer, keeps what
// it had.
class DataDefaults {
 public:
  // `readable` is the run with the files that are really read.
  DataDefaults(const config::Run& given, TrainingInputs& inputs, config::Run& readable,
               const std::string& branch_source)
      : given_(given),
        inputs_(inputs),
        run_(inputs.run),
        readable_(readable),
        branches_(!branch_source.empty()),
        earlier_(branches_ ? newest_manifest_in(branch_source) : own_manifest(run_)) {
    const auto has_rows = [&](const config::Source& source) {
      return holds_whole_rows(source, readable);
    };
    const config::Data& data = readable.data();
    has_rows_ = std::ranges::any_of(data.train(), has_rows) ||
                std::ranges::any_of(data.validation(), has_rows);
    tunes_on_rows_ = is_pretrained() && std::ranges::all_of(data.train(), has_rows);
  }

  void before_opening() {
    config::Data chosen;
    if (earlier_) {
      const config::Data& own = earlier_->run().data();
      if (has_rows_) chosen.set_sequence_length(own.sequence_length());
      if (own.has_held_out()) chosen.set_held_out(own.held_out());
      if (branches_ && has_rows_ && !given_.data().has_sequence_length() && !skips_long_rows()) {
        const int32_t most = std::max(own.sequence_length(), context_of(run_.model()));
        chosen.set_sequence_length(survey_rows(readable_, own.sequence_length(), most).length);
      }
    } else {
      chosen = surveyed_settings();
    }
    if (given_.data().has_sequence_length()) chosen.clear_sequence_length();
    if (given_.data().has_held_out()) chosen.clear_held_out();
    run_.mutable_data()->MergeFrom(chosen);
    readable_.mutable_data()->MergeFrom(chosen);
    add_stop_tokens();
  }

  void after_opening(const Dataset& training) {
    config::Train& train = *run_.mutable_train();
    if (tunes_on_rows_ && !given_.train().has_global_batch()) {
      train.set_global_batch(earlier_ ? earlier_->run().train().global_batch()
                                      : batch_for(training));
    }
    choose_steps(training);
    config::Optimizer& optimizer = *run_.mutable_optimizer();
    if (!given_.optimizer().has_schedule_steps()) optimizer.set_schedule_steps(train.steps());
    if (is_pretrained() && !earlier_ && !given_.optimizer().has_learning_rate() &&
        !given_.optimizer().has_warmup_steps() && train.stages().empty()) {
      optimizer.set_warmup_steps(
          smaller(optimizer.schedule_steps() / kStepsPerWarmupStep, kMostWarmupSteps));
    }
    check_limits(run_);
  }

 private:
  bool is_pretrained() const { return !run_.model().pretrained().empty(); }

  bool skips_long_rows() const {
    return std::ranges::any_of(given_.data().train(), &config::Source::skip_long_rows);
  }

  config::Data surveyed_settings() const {
    const config::Data& data = given_.data();
    const bool fits_length =
        has_rows_ && !data.has_sequence_length() && (is_pretrained() || !skips_long_rows());
    const bool holds_out =
        tunes_on_rows_ && !data.has_held_out() && data.validation().empty() && data.shuffle();
    config::Data chosen;
    if (!fits_length && !holds_out) return chosen;
    const RowSurvey survey =
        survey_rows(readable_, tunes_on_rows_ ? kLeastFineTuningLength : data.sequence_length(),
                    fits_length ? context_of(run_.model()) : data.sequence_length());
    if (fits_length) chosen.set_sequence_length(survey.length);
    if (holds_out && survey.training_rows >= kFewestRowsToHoldOut && survey.fewest_rows > 1) {
      chosen.set_held_out(
          std::min(kHeldOutShare, kMostHeldOutRows / static_cast<double>(survey.training_rows)));
    }
    return chosen;
  }

  // A chat template may end its turns with a token that the model does not list yet.
  void add_stop_tokens() {
    auto& stops = *run_.mutable_model()->mutable_stop_tokens();
    if (earlier_ && std::ranges::is_permutation(stops, earlier_->run().model().stop_tokens()) &&
        given_.model().stop_tokens().empty()) {
      stops = earlier_->run().model().stop_tokens();
    }
    for (const config::Source& source : readable_.data().train()) {
      const std::optional<int32_t> id = end_token_of(source);
      if (!id || *id >= run_.model().vocabulary() || absl::c_linear_search(stops, *id)) continue;
      stops.Add(*id);
      std::rotate(stops.begin(), stops.end() - 1, stops.end());
    }
  }

  static int32_t batch_for(const Dataset& training) {
    const int64_t samples = training.samples();
    const int64_t most = divide_up(kRowsInStep * samples, training.extent().rows);
    return static_cast<int32_t>(std::clamp<int64_t>(samples / kFewestStepsInEpoch, 1, most));
  }

  void choose_steps(const Dataset& training) {
    config::Train& train = *run_.mutable_train();
    checkpoint::Manifest done = earlier_.value_or(checkpoint::Manifest());
    const bool has_new_data =
        branches_ && !data_differences(done, manifest_of(run_, training)).empty();
    if (has_new_data) done.set_samples(0);
    if (const int64_t batch = done.run().train().global_batch();
        !run_.checkpoint().branch_from().empty()) {
      inputs_.steps_on_other_data = larger(done.step() - done.samples() / batch, 0);
    }
    const bool has_steps = given_.train().has_steps();
    if (!has_steps && !train.has_epochs() && train.stages().empty()) {
      const config::Train& own = done.run().train();
      if (own.has_epochs() && !has_new_data) {
        train.set_steps(own.steps());
        train.set_epochs(own.epochs());
        inputs_.epochs_set_steps = steps_for_epochs(training, done) == own.steps();
        return;
      }
      if (tunes_on_rows_ && earlier_ && !branches_) return train.set_steps(own.steps());
      // A source that was counted in steps leaves its branch the default number of those.
      if (earlier_ ? own.has_epochs() : tunes_on_rows_) train.set_epochs(1);
    }
    if (!train.has_epochs()) return;
    const int64_t steps = steps_for_epochs(training, done);
    inputs_.epochs_set_steps = !has_steps || steps < train.steps();
    if (inputs_.epochs_set_steps) train.set_steps(steps);
  }

  // The batch may have had another size so far. A little is taken off, since 1.1 times 100 comes
  // out above 110.
  int64_t steps_for_epochs(const Dataset& training, const checkpoint::Manifest& done) const {
    const config::Train& train = run_.train();
    const double left =
        train.epochs() * training.samples_in_epoch() - static_cast<double>(done.samples());
    const double more = std::clamp(std::ceil(left / train.global_batch() - 1e-6), 0.0, 1e12);
    return larger(1, done.step() + static_cast<int64_t>(more));
  }

  const config::Run& given_;
  TrainingInputs& inputs_;
  config::Run& run_;
  config::Run& readable_;
  bool branches_;
  std::optional<checkpoint::Manifest> earlier_;
  bool has_rows_ = false;
  bool tunes_on_rows_ = false;
};

// The checkpoint whose optimizer a new branch takes, or "". Its run may be saving newer ones.
std::string hold_branch_source(World& world, TrainingInputs& inputs) {
  constexpr const char* kLooking = "looking for checkpoints";
  const config::Checkpoint& settings = inputs.run.checkpoint();
  if (settings.branch_from().empty() || !settings.branch_optimizer()) return "";
  world.on_leader(kLooking, [&] {
    if (own_manifest(inputs.run)) return;
    try {
      inputs.branch_source = std::make_shared<CheckpointHold>(settings.branch_from());
    } catch (const InputError&) {
      return;  // branching says what is wrong
    }
  });
  const auto& hold = inputs.branch_source;
  return world.broadcast(hold ? hold->checkpoint() : "", 0, kLooking);
}

void check_training_settings(const config::Run& run) {
  if (run.data().train().empty()) refuse("data.train is not set: give data.train.path");
  if (const config::Optimizer& optimizer = run.optimizer();
      optimizer.min_learning_rate() > optimizer.learning_rate() &&
      optimizer.schedule() != config::Optimizer::CONSTANT) {
    refuse("optimizer.min_learning_rate (", optimizer.min_learning_rate(),
           ") is above optimizer.learning_rate (", optimizer.learning_rate(), "). Lower it too");
  }
}

void note_choices(const config::Run& given, TrainingInputs& inputs) {
  const config::Run& run = inputs.run;
  if (!run.model().pretrained().empty() && !given.optimizer().has_learning_rate()) {
    inputs.notices.push_back(concat("optimizer.learning_rate is ", run.optimizer().learning_rate(),
                                    ", with ", run.optimizer().warmup_steps(),
                                    " steps of warm-up and a weight decay of ",
                                    run.optimizer().weight_decay()));
  }
  if (run.data().held_out() > 0 && !run.data().validation().empty()) {
    inputs.notices.emplace_back(
        "data.validation is evaluated, so what data.held_out sets aside is not used at all");
  }
}

std::string described_extent(const SourceSize& extent) {
  std::string text = extent.rows > 0 ? counted(extent.rows, "row") : "";
  if (extent.tokens == 0) return text;
  text += (text.empty() ? "" : ", ") + counted(extent.tokens, "token");
  return extent.targets == extent.tokens ? text
                                         : concat(text, ", ", counted(extent.targets, "target"));
}

}  // namespace

TrainingInputs open_training_inputs(World& world, const config::Run& given, bool needs_output) {
  TrainingInputs inputs;
  config::Run& run = inputs.run = given;
  inputs.schedule_length_given = given.optimizer().has_schedule_steps();
  world.together("reading the configuration", [&] {
    inputs.notices = resolve(run);
    if (needs_output && run.output().empty())
      refuse("output is not set: name a folder for the run");
    check_training_settings(run);
    if (run.data().has_date() || !run.model().has_tokenizer()) return;
    if (const auto earlier = earlier_manifest(run); earlier && earlier->run().data().has_date()) {
      run.mutable_data()->set_date(earlier->run().data().date());
    }
  });
  const bool has_output = !run.output().empty();
  config::Run readable =
      with_token_files(world, run, {has_output ? token_folder_of(run.output()) : "", has_output});
  const std::string branch_source = hold_branch_source(world, inputs);
  world.together("opening the data", [&] {
    DataDefaults defaults(given, inputs, readable, branch_source);
    defaults.before_opening();
    inputs.training = std::make_unique<Dataset>(readable.data().train(), readable);
    inputs.validation = std::make_unique<Dataset>(readable.data().validation(), readable);
    defaults.after_opening(*inputs.training);
    if (run.train().early_stopping().patience() > 0 && inputs.validation->samples() == 0) {
      refuse("train.early_stopping needs validation data: give data.validation.path");
    }
  });
  note_choices(given, inputs);
  return inputs;
}

checkpoint::Manifest manifest_of(const config::Run& run, const Dataset& training) {
  checkpoint::Manifest manifest;
  *manifest.mutable_run() = run;
  const std::vector<std::string> found = training.fingerprints();
  manifest.mutable_data_fingerprints()->Assign(found.begin(), found.end());
  for (size_t source = 0; source < found.size(); ++source) {
    manifest.add_document_fingerprints(training.source(source).document_fingerprint());
  }
  return manifest;
}

std::string counted(int64_t count, const char* noun) {
  return concat(with_commas(count), " ", noun, count == 1 ? "" : "s");
}

std::string describe_data(const TrainingInputs& inputs) {
  const config::Run& run = inputs.run;
  const SourceSize training = inputs.training->extent();
  const SourceSize validation = inputs.validation->extent();
  const bool holds_out = run.data().held_out() > 0 && run.data().validation().empty();
  std::string text =
      holds_out ? concat("data: ", described_extent(training + validation), "\n") : "";
  text += concat("training: ", described_extent(training), ", in ",
                 counted(inputs.training->samples(), "sample"), " of up to ",
                 run.data().sequence_length(), " tokens\n");
  if (inputs.validation->samples() > 0) {
    text += concat(holds_out ? "held out: " : "validation: ", described_extent(validation), "\n");
  }
  const config::Train& train = run.train();
  const int64_t steps = larger(train.steps() - inputs.steps_on_other_data, 0);
  const double samples = static_cast<double>(steps) * train.global_batch();
  return concat(text, counted(steps, "step"), " of ", counted(train.global_batch(), "sample"),
                absl::StrFormat(": %.2f epochs\n", samples / inputs.training->samples_in_epoch()));
}

}  // namespace moiety
