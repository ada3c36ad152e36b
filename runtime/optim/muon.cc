#include "runtime/optim/muon.h"

#include <algorithm>
#include <map>

#include "runtime/kernels/muon.h"
#include "runtime/math/tables.h"

namespace moiety {
namespace {

constexpr int kNewtonSchulzSteps = 5;
// The most scratch space, unless a single matrix needs more.
constexpr int64_t kMuonScratchBytes = 256 << 20;

// The side of the Gram matrix.
int64_t shorter_side(MatrixShape shape) { return smaller(shape.rows, shape.columns); }

// A symmetric product is computed in strips of rows, each from the diagonal on. Thinner strips
// would skip more, but make slower GEMMs.
int64_t symmetric_strip(int64_t size) {
  return round_up(divide_up(size, std::clamp<int64_t>(size / 128, 1, 4)),
                  kernels::MirrorStrips::kRows);
}

// How many matrices have scratch space at once, and how they share it.
struct MuonBatching {
  int64_t slots;
  bool as_tasks;  // a thread for each matrix, in place of all threads or a whole GPU for a batch

  MuonBatching(MatrixShape shape, int64_t count, DType precision, const Tiling& tiling,
               int workers) {
    const int64_t fit = larger(1, kMuonScratchBytes / slot_bytes(shape, precision, tiling));
    as_tasks = tiling.small_tasks && workers <= fit;
    slots = as_tasks ? workers : tiling.small_tasks ? 1 : smaller(count, fit);
  }

  static int64_t slot_bytes(MatrixShape shape, DType precision, const Tiling& tiling) {
    const int64_t gram = shorter_side(shape) * padded_width(shorter_side(shape), tiling);
    return size_of(precision) * (2 * shape.rows * padded_width(shape.columns, tiling) + gram) +
           size_of(DType::kF32) * (gram + shape.rows + 1);
  }
};

// The update of `count` matrices of one shape. In each scratch matrix, they lie one below another.
struct MuonWork {
  const kernels::MuonMatrix* matrices;
  int64_t count;
  MatrixShape shape;
  Matrix x, next, gram, squared, squares, norms;

  MuonWork part(Range own, int64_t slot) const {
    const int64_t side = shorter_side(shape);
    return {matrices + own.begin,
            own.size(),
            shape,
            x.from(slot * shape.rows),
            next.from(slot * shape.rows),
            gram.from(slot * side),
            squared.from(slot * side),
            squares.from(slot),
            norms.from(slot)};
  }

  // out = factor · factorᵀ, which sums over `depth`.
  void times_transpose(Executor& executor, Operand factor, int64_t depth, Matrix out) const {
    const int64_t side = shorter_side(shape);
    const int64_t strip = symmetric_strip(side);
    for (int64_t first = 0; first < side; first += strip) {
      const Matrix rest =
          factor.transposed ? factor.matrix.from(0, first) : factor.matrix.from(first);
      executor.gemm({smaller(strip, side - first),
                     side - first,
                     depth,
                     {rest, factor.transposed, factor.batch_step},
                     {rest, !factor.transposed, factor.batch_step},
                     plain(out.from(first, first), side * out.stride),
                     false,
                     count});
    }
    if (strip >= side) return;
    executor.launch({count * divide_up(side, kernels::MirrorStrips::kRows), side, out.dtype},
                    kernels::MirrorStrips{out, side, strip});
  }

