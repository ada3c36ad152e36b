#include "tests/support/lane_simulator.h"

#include <cblas.h>

#include <boost/context/fiber.hpp>

#include "runtime/core/error.h"
#include "runtime/cuda/column_major.h"
#include "runtime/cuda/lane_team.h"
#include "runtime/kernels/all.h"

namespace moiety::test {
namespace {

namespace context = boost::context;

// One team. A lane runs until it must wait, so a missing sync shows as a wrong result; the order
// of lanes alternates, to show it whichever lane should have gone first.
class Lanes {
 public:
  void run(int count, bool reversed, const std::function<void(int)>& body) {
    count_ = count;
    if (count == 1) {
      body(0);
      return;
    }
    std::vector<context::fiber> fibers(count);
    for (int lane = 0; lane < count; ++lane) {
      fibers[lane] =
          context::fiber(std::allocator_arg, stacks_, [&, lane](context::fiber&& caller) {
            callers_[lane] = std::move(caller);
            body(lane);
            return std::move(callers_[lane]);
          });
    }
    for (int waiting = count; waiting > 0;) {
      waiting = 0;
      for (int turn = 0; turn < count; ++turn) {
        context::fiber& fiber = fibers[reversed ? count - 1 - turn : turn];
        fiber = std::move(fiber).resume();
        waiting += fiber ? 1 : 0;
      }
      require(waiting == 0 || waiting == count, "some lanes left a barrier that others wait at");
    }
  }

  void barrier(int lane) {
    if (count_ > 1) callers_[lane] = std::move(callers_[lane]).resume();
  }

  std::array<float, cuda::kMostLanes> shuffled{};
  std::array<float, cuda::kMostLanes / cuda::kWarpLanes> warp_results{};

 private:
  // Keeps stacks for the next team.
  struct Stacks {
    std::shared_ptr<std::vector<context::stack_context>> spare =
        std::make_shared<std::vector<context::stack_context>>();

    context::stack_context allocate() const {
      if (spare->empty()) return context::fixedsize_stack(1 << 16).allocate();
      const context::stack_context stack = spare->back();
      spare->pop_back();
      return stack;
    }
    void deallocate(const context::stack_context& stack) const { spare->push_back(stack); }
  };

  int count_ = 0;
  Stacks stacks_;
  std::array<context::fiber, cuda::kMostLanes> callers_;
};

struct FiberWiring {
  int lane;
  int lanes;
  float* warp_results;
  Lanes* team;

  void sync() const { team->barrier(lane); }

  float shuffle_xor(float value, int distance) const {
    require(distance < cuda::kWarpLanes, "a shuffle cannot leave its warp");
    team->shuffled.at(lane) = value;
    sync();
    value = team->shuffled.at(lane ^ distance);
    sync();
    return value;
  }
};

template <class Storage>
struct CheckedTeam : cuda::LaneTeam<Storage, FiberWiring> {
  Storage* row(const Matrix& matrix, int64_t index) const {
    require(matrix.dtype == dtype_of<Storage>(), "a matrix is not of its launch's type");
    return cuda::LaneTeam<Storage, FiberWiring>::row(matrix, index);
  }
};

void run_teams(const Launch& launch, Range rows,
               const std::function<void(const FiberWiring&, int64_t)>& body) {
  thread_local Lanes team;
  const int lanes = cuda::BlockShape(launch.grid).lanes;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    team.run(lanes, row % 2 == 1,
             [&](int lane) { body({lane, lanes, team.warp_results.data(), &team}, row); });
  }
}

template <class Kernel>
void run_rows(const Launch& launch, Range rows) {
  const auto kernel = launch.unpack<Kernel>();
  run_teams(launch, rows, [&](const FiberWiring& wiring, int64_t row) {
    if (launch.grid.storage == DType::kBF16) {
      kernel(CheckedTeam<BFloat16>{{wiring}}, row);
    } else {
      kernel(CheckedTeam<float>{{wiring}}, row);
    }
  });
}

template <class... Kernels>
constexpr cpu::KernelTable make_table(kernels::TypeList<Kernels...> /*list*/) {
  return {"simulated GPU", {&run_rows<Kernels>...}};
}

void column_major_sgemm(const Gemm& product) {
  const auto [a, b, c, beta, batch] = cuda::to_column_major(product);
  const auto size = [](int64_t value) { return static_cast<int>(value); };
  const int64_t depth = a.transposed ? a.rows : a.columns;
  // cuBLASLt takes the sizes from the three layouts, and refuses them if they disagree.
  require((a.transposed ? a.columns : a.rows) == c.rows &&
              (b.transposed ? b.rows : b.columns) == c.columns &&
              (b.transposed ? b.columns : b.rows) == depth && a.leading >= a.rows &&
              b.leading >= b.rows && c.leading >= c.rows,
          "the layouts meant for cuBLASLt do not agree");
  cblas_sgemm(CblasColMajor, a.transposed ? CblasTrans : CblasNoTrans,
              b.transposed ? CblasTrans : CblasNoTrans, size(c.rows), size(c.columns), size(depth),
              1, static_cast<const float*>(a.data), size(a.leading),
              static_cast<const float*>(b.data), size(b.leading), beta, static_cast<float*>(c.data),
              size(c.leading));
}

}  // namespace

cpu::Options simulated_gpu_options() {
  static constexpr cpu::KernelTable kTable = make_table(kernels::List{});
  Tiling tiling = kGpuTiling;
  tiling.expert_rows = 24;
  tiling.attention_queries = 16;
  tiling.logits = 1;
  tiling.grouped_gemm = true;
  return {.kernels = &kTable, .sgemm = column_major_sgemm, .tiling = tiling};
}

}  // namespace moiety::test
