#include "tests/support/program.h"

namespace moiety::test {
namespace {

using CommandStartUp = CommandTest;

// Each takes longer than the whole of a small command.
TEST_F(CommandStartUp, ALoneProcessOnTheCpuStartsNeitherMpiNorCublas) {
  const Outcome outcome = moiety({"train", "run.txtpb", "output=run", "device=CPU"}, 0,
                                 {"OMPI_MCA_pml=absent", "LD_DEBUG=files"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, testing::HasSubstr("libmpi"));
  EXPECT_THAT(outcome.err, testing::Not(testing::HasSubstr("libcublasLt")));
}

}  // namespace
}  // namespace moiety::test
