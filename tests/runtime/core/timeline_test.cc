#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/core/staging.h"
#include "runtime/core/trace.h"
#include "runtime/math/arithmetic.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

MOIETY_ON_EACH_DEVICE(Timelines);

TEST_P(Timelines, NameAndNestTheWorkOfBothLanes) {
  const Tensor values = Tensor::zeros(device(), DType::kF32, {64});
  const Counters before = device().counters();
  Timeline timeline(device());
  {
    const Interval outer(device().compute(), "outer");
    ops::add_into(values, values, values);
    ops::add_into(values, values, values);
  }
  device().communication().wait(device().compute().record());
  {
    const Interval transfer(device().communication(), "transfer");
    device().communication().copy(values.raw(), values.slice({32, 64}).raw(), 32);
  }
  const std::vector<TimedInterval> intervals = timeline.take();

  ASSERT_EQ(intervals.size(), 4);
  const auto& outer = intervals[0];
  const auto& transfer = intervals[3];
  EXPECT_EQ(outer.name + intervals[1].name + intervals[2].name + transfer.name,
            "outerAddAddtransfer");
  EXPECT_EQ(transfer.role, StreamRole::kCommunication);
  EXPECT_TRUE(std::ranges::is_sorted(std::array{0.0, outer.begin_s, intervals[1].begin_s,
                                                intervals[1].end_s, intervals[2].begin_s,
                                                intervals[2].end_s, outer.end_s, transfer.end_s}));
  EXPECT_NEAR(outer.own_s + intervals[1].own_s + intervals[2].own_s, outer.end_s - outer.begin_s,
              1e-9);
  const Counters counted = device().counters() - before;
  EXPECT_EQ(counted.launches, 2);
  EXPECT_EQ(counted.host_waits, 0);

  values.clear();
  const std::vector<TimedInterval> later = timeline.take();
  ASSERT_EQ(later.size(), 1);
  EXPECT_GE(later[0].begin_s, outer.end_s);
}

TEST_P(Timelines, HostPoolHoldsWhatTheCopyingStreamPutsThere) {
  const std::vector<float> values{1, 2, 3};
  const Tensor source = Tensor::from_host(device(), values);
  const Counters before = device().counters();
  std::byte* host = device().host_pool().allocate(source.bytes());
  device().copying().wait(device().compute().record());
  device().copying().copy(host, source.raw(), source.bytes());
  device().copying().synchronize();
  EXPECT_EQ(memcmp(host, values.data(), source.bytes()), 0);
  const Counters counted = device().counters() - before;
  EXPECT_EQ(counted.host_waits, 1);
  EXPECT_EQ(counted.system_allocations, 1);
  device().host_pool().release(host);
  device().host_pool().trim();
  EXPECT_EQ(device().host_pool().bytes_reserved(), 0);
}

TEST(Trace, SumsOwnTimeAndWritesMicroseconds) {
  const std::vector<TimedInterval> intervals{{"outer", StreamRole::kCompute, 1, 5, 1},
                                             {"GEMM", StreamRole::kCompute, 1, 2, 1},
                                             {"GEMM", StreamRole::kCompute, 3, 5, 2},
                                             {"a \"send\"", StreamRole::kCommunication, 2, 9, 7}};
  EXPECT_EQ(time_table(time_by_name(intervals, StreamRole::kCompute)),
            "        ms   share    calls  name\n"
            "  3000.000   75.0%        2  GEMM\n"
            "  1000.000   25.0%        1  outer\n");
  const auto events = nlohmann::json::parse(chrome_trace(intervals, 3))["traceEvents"];
  EXPECT_EQ(events[2]["args"]["name"], "communication");
  EXPECT_EQ(events.back(), (nlohmann::json{{"name", "a \"send\""},
                                           {"ph", "X"},
                                           {"pid", 3},
                                           {"tid", events[2]["tid"]},
                                           {"ts", 2e6},
                                           {"dur", 7e6}}));
}

TEST(Staging, NeverOverwritesBytesThatAreStillOnTheirWay) {
  const auto device = make_jittery_cpu(5);
  std::vector<std::byte> ring(256);
  Staging staging(device->compute(), ring);
  std::vector<int32_t> values(5000);
  std::iota(values.begin(), values.end(), 0);
  const Tensor target(*device, DType::kI32, {std::ssize(values)});
  for (int64_t first = 0, turn = 0; first < target.size(); ++turn) {
    const int64_t count = smaller(turn * 7 % 90, target.size() - first);
    const std::vector piece(values.begin() + first, values.begin() + first + count);
    staging.upload(target.data<int32_t>() + first, piece.data(), count * size_of(DType::kI32));
    if (turn == 3) {
      EXPECT_EQ(device->counters().host_waits, 0) << "the ring is not full yet";
    }
    first += count;
  }
  EXPECT_EQ(target.to_host<int32_t>(), values);
}

}  // namespace
}  // namespace moiety::test
