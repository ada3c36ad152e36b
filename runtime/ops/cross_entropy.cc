#include "runtime/ops/cross_entropy.h"

#include "runtime/kernels/cross_entropy.h"
#include "runtime/kernels/distillation.h"
#include "runtime/kernels/logit_cap.h"
#include "runtime/ops/linear.h"

namespace moiety::ops {
namespace {

// With fewer rows, reading the head's weights would take longer than multiplying by them.
constexpr int64_t kFewestRows = 512;

// The head's three products. A GPU's fastest GEMMs need sizes that are multiples of 8, so the last
// few words of a vocabulary such as 50,257 get products of their own.
class HeadProducts {
 public:
  HeadProducts(const Parameter& head, Device& device)
      : head_(head),
        stream_(device.compute()),
        whole_(map_of(head)),
        bulk_(device.tiling().tensor_cores ? whole_.outputs / 8 * 8 : whole_.outputs) {}

  void apply(int64_t rows, Matrix x, Matrix logits) const {
    each_part([&](const LinearMap& part, int64_t word) {
      stream_.gemm(part.apply(rows, x, logits.from(0, word)));
    });
  }

  void input_gradient(int64_t rows, Matrix dlogits, Matrix dx) const {
    each_part([&](const LinearMap& part, int64_t word) {
      Gemm product = part.input_gradient(rows, dlogits.from(0, word), dx);
      product.accumulate = word + part.outputs < whole_.outputs;
      stream_.gemm(product);
    });
  }

  void add_weight_gradient(int64_t rows, Matrix dlogits, Matrix x) const {
    const Matrix dweight = head_.grad().matrix();
    each_part([&](const LinearMap& part, int64_t word) {
      stream_.gemm(part.add_weight_gradient(rows, dlogits.from(0, word), x, dweight.from(word)));
    });
  }

 private:
  // The last words go first, so that the bulk of dx is rounded only once.
  template <class Use>
  void each_part(const Use& use) const {
    for (const Range words : {Range{bulk_, whole_.outputs}, Range{0, bulk_}}) {
      if (words.size() > 0)
        use(LinearMap{whole_.weight.from(words.begin), words.size(), whole_.inputs, whole_.serves},
            words.begin);
    }
  }

