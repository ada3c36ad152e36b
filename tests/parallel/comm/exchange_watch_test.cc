#include "parallel/comm/exchange_watch.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "parallel/comm/waits.h"

namespace moiety::test {
namespace {

// Whether that comes to be the collective which the watchdog sees, or with "" that it sees none.
bool comes_to_wait_in(const std::string& name) {
  for (int look = 0; look < 10'000; ++look) {
    const std::optional<Wait> wait = WatchedWait::worst();
    if ((wait ? wait->what : "") == name) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return false;
}

TEST(ExchangeWatch, ShowsOnlyAnExchangeThatHasBegunAndNotEnded) {
  std::atomic<int> passed = 0;
  const auto mark = [&](int place) { return [&passed, place] { return passed >= place; }; };
  ExchangeWatch watch;
  watch.add("the first", 600, mark(1), mark(2));
  watch.add("the second", 600, mark(3), mark(4));
  for (const char* name : {"", "the first", "", "the second", ""}) {
    EXPECT_TRUE(comes_to_wait_in(name)) << passed;
    ++passed;
  }
}

TEST(ExchangeWatch, ASlowAnswerIsAWaitOnlyUntilItComesAndHoldsUpNoExchange) {
  std::promise<void> answer;
  const auto slow = [answered = answer.get_future().share()] {
    answered.wait();
    return false;
  };
  ExchangeWatch watch;
  watch.add("the first", 600, slow, slow);
  EXPECT_TRUE(comes_to_wait_in("the first"));
  watch.add("the second", 600, slow, slow);
  answer.set_value();
  EXPECT_TRUE(comes_to_wait_in(""));
}

}  // namespace
}  // namespace moiety::test
