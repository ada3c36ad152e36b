#include "launcher/generate/prompt_media.h"

#include "launcher/data/example.h"
#include "launcher/media/reader.h"

namespace moiety {

std::vector<Batch> prompts_with_media(const std::vector<Tokens>& prompts,
                                      const std::vector<std::string>& images,
                                      const std::vector<std::string>& clips,
                                      const config::Run& run) {
  const MediaReader reader(run.model(), run.data().media());
  for (const std::string& path : images) reader.check_modality({Modality::kImage, path});
  for (const std::string& path : clips) reader.check_modality({Modality::kAudio, path});
  Tokens all;
  for (const Tokens& prompt : prompts) all.insert(all.end(), prompt.begin(), prompt.end());
  const std::vector<MediaFile> files =
      files_for_marks(all, {images, clips}, {"--image", "--audio"});
  auto file = files.begin();
  std::vector<Batch> batches;
  for (const Tokens& prompt : prompts) {
    JsonRow row;
    row.tokens = prompt;
    row.prompt_length = std::ssize(prompt);
    std::vector<MediaItem> items;
    for (const int32_t token : prompt) {
      if (is_mark(token)) items.push_back(reader.read(*file++));
    }
    batches.push_back(example_of(row, std::move(items), run.model()));
  }
  return batches;
}

}  // namespace moiety
