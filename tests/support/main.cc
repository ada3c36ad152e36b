#include <gtest/gtest.h>

#include "parallel/comm/world.h"

int main(int argc, char** argv) {
  const moiety::MpiSession session;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
