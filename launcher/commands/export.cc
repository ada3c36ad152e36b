#include <future>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "launcher/checkpoint/checkpoint.h"
#include "launcher/commands/command.h"
#include "launcher/generate/prompts.h"
#include "launcher/hf/media_weights.h"
#include "launcher/hf/peft_export.h"
#include "launcher/job/starting_weights.h"
#include "launcher/job/stored_run.h"
#include "launcher/tokenizer/image_token.h"
#include "launcher/tokenizer/tokenizer_export.h"
#include "launcher/tokenizer/tokenizer_files.h"
#include "launcher/tokenizer/vocabulary.h"
#include "model/hf/config.h"
#include "runtime/base/readable.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

struct ExportType {
  const char* name;
  const char* torch_name;
  FloatFormat format;
};

ExportType export_type(const std::string& given) {
  const std::string name = absl::AsciiStrToLower(given);
  for (const ExportType type : {ExportType{"fp32", "float32", FloatFormat::kF32},
                                ExportType{"bf16", "bfloat16", FloatFormat::kBF16},
                                ExportType{"fp16", "float16", FloatFormat::kF16}}) {
    if (name == type.name || name == type.torch_name) return type;
  }
  refuse("--dtype needs fp32, bf16 or fp16, not ", given);
}

ExportChoice allowed_choice(const config::Model& model, const Arguments& arguments) {
  ExportChoice choice = choose_export_family(model, tokenizer_kind(model.tokenizer()));
  if (choice.family == nullptr) refuse("this run cannot be exported, since ", choice.explanation);
  if (choice.transformers_only && !arguments.has("transformers-only")) refuse(choice.explanation);
  if (arguments.has("trained-only")) choice.wrapper = nullptr;
  return choice;
}

// The model as the export's files describe it.
config::Model described_model(const StoredModel& stored, const ExportChoice& choice,
                              const CarriedTensors& carried) {
  config::Model model = stored.run.model();
  model.set_context_length(std::max(model.context_length(), stored.run.data().sequence_length()));
  if (choice.unties) model.set_tie_embeddings(false);
  if (choice.drops_mtp) model.clear_mtp();
  if (choice.as_llava) model.clear_logit_divisor();
  if (carried.has_mtp()) {
    *model.mutable_mtp() = carried.folder()->architecture().mtp();
    model.mutable_mtp()->set_layers(carried.folder()->mtp_layers());
  }
  const Tokens stops = stop_tokens_of(model, stored.manifest.byte_tokens());
  model.mutable_stop_tokens()->Assign(stops.begin(), stops.end());
  return model;
}

// The folder that an export fills. If that fails, it is left as it was found.
class ExportFolder {
 public:
  explicit ExportFolder(fs::path path) : path_(std::move(path)) {}

  // All ranks call this together, and `fill`.
  void write(const World& world, const std::function<void()>& fill) {
    world.on_leader("creating the folder", [&] { create(); });
    try {
      fill();
    } catch (const AgreedFailure&) {
      if (world.leads()) undo();
      throw;
    }
  }

 private:
  void create() {
    std::error_code error;
    is_new_ = fs::create_directories(path_, error);
    if (error) refuse("cannot create the folder ", path_.string(), ": ", error.message());
    if (!fs::is_empty(path_))
      refuse(path_.string(), " is not empty. Choose another folder, or remove it");
  }

  // The folder was empty, so all that it holds is from this export.
  void undo() const {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(path_, ignored)) fs::remove_all(entry, ignored);
    if (is_new_) fs::remove(path_, ignored);
  }

  fs::path path_;
  bool is_new_ = false;
};

fs::path tokenizer_of(const StoredModel& stored) {
  const config::Model& model = stored.run.model();
  return model.has_tokenizer() ? fs::path(model.tokenizer()) : kept_tokenizer(stored.run_folder);
}

// It reads nothing of the base. adapter_config.json comes last, as config.json does.
void export_adapter(const World& world, const StoredModel& stored, const Arguments& arguments) {
  const config::Run& run = stored.run;
  const fs::path folder = arguments.operand(1);
  std::optional<PeftExport> adapter;
  world.on_leader("preparing the export", [&] {
    if (!is_on(run.lora())) refuse("--adapter needs a run that was trained with lora.rank");
    if (run.model().pretrained().empty())
      refuse("--adapter needs a base that PEFT can load, but this run has no model.pretrained");
    check_weights(stored.checkpoint);
    adapter.emplace(stored.checkpoint / file_name_of(kWeights), run.model(), run.lora(),
                    *find_hf_family(run.model().family()),
                    export_type(arguments.text("dtype", "fp32")).format);
  });
  ExportFolder(folder).write(world, [&] {
    world.on_leader("writing the adapter", [&] {
      copy_tokenizer_files(tokenizer_of(stored), folder);
      adapter->write_weights(folder);
      adapter->write_config(folder);
      if (adapter->misleads_vllm()) {
        std::cout << "note: vLLM misreads this family's adapters of experts. For vLLM, export "
                     "without --adapter\n";
      }
      std::cout << "exported step " << stored.manifest.step() << " to " << folder.string()
                << " as an adapter for " << run.model().pretrained() << ": "
                << with_commas(adapter->parameters()) << " parameters" << std::endl;
    });
  });
}