  void run(Executor& executor) const {
    const auto [rows, columns] = shape;
    const int64_t side = shorter_side(shape);
    const kernels::MuonBatch batch{matrices, rows, columns};
    const Grid grid{count * rows, columns, x.dtype};
    executor.launch(grid, kernels::MuonDirection{batch, squares.fp32_row(0)});
    executor.launch({count, rows},
                    kernels::MuonNorms{squares.fp32_row(0), rows, norms.fp32_row(0)});
    executor.launch(grid, kernels::MuonNormalize{batch, norms.fp32_row(0), x});

    // A tall matrix is not transposed: its factor multiplies from the right.
    const bool tall = rows > columns;
    const Operand factor = plain(gram, side * gram.stride);
    Operand from = plain(x, rows * x.stride);
    Operand to = plain(next, rows * x.stride);
    for (int step = 0; step < kNewtonSchulzSteps; ++step) {
      times_transpose(executor, {from.matrix, tall, from.batch_step}, larger(rows, columns), gram);
      times_transpose(executor, factor, side, squared);
      executor.launch({count * side, side, x.dtype}, kernels::MuonPolynomial{gram, squared, side});
      executor.gemm(
          {rows, columns, side, tall ? from : factor, tall ? factor : from, to, false, count});
      std::swap(from, to);
    }
    executor.launch(grid, kernels::MuonStep{batch, from.matrix});
  }
};

void update_matrices(Device& device, MatrixShape shape, DType precision,
                     const std::vector<kernels::MuonMatrix>& matrices) {
  Stream& stream = device.compute();
  const int64_t count = std::ssize(matrices);
  const Tensor table = ops::upload_words(device, matrices);

  const Tiling& tiling = device.tiling();
  const MuonBatching batching(shape, count, precision, tiling, stream.workers());
  std::vector<Tensor> held;
  const auto scratch = [&](DType dtype, int64_t rows, int64_t width) {
    return held.emplace_back(device, dtype, Shape{batching.slots * rows, width}).matrix();
  };
  const int64_t side = shorter_side(shape);
  const MuonWork all{reinterpret_cast<const kernels::MuonMatrix*>(table.raw()),
                     count,
                     shape,
                     scratch(precision, shape.rows, padded_width(shape.columns, tiling)),
                     scratch(precision, shape.rows, padded_width(shape.columns, tiling)),
                     scratch(precision, side, padded_width(side, tiling)),
                     scratch(DType::kF32, side, padded_width(side, tiling)),
                     scratch(DType::kF32, 1, shape.rows),
                     scratch(DType::kF32, 1, 1)};
  if (batching.as_tasks) {
    device.run_tasks("Muon", std::vector<int64_t>(count, shape.rows * shape.columns),
                     [all](Executor& executor, int64_t index, int worker) {
                       all.part({index, index + 1}, worker).run(executor);
                     });
    return;
  }
  const Interval named(stream, "Muon");
  for (int64_t first = 0; first < count; first += batching.slots)
    all.part({first, smaller(count, first + batching.slots)}, 0).run(stream);
}

kernels::MuonMatrix muon_matrix(const Update& update, Range elements) {
  const UpdateStep& step = update.step;
  const auto [rows, columns] = MatrixShape::of(*update.parameter, elements);
  const auto start = [&](const Tensor& tensor) { return tensor.data<float>() + elements.begin; };
  return {.weights = start(update.weights),
          .gradients = start(update.gradients),
          .momentum = start(update.state.at(0)),
          .copy = update.copy.defined() ? update.copy.elements(elements).raw() : nullptr,
          .clip = static_cast<float>(step.gradient_scale),
          .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
          .step_size = static_cast<float>(step.learning_rate * 0.2 *
                                          std::sqrt(static_cast<double>(larger(rows, columns))))};
}

}  // namespace

double Muon::flops(MatrixShape shape) const {
  const auto side = static_cast<double>(shorter_side(shape));
  const auto length = static_cast<double>(larger(shape.rows, shape.columns));
  const double computed =
      std::min(1.0, 0.5 + 0.5 * static_cast<double>(symmetric_strip(shorter_side(shape))) / side);
  return kNewtonSchulzSteps * 2 * side * side * (length + computed * (length + side));
}

int64_t Muon::scratch_bytes(MatrixShape shape, int64_t count, DType precision, const Tiling& tiling,
                            int workers) const {
  return MuonBatching(shape, count, precision, tiling, workers).slots *
             MuonBatching::slot_bytes(shape, precision, tiling) +
         count * int64_t{sizeof(kernels::MuonMatrix)} + 7 * Pool::kAlignment;
}

void Muon::apply(const std::vector<Update>& updates) const {
  std::vector<Update> others;
  std::map<std::pair<MatrixShape, DType>, std::vector<kernels::MuonMatrix>> batches;
  for (const Update& update : updates) {
    const Parameter& parameter = *update.parameter;
    if (!needs_whole_matrices(parameter)) {
      others.push_back(update);
      continue;
    }
    const DType precision = update.copy.defined() ? update.copy.dtype() : DType::kF32;
    const Range all{0, update.weights.size()};
    for (const Range matrix :
         all.size() == element_count(parameter.shape) ? matrices_of(parameter) : std::vector{all})
      batches[{MatrixShape::of(parameter, matrix), precision}].push_back(
          muon_matrix(update, matrix));
  }
  others_.apply(others);
  for (const auto& [kind, matrices] : batches)
    update_matrices(updates.front().weights.device(), kind.first, kind.second, matrices);
}

}  // namespace moiety
