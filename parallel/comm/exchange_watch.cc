#include "parallel/comm/exchange_watch.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moiety {
namespace {

constexpr std::chrono::milliseconds kBetweenLooks(20);
// A rank that is only computing must not seem to wait, just because it is being asked.
constexpr std::chrono::milliseconds kTimeToAnswer(250);

}  // namespace

void ExchangeWatch::add(const char* name, double timeout_s, Mark began, Mark ended) {
  const std::lock_guard lock(mutex_);
  added_.push_back({{name, timeout_s}, std::move(began), std::move(ended)});
  if (!thread_.joinable()) thread_ = std::thread([this] { follow(); });
}

void ExchangeWatch::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_one();
  if (thread_.joinable()) thread_.join();  // if a mark blocks it, the watchdog ends the job
}

void ExchangeWatch::follow() {
  std::deque<Posted> unfinished;
  while (take_added(unfinished)) {
    try {
      while (!unfinished.empty() && has_ended(unfinished.front())) unfinished.pop_front();
    } catch (const std::exception& error) {
      const Wait& wait = unfinished.front().wait;
      watched_.set(Wait{.what = wait.what, .timeout_s = wait.timeout_s, .fault = error.what()});
      return;
    }
    if (unfinished.empty()) watched_.set(std::nullopt);
  }
  watched_.set(std::nullopt);
}

bool ExchangeWatch::take_added(std::deque<Posted>& unfinished) {
  std::unique_lock lock(mutex_);
  if (stopped_.wait_for(lock, kBetweenLooks, [&] { return stopping_; })) return false;
  std::ranges::move(added_, std::back_inserter(unfinished));
  added_.clear();
  return true;
}

bool ExchangeWatch::has_ended(Posted& exchange) {
  if (exchange.seen_running) return exchange.ended();
  exchange.wait.since = std::chrono::steady_clock::now() + kTimeToAnswer;
  watched_.set(exchange.wait);
  if (exchange.ended()) return true;
  exchange.seen_running = exchange.began();
  exchange.wait.since -= kTimeToAnswer;
  watched_.set(exchange.seen_running ? std::optional(exchange.wait) : std::nullopt);
  return false;
}

}  // namespace moiety
