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
  return all.rows / divide_up(it.size, MirrorStrips::kRows) * it.size * (it.size - it.strip) *
         all.value;
}
int64_t bytes_of(const MuonPolynomial& /*kernel*/, Extent all) {
  return all.values * (kFp32 + 2 * all.value);
}
int64_t bytes_of(const MuonStep& /*kernel*/, Extent all) {
  return all.values * 2 * kFp32 + (all.value == kFp32 ? 1 : 2) * all.grid;
}

int64_t bytes_of(const CapLogits& it, Extent all) {
  return (2 + count_present(it.slopes)) * all.grid;
}
int64_t bytes_of(const AddIdentity& /*kernel*/, Extent all) { return 3 * all.grid; }
int64_t bytes_of(const IndexScores& it, Extent all) { return (it.index.heads + 1) * all.grid; }
int64_t bytes_of(const ListKeys& /*kernel*/, Extent all) { return all.grid; }
int64_t bytes_of(const SelectKeys& it, Extent all) {
  return all.grid + all.rows * (it.top_k + 4 * SelectKeys::kSegments) * kFp32;
}
int64_t bytes_of(const IndexerLoss& it, Extent all) {
  return all.values * (it.index.heads + 4) * kFp32 +
         count_present(it.dproducts) * it.index.heads * all.grid;
}
int64_t bytes_of(const SelectedSoftmax& it, Extent all) {
  return all.values * (it.backward ? 3 * kFp32 + 2 * all.value : 2 * kFp32 + all.value);
}
int64_t bytes_of(const SumHeads& it, Extent all) {
  return it.heads * all.grid + all.values * kFp32;
}
int64_t bytes_of(const GatedNorm& /*kernel*/, Extent all) { return 3 * all.grid; }
int64_t bytes_of(const GatedNormBackward& it, Extent all) {
  return 5 * it.rows * it.forward.groups * it.forward.size * all.value + all.values * kFp32;
}
int64_t bytes_of(const GateElements& it, Extent all) {
  return (it.dgates.present() ? 5 : 3) * all.grid;
}
int64_t bytes_of(const Convolve& it, Extent all) {
  return all.grid + all.values * kFp32 * (it.backward ? 2 : 1);
}
int64_t bytes_of(const ConvolveBackward& /*kernel*/, Extent all) {
  return all.grid + all.values * kFp32;
}
int64_t bytes_of(const ConvolutionWeightGradients& it, Extent all) {
  return all.values *
         (ConvolutionWeightGradients::kRows * (all.value + kFp32) + it.convolution.taps * kFp32);
}
int64_t bytes_of(const NormalizeKeys& it, Extent all) {
  return (2 + count_present(it.dmixed)) * all.grid;
}
int64_t bytes_of(const ScanGates& it, Extent all) {
  return int64_t{it.scan.rows} * it.scan.heads *
         (2 * kFp32 + count_present(it.a, it.b) * all.value);
}
int64_t bytes_of(const ScanGatesBackward& it, Extent all) { return 2 * bytes_of(it.forward, all); }

template <class Kernel>
KernelWork work_of_kernel(const Kernel& kernel, Extent all) {
  return {.bytes = static_cast<double>(bytes_of(kernel, all))};
}

// How often a kernel of the scan meets each kind of array.
struct ScanUse {
  int64_t keys, values, inverses, states;
};

// Its products have the sizes of those arrays, each with a row of a chunk.
KernelWork work_of_scan(const Scan& scan, ScanUse moved, ScanUse multiplied) {
  const auto total = [&](ScanUse use, int64_t for_state) {
    return static_cast<double>(scan.rows) *
               static_cast<double>(use.keys * scan.key_heads * scan.key_size +
                                   scan.heads *
                                       (use.values * scan.value_size + use.inverses * kScanRows)) +
           static_cast<double>(use.states * for_state * scan.heads * scan.key_size *
                               scan.value_size);
  };
  const int64_t states = scan.chunk_count - scan.document_count;
  return {.flops = 2 * kScanRows * total(multiplied, states),
          .bytes = kFp32 * total(moved, states)};
}

KernelWork work_of_kernel(const InvertChunks& it, Extent /*all*/) {
  return work_of_scan(it.scan, {1, 0, 1, 0}, {1, 0, 0, 0});
}
KernelWork work_of_kernel(const CarryStates& it, Extent /*all*/) {
  const int64_t delta = it.scan.delta_rule ? 1 : 0;
  return work_of_scan(it.scan, {1, 2, delta, 1}, {0, delta, 0, 1 + delta});
}
KernelWork work_of_kernel(const ScanOutputs& it, Extent /*all*/) {
  return work_of_scan(it.scan, {2, 3, 0, 1}, {1, 1, 0, 1});
}
KernelWork work_of_kernel(const ScanOutputsBackward& it, Extent /*all*/) {
  return work_of_scan(it.scan, {2, 2, 0, 0}, {1, 1, 0, 0});
}
KernelWork work_of_kernel(const CarryStatesBackward& it, Extent /*all*/) {
  const int64_t delta = it.scan.delta_rule ? 1 : 0;
  return work_of_scan(it.scan, {2, 3, delta, 1}, {0, delta, 0, 2 + delta});
}
KernelWork work_of_kernel(const ScanInputsBackward& it, Extent /*all*/) {
  const int64_t delta = it.scan.delta_rule ? 1 : 0;
  return work_of_scan(it.scan, {4, 5, 0, 2}, {3 + 3 * delta, 1 + delta, 0, 2 + delta});
}

template <class... Kernels>
KernelWork work_among(TypeList<Kernels...> /*list*/, const Launch& launch) {
  static constexpr std::array kCounters{+[](const Launch& each) {
    return work_of_kernel(each.unpack<Kernels>(), Extent(each.grid));
  }...};
  return kCounters.at(launch.kernel)(launch);
}

}  // namespace
}  // namespace kernels

DeclaredWork work_in(const Launch& launch) {
  return {kernels::work_among(kernels::List{}, launch)};
}

}  // namespace moiety
