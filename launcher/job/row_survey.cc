#include "launcher/job/row_survey.h"

#include "launcher/data/formats.h"
#include "launcher/data/source_kinds.h"
#include "launcher/data/token_record.h"

namespace moiety {

bool holds_whole_rows(const config::Source& source, const config::Run& run) {
  return contents_of(source, run) == Contents::kRowsOfIds;
}

RowSurvey survey_rows(config::Run run, int32_t least_length, int32_t most_length) {
  constexpr int64_t kRoundedTo = 64;
  const config::Data given = run.data();
  run.clear_data();
  run.mutable_data()->set_sequence_length(most_length);
  const Preparation preparation(run, false, SourcePart());
  RowSurvey survey;
  int64_t length = least_length;
  for (const auto* sources : {&given.train(), &given.validation()}) {
    check_token_records(*sources, run);
    for (const config::Source& source : *sources) {
      if (!holds_whole_rows(source, run)) continue;
      Findings unreported;  // the dataset that is opened next finds the same
      const SourceSize extent = open_source(source, run, preparation, unreported)->extent();
      if (extent.longest > length) length = divide_up(extent.longest, kRoundedTo) * kRoundedTo;
      if (sources != &given.train()) continue;
      survey.fewest_rows =
          survey.training_rows == 0 ? extent.rows : smaller(survey.fewest_rows, extent.rows);
      survey.training_rows += extent.rows;
    }
  }
  survey.length = static_cast<int32_t>(smaller(length, most_length));
  return survey;
}

}  // namespace moiety
