// The known-answer test, and the doctor's judgement.
#include <gmock/gmock.h>

#include <cmath>

#include "launcher/doctor/examination.h"
#include "launcher/doctor/known_answers.h"
#include "parallel/comm/mpi_communicator.h"
#include "runtime/cpu/onednn.h"
#include "runtime/kernels/update.h"
#include "tests/support/devices.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::StartsWith;

void sgemm_with_a_wrong_corner(const Gemm& product) {
  cpu::onednn_gemm(product);
  product.c.matrix.fp32_row(product.m - 1)[product.n - 1] += 1;
}

void sgemm_that_never_accumulates(const Gemm& product) {
  Gemm changed = product;
  changed.accumulate = false;
  cpu::onednn_gemm(changed);
}

void sgemm_with_a_nan(const Gemm& product) {
  cpu::onednn_gemm(product);
  product.c.matrix.fp32_row(0)[0] = NAN;
}

// A GPU's sizes would take the simulated one too long.
using KnownAnswers = OnDevice;
INSTANTIATE_TEST_SUITE_P(, KnownAnswers, testing::Values(kPlainCpu, "avx512", "cuda"),
                         [](const auto& each) { return "on_" + each.param; });

TEST_P(KnownAnswers, SoundKernelsPass) {
  EXPECT_THAT(wrong_answers(device(), {DType::kF32, DType::kBF16}, Coverage::kEverything),
              IsEmpty());
}

TEST(KnownAnswerFaults, RoundingAtAGpusSizesIsNotAFault) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "plain loops of this size take a sanitizer too long";
#endif
  Tiling tiling = kGpuTiling;
  tiling.grouped_gemm = true;
  cpu::CpuDevice device({.tiling = tiling});
  EXPECT_THAT(wrong_answers(device, {DType::kF32, DType::kBF16}, Coverage::kEverything), IsEmpty());
}

TEST(KnownAnswerFaults, AWrongGemmIsCaughtInEitherPrecision) {
  for (const cpu::Sgemm sgemm :
       {sgemm_with_a_wrong_corner, sgemm_that_never_accumulates, sgemm_with_a_nan}) {
    cpu::CpuDevice device({.sgemm = sgemm});
    EXPECT_THAT(
        wrong_answers(device, {DType::kF32, DType::kBF16}, Coverage::kStartUp),
        AllOf(Contains(StartsWith("fp32 experts: ")), Contains(StartsWith("bf16 experts: ")),
              Contains(StartsWith("bf16 linear: "))));
  }
}

TEST(KnownAnswerFaults, AKernelThatSkipsItsLastRowIsCaught) {
  cpu::KernelTable table = plain_kernels();
  table.runners[kernels::index_of<kernels::AdamW>(kernels::List{})] =
      [](const Launch& launch, Range rows, float* workspace) {
        plain_kernels().runners[launch.kernel](launch, {rows.begin, rows.end - 1}, workspace);
      };
  cpu::CpuDevice device({.kernels = &table});
  const auto wrong = wrong_answers(device, {DType::kBF16}, Coverage::kStartUp);
  EXPECT_THAT(wrong, AllOf(testing::Not(IsEmpty()), Each(StartsWith("bf16 AdamW: "))));
}

Record four_sound_ranks() {
  Record ranks;
  for (int rank = 0; rank < 4; ++rank) {
    ranks.push_back({{"rank", rank},
                     {"host", concat("n", rank / 2)},
                     {"device", "H100"},
                     {"libraries", {{"NCCL", "2.28.9"}}},
                     {"gemm_flops", 700e12 + rank * 10e12},
                     {"host_link_bytes_per_s", 300e9},
                     {"network_bytes_per_s", 40e9}});
  }
  return ranks;
}

TEST(OddRanks, AreNamedWithTheirHostAndFault) {
  Record ranks = four_sound_ranks();
  EXPECT_THAT(odd_ranks(ranks), IsEmpty());
  ranks[1]["gemm_flops"] = 360e12;
  ranks[2]["network_bytes_per_s"] = 10e9;
  ranks[3]["libraries"]["NCCL"] = "2.27.0";
  EXPECT_THAT(odd_ranks(ranks),
              ElementsAre(HasSubstr("rank 1 on n0 is slow: it multiplies matrices at 50%"),
                          HasSubstr("rank 2 on n1 is slow: it sends to other hosts at 25%"),
                          "rank 3 on n1 has NCCL 2.27.0, but rank 0 has 2.28.9"));
}

TEST(OddRanks, AnotherKindOfDeviceIsNotSlow) {
  Record ranks = four_sound_ranks();
  ranks[3].update({{"device", "A100"}, {"gemm_flops", 270e12}});
  EXPECT_THAT(odd_ranks(ranks), IsEmpty());
}

class RanksExamined : public testing::Test {
 protected:
  void SetUp() override {
    if (world.size() < 5) GTEST_SKIP() << "needs mpirun -np 5";
  }

  cpu::Options wrong_gemm_on(int rank) const {
    return {.sgemm = world.rank() == rank ? sgemm_with_a_wrong_corner : nullptr};
  }

  World world;
};

TEST_F(RanksExamined, AWrongKernelStopsAllRanksAtStartUpAndIsNamed) {
  cpu::CpuDevice device(wrong_gemm_on(3));
  EXPECT_THAT([&] { require_right_answers(world, device, DType::kBF16); },
              testing::ThrowsMessage<AgreedFailure>(
                  AllOf(StartsWith("rank 3 on "), HasSubstr("wrong answers. bf16 linear"))));
}

// Changes one bit of whatever rank 2 receives from rank 4.
class GarblingLink final : public Communicator {
 public:
  GarblingLink(const World& world, cpu::CpuDevice& device)
      : Communicator(world, device), cpu_(device), sound_(world, device) {}

 private:
  void post(Exchange messages) override {
    sound_.exchange(messages);
    for (const PeerMessage& message : messages.receives) {
      if (world().rank() != 2 || message.peer != 4) continue;
      cpu_.communication().enqueue([message] { message.data[message.bytes - 1] ^= std::byte{1}; });
    }
  }

  cpu::CpuDevice& cpu_;
  MpiCommunicator sound_;
};

TEST_F(RanksExamined, TheDoctorNamesAWrongKernelAndAWrongLink) {
  cpu::CpuDevice device(wrong_gemm_on(1));
  GarblingLink link(world, device);
  const Record findings = examine(link, small_run(), DType::kF32);
  std::vector<std::string> wrong = findings["wrong"];
  ASSERT_GT(wrong.size(), 1);
  EXPECT_THAT(wrong.back(), AllOf(StartsWith("rank 2 on "), HasSubstr("from rank 4 arrived")));
  wrong.pop_back();
  EXPECT_THAT(wrong, Each(StartsWith("rank 1 on ")));
  for (const Record& row : findings["ranks"]) {
    EXPECT_EQ(row["kernels"], row["rank"] == 1 ? "WRONG" : "right");
    EXPECT_GT(row.at("host_link_bytes_per_s"), 0);
  }
}

}  // namespace
}  // namespace moiety::test
