// Only the inputs are kept for backward, which finds the states again.
#include "runtime/ops/recurrence/recurrence.h"

#include <deque>

#include "runtime/kernels/scan_backward.h"
#include "runtime/kernels/scan_inputs.h"
#include "runtime/math/arithmetic.h"
#include "runtime/math/tables.h"

namespace moiety::ops {
namespace {

using kernels::kNone;
using kernels::kScanRows;

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

// Each has scratch space of its own, and takes items in turn.
int64_t most_teams(const Tiling& tiling, int workers) { return tiling.small_tasks ? workers : 512; }

kernels::Scan scan_of(const RecurrentHeads& heads, bool delta_rule, const Tiling& tiling) {
  kernels::Scan scan{};
  scan.key_heads = narrow(heads.keys);
  scan.heads = narrow(heads.values);
  scan.key_size = narrow(heads.key_size);
  scan.value_size = narrow(heads.value_size);
  scan.slice = narrow(tiling.small_tasks ? heads.value_size : smaller(heads.value_size, 64));
  scan.delta_rule = delta_rule;
  return scan;
}

// How the rows form documents and chunks.
struct ScanTables {
  std::vector<kernels::RowPlace> places;
  std::vector<kernels::ScanChunk> chunks;
  std::vector<kernels::ScanDocument> documents;
  int32_t slots = 0;  // of states. A document that starts afresh needs none for its first chunk

  ScanTables(const std::vector<Span>& spans, const RecurrentState* kept) {
    for (const auto& [rows, keys] : spans) {
      if (rows.size() == 0) continue;
      require(rows.begin == std::ssize(places),
              "recurrence: the spans must cover the rows in order");
      const int64_t earlier = keys.size() - rows.size();
      const int32_t cached = kept == nullptr ? kNone : narrow(keys.begin / kept->capacity);
      for (int64_t i = 0; i < rows.size(); ++i)
        places.push_back({narrow(earlier + i), narrow(i), narrow(rows.size() - 1 - i), cached});
      documents.push_back(
          {narrow(std::ssize(chunks)), narrow(divide_up(rows.size(), kScanRows)), cached});
      int32_t state = earlier > 0 ? slots++ : kNone;
      for (int64_t first = rows.begin; first < rows.end; first += kScanRows) {
        const int32_t next = first + kScanRows < rows.end ? slots++ : kNone;
        chunks.push_back({narrow(first), narrow(smaller(kScanRows, rows.end - first)),
                          std::exchange(state, next), next});
      }
    }
  }
};

// One pass, up to the states.
class ScanPass {
 public:
  ScanPass(const RecurrenceInputs& inputs, const RecurrenceWeights& weights,
           const std::vector<Span>& spans, RecurrentState* kept)
      : inputs_(inputs),
        weights_(weights),
        x_(inputs.qkv.q.var.value),
        heads_(inputs.heads()),
        tables_(spans, kept),
        scan_(scan_of(heads_, inputs.b.var.defined(), device_.tiling())) {
    require(std::ssize(tables_.places) == rows_, "recurrence: the spans must cover the rows");
    make_room();
    convolve(kept);
    stream_.launch(gates_grid(), gates());
    if (scan_.delta_rule) {
      factors_ = floats(2 * heads_.keys * rows_);
      normalize_keys({});
      launch_teams(kernels::InvertChunks{scan_});
    }
    launch_teams(
        kernels::CarryStates{scan_, kept == nullptr ? nullptr : kept->states.data<float>()});
  }

  Tensor outputs() {
    Tensor out = x_.like({rows_, heads_.value_width()});
    launch_teams(kernels::ScanOutputs{scan_, out.matrix(), of_heads(weights_.skip)});
    return out;
  }

  void backward(const Tensor& dout) {
    const int64_t gates = heads_.values * rows_;
    const kernels::ScanGradients gradients{
        held_.emplace_back(converted(dout, DType::kF32)).matrix(),
        floats(rows_ * heads_.value_width()), floats(tables_.slots * heads_.state_size())};
    const kernels::ScanInputsBackward to_inputs{scan_,
                                                gradients,
                                                floats(rows_ * heads_.channels()),
                                                floats(gates),
                                                floats(gates),
                                                weights_.skip == nullptr ? nullptr : floats(gates),
                                                of_heads(weights_.skip)};
    launch_teams(kernels::ScanOutputsBackward{scan_, gradients});
    launch_teams(kernels::CarryStatesBackward{scan_, gradients});
    launch_teams(to_inputs);
    back_through_gates(to_inputs);
    const Matrix dmixed{to_inputs.dmixed, heads_.channels()};
    if (scan_.delta_rule) normalize_keys(dmixed);
    back_through_convolution(dmixed);
  }

