#include "launcher/job/teacher.h"

#include <iostream>

#include "google/protobuf/text_format.h"
#include "launcher/config/preferences.h"
#include "launcher/data/token_record.h"
#include "launcher/job/weights_fingerprint.h"
#include "launcher/memory/teacher_memory.h"
#include "launcher/tokenizer/vocabulary.h"
#include "model/config/attention.h"
#include "runtime/base/readable.h"

namespace moiety {
namespace {

// Names the setting in any error that the ranks agree on.
void naming_teacher(const std::function<void()>& action) {
  try {
    action();
  } catch (const AgreedFailure& failure) {
    throw AgreedFailure(concat("loss.distill.teacher: ", failure.what()), failure.exit_status());
  }
}

// An id that only one of them has a token for does no harm: instruct models often add a few.
void check_same_tokens(const std::string& teachers, const std::string& students) {
  const Vocabulary teacher(teachers);
  const Vocabulary student(students);
  const auto check = [&](int32_t id) {
    const std::string taught = teacher.text_of(id);
    const std::string own = student.text_of(id);
    if (taught.empty() || own.empty() || taught == own) return;
    refuse("its tokenizer is not the model's: id ", id, " is \"", taught, "\" in ", teachers,
           ", but \"", own, "\" in ", students);
  };
  for (int32_t id = 0; id < std::ssize(teacher.pieces); ++id) check(id);
  for (const auto& [text, token] : teacher.added) check(token.id);
}

void check_tokenizer(const StoredModel& teacher, const config::Run& run, bool trains_on_bytes) {
  const config::Model& model = teacher.run.model();
  if (model.has_tokenizer() && run.model().has_tokenizer()) {
    check_same_tokens(model.tokenizer(), run.model().tokenizer());
  } else if (model.has_tokenizer()) {
    if (trains_on_bytes) {
      refuse("it has a tokenizer, but the model trains on bytes. Set model.tokenizer=",
             model.tokenizer());
    }
    check_token_records(run.data().train(), teacher.run);
  } else if (teacher.manifest.byte_tokens() && run.model().has_tokenizer()) {
    refuse("it reads bytes, but the model has a tokenizer");
  }
}

StoredModel open_teacher(const World& world, config::Run& run) {
  StoredModel teacher(world, run.loss().distill().teacher(), {});
  world.together("reading the teacher", [&] {
    const config::Model& model = teacher.run.model();
    if (!model.heads().language()) refuse("it predicts no tokens");
    if (model.vocabulary() != run.model().vocabulary()) {
      refuse(run.loss().distill().teacher(), " has a vocabulary of ", model.vocabulary(),
             ", but the model's is ", run.model().vocabulary(), ". They must be the same");
    }
  });
  std::string text;
  google::protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.PrintToString(model_settings(teacher.run), &text);
  run.mutable_loss()->mutable_distill()->set_teacher_settings(text);
  return teacher;
}

}  // namespace

Teacher::Teacher(const World& world, config::Run& run, bool trains_on_bytes) : run_(run) {
  if (run.loss().distill().teacher().empty()) return;
  naming_teacher([&] {
    const StoredModel& teacher = stored_.emplace(open_teacher(world, run));
    world.together("reading the teacher", [&] { check_tokenizer(teacher, run, trains_on_bytes); });
    run.mutable_loss()->mutable_distill()->set_teacher_fingerprint(
        weights_fingerprint(world, teacher.run, teacher.checkpoint));
  });
}

void Teacher::describe(config::Run& run) {
  if (run.loss().distill().teacher().empty()) return;
  try {
    naming_teacher([&] { open_teacher(World(MPI_COMM_SELF), run); });
  } catch (const AgreedFailure& failure) {
    refuse(failure.what());  // the other ranks have not heard of it
  }
}

void Teacher::load_beside(LocalModel& student, const config::Run& laid_out, const Resources& ranks,
                          const Choices& choices) {
  if (!stored_) return;
  const TeacherMemory memory(laid_out, ranks, choices.layout.axes());
  student.teacher =
      std::make_unique<LocalModel>(memory.run(), student.communicator, student.store.precision(),
                                   memory.choices_beside(choices));
  naming_teacher([&] { stored_->load_into(*student.teacher); });
  if (student.world().leads()) {
    std::cout << "the teacher has " << with_commas(ModelOutline(memory.run().model()).total_size())
              << " parameters, from "
              << (stored_->checkpoint.empty() ? run_.loss().distill().teacher()
                                              : stored_->checkpoint.string())
              << std::endl;
  }
  stored_.reset();  // its run may prune the checkpoint again
}

}  // namespace moiety
