#include "model/config/expert_sets.h"

#include <array>
#include <numeric>

#include "model/config/media_shape.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

std::array<int, kModalities> reserved_counts(const config::Model& model) {
  const config::Reserved& reserved = model.experts().reserved();
  return {reserved.text(), reserved.image(), reserved.audio()};
}

int reserved_total(const config::Model& model) {
  const auto counts = reserved_counts(model);
  return std::reduce(counts.begin(), counts.end());
}

void check_reserved_experts(const config::Model& model) {
  const int rest = model.experts().count() - reserved_total(model);
  if (rest < 0) {
    refuse("model.experts.reserved adds up to ", reserved_total(model),
           ", but model.experts.count is ", model.experts().count());
  }
  bool rest_is_used = rest == 0;
  for (size_t index = 0; index < kModalities; ++index) {
    const auto modality = static_cast<Modality>(index);
    const MediaShape shape(model, modality);
    const bool has_tokens =
        modality == Modality::kText || (shape.enabled() && shape.modality_of_rows() == modality);
    const char* name = name_of(modality);
    const int own = reserved_counts(model)[index];
    if (!has_tokens && own > 0) {
      refuse("model.experts.reserved.", name, " is set, but model.", name,
             ".fusion gives the decoder no such tokens");
    }
    if (!has_tokens) continue;
    rest_is_used = rest_is_used || own == 0;
    if (const int usable = own > 0 ? own : rest; usable < model.router().top_k()) {
      refuse("model.experts.reserved leaves ", name, " tokens ", usable,
             " experts, but model.router.top_k is ", model.router().top_k());
    }
  }
  if (!rest_is_used) refuse("model.experts.reserved leaves ", rest, " experts that nothing uses");
}

void check_expert_groups(const config::Model& model) {
  const config::Router& router = model.router();
  if (model.experts().count() % router.groups() != 0) {
    refuse("model.router.groups (", router.groups(), ") must divide model.experts.count (",
           model.experts().count(), ")");
  }
  if (!router.has_top_groups()) return;
  if (router.top_groups() > router.groups()) {
    refuse("model.router.top_groups (", router.top_groups(), ") is more than model.router.groups (",
           router.groups(), ")");
  }
  const int usable = model.experts().count() / router.groups() * router.top_groups();
  if (usable < router.top_k()) {
    refuse("model.router.top_groups leaves a token ", usable,
           " experts, but model.router.top_k is ", router.top_k());
  }
  if (reserved_total(model) > 0 && router.top_groups() < router.groups()) {
    refuse("model.router.top_groups and model.experts.reserved cannot both limit the choice");
  }
}

void check_identity_experts(const config::Model& model) {
  const config::Router& router = model.router();
  const int identity = model.experts().identity();
  if (identity == 0) {
    if (router.has_budget()) refuse("model.router.budget needs a model.experts.identity above 0");
    return;
  }
  for (const auto& [is_set, field] : {std::pair(model.experts().count() == 0, "experts.count=0"),
                                      {reserved_total(model) > 0, "experts.reserved"},
                                      {router.groups() > 1, "router.groups"},
                                      {router.capacity_factor() > 0, "router.capacity_factor"}}) {
    if (is_set) refuse("identity experts cannot have model.", field);
  }
  if (router.has_budget() && !router.selection_bias())
    refuse("model.router.budget needs model.router.selection_bias");
  if (const int fewest = std::max(0, router.top_k() - identity);
      experts_per_token(model) <= fewest || experts_per_token(model) >= router.top_k()) {
    refuse("model.router.budget must lie between ", fewest, " and ", router.top_k(),
           ", the fewest and the most real experts that a token can choose");
  }
}

}  // namespace

int router_outputs(const config::Model& model) {
  return model.experts().count() + model.experts().identity();
}

double experts_per_token(const config::Model& model) {
  const config::Router& router = model.router();
  if (model.experts().identity() == 0) return router.top_k();
  return router.has_budget()
             ? router.budget()
             : 1.0 * router.top_k() * model.experts().count() / router_outputs(model);
}

void check_expert_sets(const config::Model& model) {
  check_identity_experts(model);
  if (reserved_total(model) > 0) check_reserved_experts(model);
  if (model.experts().count() > 0) check_expert_groups(model);
}

std::vector<Range> experts_by_modality(const config::Model& model) {
  if (reserved_total(model) == 0) return {};
  std::vector<Range> sets;
  int64_t next = 0;
  for (const int count : reserved_counts(model)) {
    sets.push_back(count > 0 ? Range{next, next + count}
                             : Range{reserved_total(model), model.experts().count()});
    next += count;
  }
  return sets;
}

std::vector<Range> expert_sets(const config::Model& model) {
  std::vector<Range> sets;
  int64_t next = 0;
  for (const int count : reserved_counts(model)) {
    if (count > 0) sets.push_back({next, next + count});
    next += count;
  }
  if (next < router_outputs(model)) sets.push_back({next, router_outputs(model)});
  return sets;
}

}  // namespace moiety
