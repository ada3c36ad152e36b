#include "launcher/config/preferences.h"

#include <filesystem>

#include "google/protobuf/text_format.h"
#include "model/config/media_shape.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

void resolve_dpo(config::Run& run) {
  constexpr double kUsualBeta = 0.1;  // the paper's, and TRL's
  if (!uses_dpo(run)) return;
  config::Loss& loss = *run.mutable_loss();
  if (!loss.dpo().has_beta()) loss.mutable_dpo()->set_beta(kUsualBeta);
  if (!run.model().heads().language()) refuse("loss.dpo needs model.heads.language=true");
  for (const auto& [is_set, name] :
       {std::pair(!loss.distill().teacher().empty(), "loss.distill.teacher"),
        {loss.label_smoothing() > 0, "loss.label_smoothing"},
        {loss.mtp() > 0, "loss.mtp"},
        {loss.modality().text() != 1, "loss.modality.text"},
        {!run.data().augment().text().synonyms().empty(), "data.augment.text"}}) {
    if (is_set) refuse(name, " is for the cross-entropy, whose place loss.dpo takes. Turn one off");
  }
}

void resolve_distillation(config::Run& run) {
  config::Distillation& settings = *run.mutable_loss()->mutable_distill();
  settings.clear_teacher_settings();
  settings.clear_teacher_fingerprint();
  if (settings.teacher().empty()) return;
  settings.set_teacher(std::filesystem::absolute(settings.teacher()).string());
  if (!run.model().heads().language()) refuse("loss.distill needs model.heads.language=true");
  if (takes_media(run.model()))
    refuse("loss.distill is for models of text, but this one takes images or audio");
}

}  // namespace

void resolve_preferences(config::Run& run) {
  resolve_dpo(run);
  resolve_distillation(run);
}

config::Run model_settings(config::Run run) {
  for (const char* name : {"output", "device", "precision", "data", "train", "optimizer", "loss",
                           "parallel", "checkpoint", "memory", "diagnostics", "profile", "gpu"}) {
    config::Run::GetReflection()->ClearField(&run,
                                             config::Run::descriptor()->FindFieldByName(name));
  }
  run.mutable_model()->clear_pretrained_config();
  return run;
}

config::Run teacher_run(const config::Run& run) {
  config::Run teacher;
  require(google::protobuf::TextFormat::ParseFromString(run.loss().distill().teacher_settings(),
                                                        &teacher),
          "loss.distill.teacher_settings does not read back");
  *teacher.mutable_data() = run.data();
  *teacher.mutable_gpu() = run.gpu();
  *teacher.mutable_memory() = run.memory();
  teacher.mutable_parallel()->set_expert(run.parallel().expert());
  teacher.mutable_parallel()->set_rebalance_every(0);
  return teacher;
}

}  // namespace moiety