class Export {
 public:
  Export(const StoredModel& stored, const Arguments& arguments)
      : stored_(stored),
        folder_(arguments.operand(1)),
        type_(export_type(arguments.text("dtype", "fp32"))),
        transformers_only_(arguments.has("transformers-only")),
        choice_(allowed_choice(stored.run.model(), arguments)),
        image_token_(choose_token_for_llava()),
        media_(stored.checkpoint / file_name_of(kWeights), stored.run.model()),
        carried_(arguments.has("trained-only") || choice_.as_llava
                     ? CarriedTensors()
                     : CarriedTensors(stored.run.model(), choice_, stored.run_folder)),
        model_(described_model(stored, choice_, carried_)),
        merged_(is_on(stored.run.lora())
                    ? std::make_unique<MergedWeights>(stored.run,
                                                      stored.checkpoint / file_name_of(kWeights))
                    : nullptr),
        weights_(stored.checkpoint / file_name_of(kWeights), text_model_of(stored.run.model()),
                 choice_, carried_, type_.format,
                 static_cast<int64_t>(arguments.number("shard-gb", 5, 1e-6, 1e6) * 1e9),
                 merged_.get(), beside_decoder()) {}

  void check_carried() const { carried_.check(); }

  void write_tokenizer() {
    const fs::path source = tokenizer_of(stored_);
    copy_tokenizer_files(source, folder_);
    if (stored_.manifest.byte_tokens() && !model_.has_tokenizer())
      write_byte_tokenizer(folder_, choice_.as_llava);
    if (choice_.wrapper != nullptr) carried_.copy_processor_files(folder_);
    HfFamily family = *choice_.family;
    if (!choice_.as_llava) family.name = model_type();
    notes_ = settle_exported_tokenizer(source, folder_, model_, family, transformers_only_);
  }

  void write_media() {
    const std::vector<std::string> apart = media_.write_apart(folder_, type_.format);
    if (!apart.empty())
      notes_.push_back("the parts beside the decoder are in these folders of the export: " +
                       absl::StrJoin(apart, ", "));
    if (!choice_.as_llava) return;
    const auto write = [&](const char* name, const nlohmann::json& settings) {
      write_atomically(folder_ / name, settings.dump(2) + "\n");
    };
    write("preprocessor_config.json", write_preprocessor_config({model_, Modality::kImage}));
    if (image_token_.text != "<image>") {
      notes_.push_back(concat(
          "in transformers, prompts mark an image by ",
          image_token_.text.empty() ? concat("the id ", image_token_.id) : image_token_.text));
    }
    if (image_token_.text.empty()) return;
    write("processor_config.json", write_llava_processor(model_, image_token_.text));
    declare_image_token(folder_, image_token_);
  }

  // Another thread compares the checkpoint with its checksums meanwhile.
  void write_weights(const World& world) const {
    auto checked = std::async([&] {
      if (world.leads()) check_weights(stored_.checkpoint);
    });
    try {
      for (int64_t shard = world.rank(); shard < weights_.shards(); shard += world.size())
        weights_.write_shard(shard, folder_);
    } catch (const InputError&) {
      checked.get();  // damage is the cause, if there is any
      throw;
    }
    checked.get();
  }

  // config.json comes last, so that nothing loads a folder whose export was cut short.
  void finish() const {
    weights_.write_index(folder_);
    std::string config =
        write_hf_config(model_, *choice_.family, type_.torch_name, stored_.run.loss().balance());
    if (choice_.wrapper != nullptr) config = wrap_config(model_.pretrained_config(), config);
    if (choice_.as_llava) config = write_llava_config(model_, config, image_token_.id);
    write_atomically(folder_ / "config.json", config);
  }

