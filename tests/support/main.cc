#include <gtest/gtest.h>

#include <optional>

#include "parallel/comm/world.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // The machines of tools/emulate lack Open MPI's components.
  std::optional<moiety::MpiSession> session;
  if (std::string_view(argv[argc - 1]) != "--without-mpi") session.emplace();
  return RUN_ALL_TESTS();
}