 private:
  float* floats(int64_t count) {
    return held_.emplace_back(device_, DType::kF32, Shape{count}).data<float>();
  }
  template <class T>
  const T* uploaded(const std::vector<T>& table) {
    return reinterpret_cast<const T*>(held_.emplace_back(upload_words(device_, table)).raw());
  }
  const float* of_heads(const Parameter* weight) const {
    return weight == nullptr ? nullptr : fp32_values(weight) + weights_.first_head;
  }
  Matrix mixed() const { return {scan_.mixed, heads_.channels()}; }

  void make_room() {
    scan_.chunks = uploaded(tables_.chunks);
    scan_.documents = uploaded(tables_.documents);
    scan_.chunk_count = narrow(std::ssize(tables_.chunks));
    scan_.document_count = narrow(std::ssize(tables_.documents));
    scan_.rows = narrow(rows_);
    scan_.teams = narrow(smaller(most_teams(device_.tiling(), stream_.workers()),
                                 int64_t{scan_.chunk_count} * scan_.heads * scan_.slices()));
    scan_.mixed = floats(rows_ * heads_.channels());
    scan_.logs = floats(heads_.values * rows_);
    scan_.betas = floats(heads_.values * rows_);
    scan_.inverses = floats(scan_.delta_rule ? heads_.values * rows_ * kScanRows : 0);
    scan_.writes = floats(rows_ * heads_.value_width());
    scan_.states = floats(tables_.slots * heads_.state_size());
    scan_.scratch = floats(scan_.teams * scan_.scratch_size());
  }

  void launch_teams(const auto& kernel) {
    stream_.launch({scan_.teams, kernels::kWidthToMultiply, x_.dtype()}, kernel);
  }

  Grid segments_grid(int64_t rows) const {
    return {rows * kernels::Convolution::kSegments, divide_up(heads_.channels(), 3), x_.dtype()};
  }

  void convolve(RecurrentState* kept) {
    const auto taps = narrow(weights_.convolution->shape[0]);
    if (kept != nullptr && !kept->states.defined()) {
      kept->history = x_.like({kept->sequences * (taps - 1), x_.width()});
      kept->states = Tensor(device_, DType::kF32, {kept->sequences, heads_.state_size()});
    }
    convolution_ = {.in = x_.matrix(),
                    .places = uploaded(tables_.places),
                    .segments = {},
                    .weights = weights_.convolution->value().matrix(),
                    .biases = fp32_values(weights_.convolution_bias),
                    .taps = taps,
                    .history = kept == nullptr ? Matrix{} : kept->history.matrix()};
    int32_t filled = 0;
    int index = 0;
    for (const HeadView* view : {&inputs_.qkv.q, &inputs_.qkv.k, &inputs_.qkv.v}) {
      const int32_t width = narrow(view->columns.count * view->columns.size);
      convolution_.segments[index] = {narrow(view->columns.first),
                                      narrow(weights_.first_channels.at(index)),
                                      std::exchange(filled, filled + width), width};
      ++index;
    }
    stream_.launch(segments_grid(rows_), kernels::Convolve{convolution_, mixed(), false});
    if (kept != nullptr) stream_.launch(x_.grid(), kernels::KeepHistory{convolution_});
  }

  void normalize_keys(Matrix dmixed) {
    stream_.launch(
        {2 * heads_.keys * rows_, heads_.key_size},
        kernels::NormalizeKeys{mixed(), dmixed, factors_, scan_.key_heads, scan_.key_size});
  }

  static Matrix columns_of(const Tensor& rows, const HeadView& view) {
    return view.var.defined() ? rows.matrix().from(0, view.columns.first) : Matrix{};
  }
  Grid gates_grid() const { return {scan_.chunk_count, 8 * heads_.values, x_.dtype()}; }
  kernels::ScanGates gates() const {
    const Tensor& both = inputs_.a.var.value;
    return {scan_,
            columns_of(both, inputs_.a),
            columns_of(both, inputs_.b),
            of_heads(weights_.step_bias),
            of_heads(weights_.log_rate),
            weights_.least_step,
            weights_.most_step};
  }

  void back_through_gates(const kernels::ScanInputsBackward& found) {
    const Tensor dgates = inputs_.a.var.grad->take_to_overwrite();
    const int64_t chunks = scan_.chunk_count;
    const Tensor parts(device_, DType::kF32, {3 * chunks, heads_.values});
    stream_.launch(gates_grid(), kernels::ScanGatesBackward{gates(), found.dlogs, found.dbetas,
                                                            found.dskips, parts.data<float>(),
                                                            columns_of(dgates, inputs_.a).data,
                                                            columns_of(dgates, inputs_.b).data});
    inputs_.a.var.grad->add(dgates);
    const Range own{weights_.first_head, weights_.first_head + heads_.values};
    Range rows;
    for (const Parameter* weight : {weights_.step_bias, weights_.log_rate, weights_.skip}) {
      rows = {rows.end, rows.end + chunks};
      if (requires_grad(weight)) add_column_sums(weight->grad().elements(own), parts.slice(rows));
    }
  }

