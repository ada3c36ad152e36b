#include "tests/standin/ptx/grid.h"

#include <algorithm>
#include <cstring>

#include "runtime/base/portable.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/ptx/warp.h"

namespace moiety::standin::ptx {
namespace {

struct RegisterFile : std::vector<Register> {};

std::array<uint64_t, 3> coordinates(uint64_t index, dim3 sizes) {
  return {index % sizes.x, index / sizes.x % sizes.y, index / sizes.x / sizes.y};
}

void broadcast(const WarpState& warp, Special first, const std::array<uint64_t, 3>& values) {
  for (int axis = 0; axis < 3; ++axis) warp.registers[first + axis].fill(values[axis]);
}

}  // namespace

Grid::Grid(const Kernel& kernel, dim3 blocks, dim3 threads, void** arguments)
    : kernel_(kernel), blocks_(blocks), threads_(threads), parameters_(kernel.parameter_bytes) {
  if (thread_count() > kernel.most_threads) {
    report("a launch of ", thread_count(), " threads exceeds the kernel's bound of ",
           kernel.most_threads);
  }
  for (const auto [offset, bytes] : kernel.parameters)
    memcpy(&parameters_[offset], *arguments++, bytes);
}

// The registers that are the same in every block.
void Grid::set_up(const WarpState& warp) const {
  for (const auto [index, bits] : kernel_.constants) warp.registers[index].fill(bits);
  broadcast(warp, kBlockSizeX, {threads_.x, threads_.y, threads_.z});
  broadcast(warp, kGridSizeX, {blocks_.x, blocks_.y, blocks_.z});
  for (uint64_t lane = 0; lane < kWarpSize; ++lane) {
    const auto place = coordinates(warp.first_thread + lane, threads_);
    for (int axis = 0; axis < 3; ++axis) warp.registers[kThreadX + axis][lane] = place[axis];
    warp.registers[kLane][lane] = lane;
    warp.registers[kLanesBelow][lane] = (uint64_t{1} << lane) - 1;
    warp.registers[kLanesUpTo][lane] = (uint64_t{2} << lane) - 1;
  }
}

void Grid::run() const {
  Spaces spaces{parameters_, std::vector<std::byte>(kernel_.shared_bytes),
                std::vector<std::byte>(kernel_.local_bytes * thread_count()), kernel_.local_bytes,
                Shadow(0, {})};
  const int64_t warps = divide_up(thread_count(), kWarpSize);
  auto& registers = never_destroyed<RegisterFile>();
  registers.resize(larger(std::ssize(registers), warps * kernel_.registers));
  std::vector<WarpState> states;
  for (int warp = 0; warp < warps; ++warp) {
    states.push_back({&registers[int64_t{warp} * kernel_.registers], &spaces, warp * kWarpSize});
    set_up(states.back());
  }
  // Backward, since a kernel that wrongly relies on an order relies on the other.
  for (int64_t index = int64_t{blocks_.x} * blocks_.y * blocks_.z - 1; index >= 0; --index) {
    run_block(states, index);
  }
}

void Grid::run_block(const std::vector<WarpState>& states, int64_t index) const {
  execution.begin_block();
  states.front().spaces->shared_shadow = Shadow(kernel_.shared_bytes, {.undefined = 1});
  std::vector<Warp> warps;
  warps.reserve(states.size());
  for (const WarpState& state : states) {
    broadcast(state, kBlockX, coordinates(index, blocks_));
    const int64_t lanes = smaller(kWarpSize, thread_count() - state.first_thread);
    warps.emplace_back(kernel_, state, static_cast<Mask>((uint64_t{1} << lanes) - 1));
  }
  while (true) {
    for (Warp& warp : warps) warp.run();
    if (std::ranges::none_of(warps, &Warp::waits)) return;
    if (std::ranges::any_of(warps, &Warp::has_ended_lanes) && !execution.trusts_threads()) {
      report("in ", Execution::describe(execution.now()),
             ", some threads end while others wait at a barrier");
    }
    execution.pass_block_barrier();
    const bool any = std::ranges::any_of(warps, &Warp::any_holds);
    for (Warp& warp : warps) warp.pass_block_barrier(any);
  }
}

}  // namespace moiety::standin::ptx
