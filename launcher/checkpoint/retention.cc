#include "launcher/checkpoint/retention.h"

#include <set>

#include "absl/strings/str_join.h"
#include "launcher/checkpoint/manifest_file.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

std::string measure_of(const checkpoint::Manifest& manifest) {
  const auto& watched = manifest.run().train().early_stopping().watch();
  return concat(watched.empty() ? "validation_loss" : watched[0], " on ",
                absl::StrJoin(manifest.validation_fingerprints(), ","));
}

}  // namespace

Retention::Retention(const checkpoint::Manifest& job)
    : settings_(job.run().checkpoint()), measure_(measure_of(job)) {}

const Retention::Facts& Retention::facts_of(const std::filesystem::path& checkpoint) {
  const auto [entry, is_new] = known_.try_emplace(checkpoint.filename());
  Facts& facts = entry->second;
  if (!is_new) return facts;
  try {
    const checkpoint::Manifest manifest = read_manifest(checkpoint);
    facts.interim = manifest.interim();
    if (manifest.has_score()) facts.score = manifest.score();
    facts.measure = measure_of(manifest);
  } catch (const InputError&) {
    facts = {};  // a damaged checkpoint is pruned as a regular one
  }
  return facts;
}

std::map<std::string, Retention::Best> Retention::best_of_each_measure(const RunFolder& folder) {
  std::map<std::string, Best> found;
  if (!settings_.keep_best()) return found;
  for (const std::filesystem::path& checkpoint : folder.checkpoints()) {
    const Facts& facts = facts_of(checkpoint);
    if (!facts.score) continue;
    const Best own{checkpoint, *facts.score};
    Best& best = found.try_emplace(facts.measure, own).first->second;
    if (own.score <= best.score) best = own;
  }
  return found;
}

std::optional<Retention::Best> Retention::best(const RunFolder& folder) {
  const std::map<std::string, Best> all = best_of_each_measure(folder);
  return all.contains(measure_) ? std::optional(all.at(measure_)) : std::nullopt;
}

std::vector<std::filesystem::path> Retention::surplus(const RunFolder& folder) {
  std::set<std::filesystem::path> kept;
  for (const auto& [measure, best] : best_of_each_measure(folder)) kept.insert(best.checkpoint);
  const std::vector<std::filesystem::path> newest_first = folder.checkpoints();
  std::vector<std::filesystem::path> found;
  int regular = 0;
  for (const std::filesystem::path& checkpoint : newest_first) {
    const bool is_outdated = facts_of(checkpoint).interim
                                 ? checkpoint != newest_first.front()
                                 : settings_.keep() > 0 && ++regular > settings_.keep();
    if (is_outdated && !kept.contains(checkpoint)) found.push_back(checkpoint);
  }
  return found;
}

}  // namespace moiety