  const Parameter& head_;
  Stream& stream_;
  LinearMap whole_;
  int64_t bulk_;
};

// Whether a row's factor is better applied to its input and to that input's gradient, which takes
// two passes over those and saves one over the logits.
bool scales_inputs(const Tensor& x, int64_t vocabulary) {
  const bool loses_bits = x.dtype() == DType::kBF16 && x.device().tiling().shared_scales;
  return vocabulary >= 2 * x.width() && !loses_bits;
}

// Weighted, fp32 [rows].
struct RowLosses {
  Tensor of_targets;
  Tensor of_teacher;  // undefined without one
};

// `dx` is undefined if no gradient is wanted.
RowLosses score_rows(Range rows, const Tensor& x, const OutputHead& head, const Tensor& targets,
                     const Tensor& weights, const LossTerm& term, const Tensor& dx,
                     const Distillation& teacher = {}) {
  Device& device = x.device();
  Stream& stream = device.compute();
  const bool distills = teacher.head != nullptr;
  const Tensor losses(device, DType::kF32, {rows.size()});
  const Tensor divergences = distills ? losses.like() : Tensor();
  const HeadProducts products(head.weight, device);  // which a rank with no rows must acquire too
  if (rows.size() == 0) return {losses, divergences};
  const int64_t words = head.weight.shape[0];
  const int64_t chunk =
      smaller(rows.size(), logit_rows_at_once(device.tiling(), words, head.planned_rows));
  const Tensor logits = x.like({chunk, padded_width(words, device.tiling())});
  const Tensor taught = distills ? logits.like() : Tensor();
  const Tensor slopes = dx.defined() && head.cap > 0 ? logits.like() : Tensor();
  const bool reads_once = dx.defined() && !distills && term.smoothing == 0;
  const Tensor factors = reads_once && scales_inputs(x, words) ? losses.like({chunk}) : Tensor();
  const bool learns = dx.defined() && head.weight.requires_grad();

  for (int64_t first = rows.begin; first < rows.end; first += chunk) {
    const int64_t count = smaller(chunk, rows.end - first);
    const Grid grid{count, words, logits.dtype()};
    const Matrix inputs = x.matrix().from(first);
    const Matrix dinputs = dx.defined() ? dx.matrix().from(first) : Matrix();
    // The scaled inputs lie where their gradient will.
    const Matrix scaled = learns && factors.defined() ? dinputs : Matrix();
    const kernels::ScoredRows scored{logits.matrix(),
                                     words,
                                     targets.data<int32_t>() + first,
                                     weights.defined() ? weights.data<float>() + first : nullptr,
                                     losses.data<float>() + (first - rows.begin),
                                     term.gradient_scale()};
    products.apply(count, inputs, logits.matrix());
    cap_logits(stream, grid, logits.matrix(), head.cap, slopes.matrix());
    if (distills) {
      HeadProducts(*teacher.head, device)
          .apply(count, teacher.inputs.matrix().from(first), taught.matrix());
      cap_logits(stream, grid, taught.matrix(), teacher.cap);
      stream.launch(
          grid, kernels::Distill{logits.matrix(), taught.matrix(), scored.targets, scored.weights,
                                 divergences.data<float>() + (first - rows.begin), words,
                                 teacher.temperature, teacher.term.gradient_scale(), dx.defined()});
    }
    if (reads_once) {
      stream.launch(
          grid, kernels::CrossEntropy{scored, factors.data<float>(), inputs, scaled, x.width()});
    } else {
      stream.launch(grid, kernels::TwoPassCrossEntropy{scored, term.smoothing, dx.defined(),
                                                       taught.matrix()});
    }
    if (slopes.defined())
      stream.launch(grid,
                    kernels::CapLogits{logits.matrix(), slopes.matrix(), words, head.cap, true});
    if (learns)
      products.add_weight_gradient(count, logits.matrix(), scaled.present() ? scaled : inputs);
    if (dx.defined()) products.input_gradient(count, logits.matrix(), dinputs);
    if (factors.defined()) {
      stream.launch({count, x.width(), x.dtype()},
                    kernels::ScaleEachRow{dinputs, factors.data<float>(), x.width()});
    }
  }
  return {losses, divergences};
}

}  // namespace

void cap_logits(Stream& stream, const Grid& grid, Matrix logits, float cap, Matrix slopes) {
  if (cap > 0) stream.launch(grid, kernels::CapLogits{logits, slopes, grid.width, cap});
}

int64_t logit_rows_at_once(const Tiling& tiling, int64_t vocabulary, int64_t planned) {
  const int64_t rows = tiling.logits / vocabulary;
  const int64_t unit = tiling.tensor_cores && rows >= kLogitRowsInWave ? kLogitRowsInWave : 128;
  return planned > 0 ? planned : larger(kFewestRows, rows / unit * unit);
}

void head_cross_entropy(Tape& tape, const Var& x, const OutputHead& head, const Tensor& targets,
                        const LossTerm& term, int64_t postponed, const Tensor& weights,
                        const Distillation& teacher) {
  const int64_t rows = x.value.rows();
  require(x.value.width() == head.weight.shape.at(1) && targets.size() == rows &&
              (!weights.defined() || weights.size() == rows),
          "cross_entropy: the shapes do not agree");
  require(teacher.head == nullptr ||
              (teacher.inputs.rows() == rows &&
               teacher.head->shape == Shape{head.weight.shape[0], teacher.inputs.width()}),
          "cross_entropy: the teacher's shapes do not agree");
  const bool with_gradient = tape.records({x, head.weight});
  const Range later{with_gradient ? rows - postponed : rows, rows};
  const Tensor dx = with_gradient ? x.value.like() : Tensor();
  const auto score = [&tape, head, targets, weights, term, dx, teacher](Range some,
                                                                        const Tensor& input) {
    const RowLosses losses = score_rows(some, input, head, targets, weights, term, dx, teacher);
    term.add(tape, losses.of_targets);
    if (teacher.head != nullptr) teacher.term.add(tape, losses.of_teacher);
  };
  score({0, later.begin}, x.value);
  tape.record({x, head.weight}, {},
              [score, later, input = postponed > 0 ? x.value : Tensor(), dx, grad = x.grad] {
                if (later.size() > 0) score(later, input);
                grad->add(dx);
              });
}

Var log_probabilities(Tape& tape, const Var& x, const OutputHead& head, const Tensor& targets) {
  const Range rows{0, x.value.rows()};
  // A log-probability is the loss at a weight of -1.
  const Tensor negated = Tensor::from_host(x.value.device(), std::vector<float>(rows.size(), -1));
  Var out(score_rows(rows, x.value, head, targets, negated, {}, {}).of_targets);
  tape.record({x, head.weight}, {out}, [rows, x, head, targets, dout = out.grad] {
    const Tensor dx = x.value.like();
    score_rows(rows, x.value, head, targets, dout->take(), {.total = {}, .weight = -1}, dx);
    x.grad->add(dx);
  });
  return out;
}

}  // namespace moiety::ops
