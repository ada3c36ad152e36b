#include "launcher/data/preparation.h"

#include "launcher/data/text.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

Synonyms read_synonyms(const config::Augment::Text& settings) {
  if (Synonyms::is_on(settings) == settings.synonyms().empty()) {
    refuse("data.augment.text needs both a file of synonyms and a chance to replace or insert");
  }
  if (!Synonyms::is_on(settings)) return {{}, ""};
  const std::string list = read_small_file(settings.synonyms());
  return {settings, checked_text({settings.synonyms(), list})};
}

}  // namespace

Preparation::Preparation(const config::Run& run, bool trains)
    : for_training(trains),
      media(run.model(), run.data().media(), run.data().augment()),
      synonyms(read_synonyms(trains ? run.data().augment().text() : config::Augment::Text())) {}

}  // namespace moiety
