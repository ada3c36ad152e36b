// Every kernel, by name. Each back end compiles the whole list; all.h has the definitions.
#pragma once

#include <cstddef>
#include <type_traits>

namespace moiety::kernels {

template <class... Kernels>
struct TypeList {
  static constexpr size_t kSize = sizeof...(Kernels);
};

// clang-format off
using List = TypeList<
    struct Add, struct AddBias, struct CastFromFloat, struct CastToFloat, struct SplitFloats,
    struct SumTerms,
    struct SumSegments, struct SumBlocks, struct AddToTotals,
    struct SumSquares, struct AddRunsToTotals, struct SumListed, struct CopyListed,
    struct SumContinuedKeys, struct MoveHeads,
    struct IndexGroups, struct GatherRows, struct SpreadRows, struct ScatterRows, struct SumGathered,
    struct AddRowsByKey, struct DescribeGroups,
    struct RmsNorm, struct RmsNormBackward,
    struct NormAndRotate, struct NormAndRotateBackward,
    struct MaskedSoftmax, struct MaskedSoftmaxBackward, struct AddSinks, struct AddSinksBackward,
    struct AddExpertBias, struct AddExpertBiasBackward, struct SumBySlot, struct ScaleAndAdd,
    struct SumGateParts, struct Quantize, struct Dequantize,
    struct SwiGlu, struct SwiGluBackward, struct GateRows, struct GateRowsBackward,
    struct LayerNorm, struct LayerNormBackward, struct GroupNorm, struct GroupNormBackward,
    struct UnitLength, struct AddScoreBias, struct ScoreBiasBackward, struct MixRows,
    struct Activate, struct ActivateBackward, struct LearnedCurveBackward,
    struct ScaleRows, struct Dropout, struct SquaredError, struct AddOne, struct ScaleGates,
    struct ScaleColumns, struct CapLogits, struct KeepRealChoices, struct AddIdentity,
    struct Unpair, struct IndexScores, struct ListKeys, struct SelectKeys, struct IndexerLoss,
    struct SelectedSoftmax, struct SumHeads,
    struct CrossEntropy, struct TwoPassCrossEntropy, struct ScaleEachRow, struct Distill,
    struct Candidates, struct Route, struct RouteBackward,
    struct KeyBySequence, struct DropOverCapacity, struct TallyLoad, struct SumCounts,
    struct SumShares, struct BalanceLosses, struct AddRouterLosses,
    struct MixOutputs, struct MixOutputsBackward, struct SquaredCosines, struct MeanOfPairs,
    struct ChooseDestinations, struct KeyByPeer, struct AddressRows, struct NumberChoices,
    struct Convolve, struct KeepHistory, struct ConvolveBackward, struct ConvolutionWeightGradients,
    struct NormalizeKeys, struct ScanGates, struct ScanGatesBackward,
    struct InvertChunks, struct CarryStates, struct ScanOutputs,
    struct ScanOutputsBackward, struct CarryStatesBackward, struct ScanInputsBackward,
    struct GatedNorm, struct GatedNormBackward, struct GateElements,
    struct Initialize, struct AdamW, struct ScaleWeights, struct LargestScores,
    struct MuonDirection, struct MuonNorms, struct MuonNormalize, struct MirrorStrips,
    struct MuonPolynomial, struct MuonStep>;
// clang-format on

template <class Kernel, class First, class... Rest>
constexpr size_t index_of(TypeList<First, Rest...> /*list*/) {
  if constexpr (std::is_same_v<Kernel, First>) {
    return 0;
  } else {
    return 1 + index_of<Kernel>(TypeList<Rest...>{});
  }
}

}  // namespace moiety::kernels
