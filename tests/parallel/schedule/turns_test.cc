#include "parallel/schedule/turns.h"

#include <gmock/gmock.h>

#include "runtime/cpu/device.h"

namespace moiety::test {
namespace {

// Forward writes letters and backward digits, with a yield after each but the last.
std::string order_of_turns(int forward_yields, int backward_yields) {
  cpu::CpuDevice device;
  std::string order;
  Tape earlier;
  for (int turn = backward_yields; turn >= 0; --turn) {
    earlier.on_backward([&order, turn] { order += static_cast<char>('0' + turn); });
    if (turn > 0) earlier.yield();
  }
  Tape later;
  const auto forward = [&] {
    for (int turn = 0; turn <= forward_yields; ++turn) {
      if (turn > 0) later.yield();
      order += static_cast<char>('a' + turn);
    }
  };
  take_turns(device, {later, forward}, {earlier, [&] { earlier.backward(); }});
  EXPECT_FALSE(later.takes_turns());
  return order;
}

TEST(PassesInTurns, AlternateUntilOneEnds) {
  EXPECT_EQ(order_of_turns(2, 2), "a0b1c2");
  EXPECT_EQ(order_of_turns(3, 0), "a0bcd");
  EXPECT_EQ(order_of_turns(1, 3), "a0b123");
  EXPECT_EQ(order_of_turns(0, 2), "a012");
}

}  // namespace
}  // namespace moiety::test
