// The bytes that each kernel moves, but for weights, tables and indices. The stand-in's test
// `Declarations` holds them to what the kernels touch.
#include <algorithm>

#include "runtime/core/stream.h"
#include "runtime/kernels/all.h"

namespace moiety {
namespace kernels {
namespace {

constexpr int64_t kFp32 = size_of(DType::kF32);

// A launch's sizes. `value` and `grid` are bytes.
struct Extent {
  int64_t rows;
  int64_t value;   // in the storage type
  int64_t values;  // one for each row and column
  int64_t grid = values * value;

  explicit Extent(const Grid& of)
      : rows(of.rows), value(size_of(of.storage)), values(of.rows * of.width) {}
};

int64_t count_present(const auto&... matrices) { return (int64_t{matrices.present()} + ...); }

// Most kernels read and write each element of their grid.
int64_t bytes_of(const auto& /*kernel*/, Extent all) { return 2 * all.grid; }

int64_t bytes_of(const Add& it, Extent all) { return 3 * it.count * all.value; }
int64_t bytes_of(const CastFromFloat& it, Extent all) { return it.count * (kFp32 + all.value); }
int64_t bytes_of(const CastToFloat& it, Extent all) { return it.count * (kFp32 + all.value); }
int64_t bytes_of(const SplitFloats& it, Extent all) {
  return all.values * (kFp32 + it.terms * all.value);
}
int64_t bytes_of(const SumTerms& it, Extent all) {
  return (1 + it.terms + (it.added.stride > 0 ? 1 : 0)) * all.grid;
}
int64_t bytes_of(const ScaleAndAdd& it, Extent all) { return (it.adds ? 3 : 2) * all.grid; }
int64_t bytes_of(const ScaleRows& it, Extent all) {
  return (2 + count_present(it.other)) * all.grid;
}
int64_t bytes_of(const Dequantize& it, Extent all) {
  return all.grid + all.rows * it.in.layout.words() * kFp32;
}
int64_t bytes_of(const RowsToFp8& /*kernel*/, Extent all) {
  return all.rows * (kFp8Block * (all.value + 1) + kFp32);
}
int64_t bytes_of(const WeightsToFp8& it, Extent all) {
  return all.rows * kFp8Block * kFp8Block * (all.value + count_present(it.out, it.transposed));
}

// With `starts`, only the device knows the rows. Callers take about as many for a part as parts.
int64_t bytes_of(const SumSegments& it, Extent all) {
  const int64_t sums = all.rows / divide_up(it.width, it.strip) * it.width;
  const int64_t terms = it.starts == nullptr ? sums / it.parts * it.unit : sums * it.parts;
  return terms * all.value + sums * kFp32 * (it.accumulate ? 2 : 1);
}
int64_t bytes_of(const SumBlocks& it, Extent /*all*/) { return it.count * kFp32; }
int64_t bytes_of(const SumSquares& it, Extent /*all*/) { return it.list.elements * kFp32; }
// Only the device has each entry's number of terms.
int64_t bytes_of(const SumListed& it, Extent /*all*/) { return 2 * it.list.elements * kFp32; }
int64_t bytes_of(const CopyListed& it, Extent all) { return 2 * it.list.elements * all.value; }
int64_t bytes_of(const MoveHeads& it, Extent all) { return (it.adds ? 3 : 2) * all.grid; }
int64_t bytes_of(const SumBySlot& it, Extent all) {
  const int64_t rows = it.block.gates == nullptr ? it.rows : it.rows / it.block.top_k;
  return rows * it.width * all.value + all.values * 2 * kFp32;
}

int64_t bytes_of(const GatherRows& it, Extent all) { return all.grid + all.grid / it.top_k; }
int64_t bytes_of(const SpreadRows& it, Extent all) {
  return (smaller(all.rows, it.block.size()) + it.block.size()) * it.width * all.value;
}
int64_t bytes_of(const SumGathered& it, Extent all) { return (1 + it.top_k) * all.grid; }
// In text, about a third of the rows are the first with their key, and a third are in long runs.
int64_t bytes_of(const AddRowsByKey& it, Extent all) {
  return all.values * ((3 - count_present(it.continued)) * all.value + 2 * kFp32) / 3;
}
int64_t bytes_of(const SumContinuedKeys& it, Extent all) {
  return it.count * it.width * all.value / 3;
}

int64_t bytes_of(const RmsNorm& it, Extent all) { return (it.branch.present() ? 4 : 2) * all.grid; }
int64_t bytes_of(const RmsNormBackward& it, Extent all) {
  return it.width * (it.rows * (3 + count_present(it.carried)) * all.value + all.rows * kFp32);
}
int64_t bytes_of(const LayerNorm& it, Extent all) { return bytes_of(it.norm, all); }
int64_t bytes_of(const LayerNormBackward& it, Extent all) {
  return bytes_of(it.norm, all) + all.rows * it.norm.width * kFp32;
}
int64_t bytes_of(const GroupNorm& it, Extent all) { return 2 * it.positions * all.grid; }
int64_t bytes_of(const GroupNormBackward& it, Extent all) {
  return 3 * it.norm.positions * all.grid;
}
int64_t bytes_of(const NormAndRotate& /*kernel*/, Extent all) { return 4 * all.grid; }  // of pairs
int64_t bytes_of(const NormAndRotateBackward& it, Extent all) {
  return it.heads.width * (3 * it.count * all.value + all.rows * kFp32);
}

int64_t bytes_of(const MaskedSoftmax& /*kernel*/, Extent all) {
  return all.values * (kFp32 + all.value);
}
int64_t bytes_of(const MaskedSoftmaxBackward& /*kernel*/, Extent all) {
  return 2 * all.values * (kFp32 + all.value);
}
int64_t bytes_of(const LargestScores& it, Extent all) {
  return all.rows * std::clamp<int64_t>(it.diagonal + it.queries / 2, 0, it.keys) * kFp32;
}

int64_t bytes_of(const SwiGlu& /*kernel*/, Extent all) { return 3 * all.grid; }
int64_t bytes_of(const SwiGluBackward& it, Extent all) {
  return (5 + count_present(it.forward.out)) * all.grid;
}
int64_t bytes_of(const GateRowsBackward& /*kernel*/, Extent all) { return 3 * all.grid; }
int64_t bytes_of(const Activate& it, Extent all) { return (it.gated ? 3 : 2) * all.grid; }
int64_t bytes_of(const ActivateBackward& it, Extent all) {
  return ((it.forward.gated ? 5 : 3) + count_present(it.forward.out)) * all.grid;
}
int64_t bytes_of(const LearnedCurveBackward& it, Extent all) { return bytes_of(it.forward, all); }
int64_t bytes_of(const AddExpertBiasBackward& it, Extent all) {
  return all.grid / it.forward.block.top_k;
}

int64_t bytes_of(const CrossEntropy& it, Extent all) {
  return 2 * (all.grid + count_present(it.scaled) * all.rows * it.input_width * all.value);
}
int64_t bytes_of(const TwoPassCrossEntropy& it, Extent all) {
  return (it.with_gradient ? 2 + count_present(it.added) : 1) * all.grid;
}
int64_t bytes_of(const Distill& it, Extent all) { return (it.with_gradient ? 3 : 2) * all.grid; }
int64_t bytes_of(const MixOutputs& it, Extent all) { return (1 + it.k) * all.grid; }
int64_t bytes_of(const MixOutputsBackward& it, Extent all) {
  return (1 + 2 * it.forward.k) * all.grid;
}
int64_t bytes_of(const Route& it, Extent all) {
  return (1 + count_present(it.scores.scores)) * all.grid + all.rows * 2 * it.top_k.k * kFp32;
}
int64_t bytes_of(const SumShares& it, Extent all) { return (1 + it.parts) * all.grid; }

int64_t bytes_of(const AdamW& it, Extent all) {
  return it.list.elements * (8 * kFp32 + (all.value == kFp32 ? 0 : all.value));
}
int64_t bytes_of(const MuonDirection& /*kernel*/, Extent all) { return all.values * 4 * kFp32; }
int64_t bytes_of(const MuonNormalize& /*kernel*/, Extent all) {
  return all.values * (2 * kFp32 + all.value);
}
int64_t bytes_of(const MirrorStrips& it, Extent all) {
  return all.rows / divide_up(it.size, MirrorStrips::kRows) * it.size * (it.size - it.strip) * all.value;
}
int64_t bytes_of(const MuonPolynomial& /*kernel*/, Extent all) {
  return all.values * (kFp32 + 2 * all.value);
}
int64_t bytes_of(const MuonStep& /*kernel*/, Extent all) {
  return all.values * 2 * kFp32 + (all.value == kFp32 ? 1 : 2) * all.grid;
}

template <class... Kernels>
int64_t bytes_in(TypeList<Kernels...> /*list*/, const Launch& launch) {
  static constexpr std::array kCounters{
      +[](const Launch& each) { return bytes_of(each.unpack<Kernels>(), Extent(each.grid)); }...};
  return kCounters.at(launch.kernel)(launch);
}

}  // namespace
}  // namespace kernels

double bytes_moved(const Launch& launch) {
  return static_cast<double>(kernels::bytes_in(kernels::List{}, launch));
}

}  // namespace moiety
