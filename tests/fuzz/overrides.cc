// Each line is a key=value argument.
#include "launcher/config/config.pb.h"
#include "launcher/config/parse.cc"
#include "launcher/config/schema.cc"
#include "runtime/io/file.cc"
#include "tests/fuzz/fuzz.h"

void fuzz(std::string_view input) {
  moiety::config::Run run;
  for (const auto line : absl::StrSplit(std::string(input), '\n')) {
    moiety::apply_override(std::string(line), run);
  }
  moiety::check_limits(run);
  moiety::fill_defaults(run);
  moiety::config::Run again;
  moiety::require(google::protobuf::TextFormat::ParseFromString(moiety::to_text(run), &again),
                  "the saved configuration cannot be read back");
}
