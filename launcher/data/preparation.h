#pragma once

#include "launcher/config/config.pb.h"
#include "launcher/data/synonyms.h"
#include "launcher/media/reader.h"

namespace moiety {

// What the sources of a dataset share.
struct Preparation {
  Preparation(const config::Run& run, bool trains);

  bool for_training;
  MediaReader media;
  Synonyms synonyms;
};

}  // namespace moiety
