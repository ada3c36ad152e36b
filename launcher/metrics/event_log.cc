#include "launcher/metrics/event_log.h"

#include <bit>
#include <cstring>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "launcher/metrics/event_tags.h"

namespace moiety {
namespace {

constexpr const char* kEventFileStem = "events.out.tfevents.moiety.";
constexpr size_t kEventSumBytes = sizeof(uint32_t);
constexpr size_t kEventHeaderBytes = sizeof(uint64_t) + kEventSumBytes;

std::string little_endian(auto number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

// Appends the masked CRC-32C that readers expect. Debian 12's Abseil and zlib have no CRC-32C.
std::string with_event_sum(const std::string& bytes) {
  uint32_t sum = ~0U;
  for (const char byte : bytes) {
    sum ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1U) ^ ((sum & 1U) * 0x82F63B78U);
  }
  return bytes + little_endian(std::rotr(~sum, 15) + 0xA282EAD8U);
}

std::string event_record(tensorboard::Event event, int64_t step) {
  event.set_wall_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  event.set_step(step);
  const std::string bytes = event.SerializeAsString();
  return with_event_sum(little_endian(uint64_t{bytes.size()})) + with_event_sum(bytes);
}

// The size of the whole records up to `last_step`.
int64_t kept_event_bytes(std::string_view file, int64_t last_step) {
  std::string_view rest = file;
  while (rest.size() >= kEventHeaderBytes + kEventSumBytes) {
    uint64_t size = 0;
    memcpy(&size, rest.data(), sizeof size);
    tensorboard::Event event;
    if (size == 0 || size > rest.size() - kEventHeaderBytes - kEventSumBytes ||
        !event.ParseFromString(std::string(rest.substr(kEventHeaderBytes, size))) ||
        event.step() > last_step) {
      break;
    }
    rest.remove_prefix(kEventHeaderBytes + size + kEventSumBytes);
  }
  return std::ssize(file) - std::ssize(rest);
}

// Shortens the files of earlier jobs, and names this job's. TensorBoard reads them in the order of
// their names, so those count jobs: hosts' clocks may differ.
std::filesystem::path make_way_for_events(const std::filesystem::path& folder, int64_t last_step) {
  make_folder(folder);
  int64_t jobs = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    absl::string_view number = name;
    int32_t job = 0;
    if (!absl::ConsumePrefix(&number, kEventFileStem) || !absl::SimpleAtoi(number, &job)) continue;
    jobs = std::max<int64_t>(jobs, job);
    const int64_t kept = kept_event_bytes(MappedFile(entry).bytes(), last_step);
    if (std::cmp_less(kept, entry.file_size())) {
      OutputFile(entry, OutputFile::Mode::kOpenOrCreate).truncate(kept);
    }
  }
  return folder / absl::StrFormat("%s%06d", kEventFileStem, jobs + 1);
}

}  // namespace

EventLog::EventLog(const std::filesystem::path& folder, int64_t last_step,
                   const std::string& settings)
    : file_(make_way_for_events(folder, last_step), OutputFile::Mode::kCreateNew) {
  tensorboard::Event version, start, text;
  version.set_file_version("brain.Event:2");
  *text.mutable_summary() = summary_of_text("settings", settings);
  start.mutable_session()->set_starts(true);
  file_.append(event_record(version, 0) + event_record(start, last_step + 1) +
               event_record(text, last_step + 1));
}

void EventLog::append(int64_t step, const std::string& json_line) {
  tensorboard::Event event;
  *event.mutable_summary() = summary_of_metrics(json_line);
  file_.append(event_record(std::move(event), step));
}

}  // namespace moiety
