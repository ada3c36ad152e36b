#include "launcher/checkpoint/saver.h"

#include <chrono>
#include <random>

namespace moiety {
namespace {

constexpr const char* kSaving = "saving a checkpoint";

double seconds_for(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Saver::Saver(const config::Checkpoint& settings, RunFolder folder, const LocalModel& model,
             std::function<void(const Saved&)> on_saved)
    : settings_(settings),
      folder_(std::move(folder)),
      world_(model.world()),
      on_saved_(std::move(on_saved)),
      job_(world_.broadcast(concat(std::hex, std::random_device()()), 0, kSaving)),
      writer_(model) {}

void Saver::prepare(const ShardedOptimizer& optimizer) {
  if (settings_.background()) world_.together(kSaving, [&] { writer_.prepare_to_copy(optimizer); });
}

void Saver::start(checkpoint::Manifest manifest, const ShardedOptimizer& optimizer, bool last) {
  finish();
  manifest_ = std::move(manifest);
  partial_ = folder_.partial_checkpoint(manifest_.step(), job_);
  saved_ = {folder_.checkpoint(manifest_.step())};
  saved_.stall_s = seconds_for([&] {
    or_clean_up([&] {
      if (settings_.background() && !last) {
        task_ = std::async(std::launch::async, [this, write = writer_.copy(optimizer, partial_)] {
          saved_.write_s = seconds_for([&] { written_ = write(); });
        });
      } else {
        saved_.write_s = seconds_for([&] { written_ = writer_.write(optimizer, partial_); });
      }
    });
  });
  stage_ = Stage::kWriting;
}

void Saver::poll() {
  if (stage_ == Stage::kIdle) return;
  const bool busy =
      task_.valid() && task_.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  if (world_.minimum(busy ? 0 : 1, kSaving) == 1) advance();
}

void Saver::finish() {
  while (stage_ != Stage::kIdle) advance();
}

void Saver::abandon(int64_t step) {
  if (stage_ != Stage::kWriting || manifest_.step() != step) return;
  stage_ = Stage::kIdle;
  world_.together(kSaving, [&] { task_ = {}; });
  if (world_.leads()) folder_.remove_partial_checkpoints();
}

void Saver::advance() {
  const Stage ended = std::exchange(stage_, Stage::kIdle);
  or_clean_up([&] {
    if (task_.valid()) task_.get();
  });
  if (ended == Stage::kWriting) {
    combine_checksums();
    if (world_.leads()) task_ = std::async(std::launch::async, [this] { publish(); });
    stage_ = Stage::kPublishing;
    return;
  }
  longest_save_s_ = std::max(longest_save_s_, saved_.stall_s + saved_.write_s);
  on_saved_(saved_);
}

void Saver::combine_checksums() {
  for (checkpoint::File& file : written_.files) {
    world_.exclusive_or(
        {file.mutable_block_crc32()->mutable_data(), static_cast<size_t>(file.block_crc32_size())},
        kSaving);
    saved_.bytes += file.bytes();
    *manifest_.add_files() = file;
  }
  std::array written{static_cast<double>(written_.bytes)};
  world_.sum(written, kSaving);
  require(static_cast<int64_t>(written[0]) == saved_.bytes,
          "the ranks' slices do not hold each element of the state once");
}

void Saver::publish() const {
  write_manifest(partial_, manifest_);
  folder_.publish(partial_, manifest_.step());
  // Weights whose gradient was not finite must not push out any that may be the last sound ones.
  if (settings_.keep() > 0 && manifest_.skipped_in_a_row() == 0) folder_.prune(settings_.keep());
}

void Saver::or_clean_up(const std::function<void()>& action) {
  try {
    world_.together(kSaving, action);
  } catch (const AgreedFailure& failure) {
    world_.together(kSaving, [&] { task_ = {}; });
    if (world_.leads()) folder_.remove_partial_checkpoints();
    throw AgreedFailure(concat("saving step ", manifest_.step(), " failed: ", failure.what(),
                               ". Earlier checkpoints are whole"),
                        1);
  }
}

}  // namespace moiety
