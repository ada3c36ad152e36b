// Which Hugging Face family a model is exported as.
#pragma once

#include "model/hf/family.h"
#include "model/hf/wrapper.h"

namespace moiety {

struct ExportChoice {
  const HfFamily* family = nullptr;  // null if none computes exactly what the model does
  // Whether llama.cpp or vLLM would compute something else or fail, so that the user must ask.
  bool transformers_only = false;
  bool unties = false;      // whether the export has a copy of the embedding as its head
  std::string explanation;  // why there is none, or what the user should know of this one
  const HfWrapper* wrapper = nullptr;  // that of the pretrained model, if it can hold this one
  bool drops_mtp = false;              // whether the family cannot hold the model's MTP layers
  // Whether the decoder goes into a llava. If not, any encoders are exported beside it.
  bool as_llava = false;

  bool needs_no_option() const { return family != nullptr && !transformers_only; }
};

// A pretrained architecture that has not changed keeps its family. Any other resolved one gets the
// first that is right in transformers, llama.cpp and vLLM, or failing that in transformers. Its own
// family is tried first.
ExportChoice choose_export_family(const config::Model& model,
                                  TokenizerKind tokenizer = TokenizerKind::kUnknown);

// The settings that make a resolved model compute something else than its `pretrained_config`.
std::vector<std::string> amendments_in(const config::Model& model);

}  // namespace moiety