  void report() const {
    if (!choice_.explanation.empty()) std::cout << "note: " << choice_.explanation << "\n";
    for (const std::string& note : carried_.notes()) std::cout << "note: " << note << "\n";
    for (const std::string& note : notes_) std::cout << "note: " << note << "\n";
    std::cout << "exported step " << stored_.manifest.step() << " to " << folder_.string() << " as "
              << model_type() << ": " << with_commas(parameters()) << " parameters in "
              << type_.name
              << absl::StrFormat(", %.1f MB", static_cast<double>(weights_.bytes()) / 1e6)
              << std::endl;
  }

 private:
  ImageToken choose_token_for_llava() {
    if (!choice_.as_llava) return {};
    ImageToken token =
        choose_image_token(tokenizer_of(stored_),
                           stored_.manifest.byte_tokens() && !stored_.run.model().has_tokenizer(),
                           stored_.run.model());
    choice_.as_llava = token.id >= 0;
    if (!choice_.as_llava) {
      choice_.explanation +=
          concat(choice_.explanation.empty() ? "" : "; ",
                 "the export is no llava, since the vocabulary has no "
                 "token to spare for images. Train with a model.vocabulary that is larger by 1");
    }
    return token;
  }

  // llava's head does not divide its logits, so the final norm does that.
  BesideDecoder beside_decoder() {
    if (!choice_.as_llava) return {.keys = media_.keys()};
    return {media_.keys(), "language_model.", media_.take_llava_tensors(choice_.family->name),
            static_cast<float>(stored_.run.model().logit_divisor())};
  }

  int64_t parameters() const {
    config::Model trained = stored_.run.model();
    if (choice_.drops_mtp) trained.clear_mtp();
    int64_t count = ModelOutline(trained).total_size();
    for (const auto& [name, weight] : carried_.weights()) count += element_count(weight.shape);
    return count;
  }

  std::string model_type() const {
    if (choice_.as_llava) return "llava";
    return choice_.wrapper == nullptr ? choice_.family->name : choice_.wrapper->name;
  }

  const StoredModel& stored_;
  fs::path folder_;
  ExportType type_;
  bool transformers_only_;
  ExportChoice choice_;
  ImageToken image_token_;
  MediaWeights media_;
  CarriedTensors carried_;
  config::Model model_;
  std::unique_ptr<MergedWeights> merged_;
  WeightExport weights_;
  std::vector<std::string> notes_;
};

void run_export(World& world, const Arguments& arguments) {
  const StoredModel stored(world, arguments.operand(0), arguments.overrides());
  world.set_timeout_s(stored.run.parallel().timeout_s());
  world.together("preparing the export", [&] {
    if (stored.checkpoint.empty())
      refuse(arguments.operand(0), " is a Hugging Face folder already, not a run's output");
  });
  if (arguments.has("adapter")) return export_adapter(world, stored, arguments);
  const std::string base = base_fingerprint(world, stored.run);
  std::unique_ptr<Export> job;
  world.together("preparing the export", [&] {
    check_base(stored.manifest, stored.run, base);
    job = std::make_unique<Export>(stored, arguments);
  });
  world.on_leader("checking the weights", [&] { job->check_carried(); });
  ExportFolder(arguments.operand(1)).write(world, [&] {
    world.on_leader("writing the tokenizer", [&] { job->write_tokenizer(); });
    world.together("writing the weights", [&] { job->write_weights(world); });
    world.on_leader("writing the encoders", [&] { job->write_media(); });
    world.on_leader("finishing the export", [&] { job->finish(); });
  });
  if (world.leads()) job->report();
}

}  // namespace

extern const Command kExportCommand{
    .name = "export",
    .operands = {"RUN", "DIR"},
    .summary = "Write a run's model as a Hugging Face folder.",
    .details =
        "RUN is a run's output folder; its newest checkpoint is used. DIR must be new or empty.\n"
        "A LoRA run's adapters are merged into its base, unless --adapter is given.\n"
        "The export computes what the run's model does in transformers, llama.cpp and vLLM, or\n"
        "is refused. It needs no GPU and little memory; several ranks share the files out.\n"
        "A model with images becomes a llava where that is exact, or else several folders.\n"
        "docs/families.md lists the families.",
    .options = {{"adapter", nullptr, "write a LoRA run's adapters alone, for PEFT and vLLM"},
                {"dtype", "TYPE", "fp32, bf16 or fp16 (fp32: the master weights, exactly)"},
                {"shard-gb", "GB", "the most that one file of weights holds (5)"},
                {"transformers-only", nullptr,
                 "allow a folder that llama.cpp or vLLM would get wrong"},
                {"trained-only", nullptr,
                 "leave out a vision tower, and MTP layers that were not trained"}},
    .run = run_export};

}  // namespace moiety