  void back_through_convolution(Matrix dmixed) {
    using kernels::ConvolutionWeightGradients;
    stream_.launch(segments_grid(rows_), kernels::Convolve{convolution_, dmixed, true});
    if (Gradient& grad = *inputs_.qkv.q.var.grad; grad.required) {
      const Tensor dx = grad.take_to_overwrite();
      stream_.launch(segments_grid(rows_),
                     kernels::ConvolveBackward{convolution_, dmixed, dx.matrix()});
      grad.add(dx);
    }
    const Parameter& weight = *weights_.convolution;
    const Parameter* bias = weights_.convolution_bias;
    if (!weight.requires_grad() && !requires_grad(bias)) return;
    const int64_t blocks = divide_up(rows_, ConvolutionWeightGradients::kRows);
    const auto parts_of = [&](const Parameter& each) {
      Tensor parts(device_, DType::kF32, {blocks, each.size()});
      if (heads_.channels() < weight.shape[1]) parts.clear();
      return parts;
    };
    const Tensor weight_parts = parts_of(weight);
    const Tensor bias_parts = requires_grad(bias) ? parts_of(*bias) : Tensor();
    stream_.launch(segments_grid(blocks),
                   ConvolutionWeightGradients{convolution_, dmixed, rows_, weight_parts.matrix(),
                                              bias_parts.matrix()});
    if (weight.requires_grad())
      add_column_sums(weight.grad().reshaped({weight.size()}), weight_parts);
    if (requires_grad(bias)) add_column_sums(bias->grad(), bias_parts);
  }

  const RecurrenceInputs& inputs_;
  const RecurrenceWeights& weights_;
  const Tensor& x_;
  Device& device_ = x_.device();
  Stream& stream_ = device_.compute();
  int64_t rows_ = x_.rows();
  RecurrentHeads heads_;
  ScanTables tables_;
  kernels::Scan scan_;
  kernels::Convolution convolution_{};
  float* factors_ = nullptr;
  std::deque<Tensor> held_;
};

}  // namespace

Var recurrence(Tape& tape, const RecurrenceInputs& inputs, const RecurrenceWeights& weights,
               const std::vector<Span>& spans, RecurrentState* kept) {
  const Tensor& x = inputs.qkv.q.var.value;
  const bool is_empty = x.rows() * inputs.heads().values == 0;
  Var out(is_empty ? x.like({x.rows(), inputs.heads().value_width()})
                   : ScanPass(inputs, weights, spans, kept).outputs());
  tape.record({inputs.qkv.q.var, inputs.a.var, weights.convolution, weights.convolution_bias,
               weights.step_bias, weights.log_rate, weights.skip},
              {out}, [=, dout = out.grad] {
                if (!is_empty) ScanPass(inputs, weights, spans, nullptr).backward(dout->take());
              });
  return out;
}

int64_t recurrence_scratch_bytes(const RecurrentHeads& heads, bool delta_rule, int64_t taps,
                                 int64_t rows, bool backward, const Tiling& tiling, int workers) {
  constexpr int64_t kTableWords = 11;  // if each row is a document
  constexpr int64_t kTensors = 24;
  const int64_t of_either = heads.channels() + heads.value_width() +
                            divide_up(heads.state_size(), kScanRows) + 3 * heads.values;
  int64_t for_row =
      kTableWords + of_either + (delta_rule ? heads.values * kScanRows + 2 * heads.keys : 0);
  if (backward) {
    for_row +=
        of_either + heads.value_width() + 3 * heads.values +
        divide_up(2 * (taps + 1) * heads.channels(), kernels::ConvolutionWeightGradients::kRows);
  }
  const int64_t teams =
      most_teams(tiling, workers) * scan_of(heads, delta_rule, tiling).scratch_size();
  return (rows * for_row + teams) * size_of(DType::kF32) + kTensors * Pool::kAlignment;
}

double recurrence_flops(const RecurrentHeads& heads, bool delta_rule) {
  const int64_t within = kScanRows * (heads.key_width() + heads.value_width());
  return 2 * static_cast<double>(delta_rule ? 2 * within + 3 * heads.state_size()
                                            : within + 2 * heads.state_size());
}

}  // namespace moiety::ops
