// The references take one token at a time.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/ops/elementwise.h"
#include "runtime/ops/gated_norm.h"
#include "runtime/ops/recurrence/recurrence.h"
#include "tests/runtime/ops/op_cases.h"
#include "tests/support/devices.h"

namespace moiety::test {
namespace {

using reference::Row;
using reference::Rows;

double silu_of(double x) { return x * reference::sigmoid(x); }

// A row of the input is [v, k, q, a, b].
struct RecurrenceCase {
  reference::Lengths lengths;
  ops::RecurrentHeads heads;
  bool delta_rule;
  int64_t taps = 4;
  float least_step = 0, most_step = INFINITY;

  enum Index : uint8_t { kInput, kConvolution, kStepBias, kLogRate, kConvolutionBias, kSkip };

  Row convolved(const ReferenceInputs& in, const Rows& x, int64_t row, int64_t position) const {
    Row mixed(heads.channels());
    for (int64_t c = 0; c < heads.channels(); ++c) {
      double sum = delta_rule ? 0 : in.flat(kConvolutionBias)[c];
      for (int64_t back = 0; back < taps && back <= position; ++back)
        sum += x[row - back][c] * in.flat(kConvolution)[(taps - 1 - back) * heads.channels() + c];
      mixed[c] = silu_of(sum);
    }
    return mixed;
  }

  Row key_in(const Row& mixed, int64_t first, double length) const {
    Row key(mixed.begin() + first, mixed.begin() + first + heads.key_size);
    const double found = std::sqrt(std::inner_product(key.begin(), key.end(), key.begin(), 1e-6));
    for (double& value : key) value *= delta_rule ? length / found : 1;
    return key;
  }

  // `state` is [value_size, key_size].
  Row step(const ReferenceInputs& in, const Row& x, const Row& mixed, int64_t head,
           Rows& state) const {
    const int64_t first_key =
        heads.value_width() + head / (heads.values / heads.keys) * heads.key_size;
    const Row k = key_in(mixed, first_key, 1);
    const Row q = key_in(mixed, first_key + heads.key_width(),
                         1 / std::sqrt(static_cast<double>(heads.key_size)));
    const double size = std::clamp<double>(
        std::log1p(std::exp(x[heads.channels() + head] + in.flat(kStepBias)[head] - 3)), least_step,
        most_step);
    const double decay = std::exp(-std::exp(in.flat(kLogRate)[head]) * size);
    const double beta =
        delta_rule ? reference::sigmoid(x[heads.channels() + heads.values + head]) : size;
    Row out;
    for (Row& column : state) {
      const double v = mixed[head * heads.value_size + std::ssize(out)];
      for (double& value : column) value *= decay;
      const double known =
          delta_rule ? std::inner_product(k.begin(), k.end(), column.begin(), 0.0) : 0;
      column = reference::add(column, k, beta * (v - known));
      out.push_back(std::inner_product(q.begin(), q.end(), column.begin(),
                                       delta_rule ? 0 : in.flat(kSkip)[head] * v));
    }
    return out;
  }

  Expected expected(const ReferenceInputs& in) const {
    const Rows x = in.rows(kInput);
    Rows out;
    for (const int64_t length : lengths) {
      std::vector states(heads.values, Rows(heads.value_size, Row(heads.key_size)));
      for (int64_t position = 0; position < length; ++position) {
        const int64_t row = std::ssize(out);
        const Row mixed = convolved(in, x, row, position);
        Row& own = out.emplace_back();
        for (int64_t head = 0; head < heads.values; ++head)
          std::ranges::copy(step(in, x[row], mixed, head, states[head]), std::back_inserter(own));
      }
    }
    return {{out}};
  }

  Vars run(OpInputs& in) const {
    // Small steps, so that a state outlasts several chunks.
    Row biases = download(in.weights[kStepBias]->value());
    overwrite(in.weights[kStepBias]->value(), reference::add(biases, Row(biases.size(), -3)));
    std::vector<Span> spans;
    Range rows;
    for (const int64_t length : lengths) {
      rows = {rows.end, rows.end + length};
      spans.push_back({rows, rows});
    }
    const Var& x = in.vars[kInput];
    const int64_t k = heads.value_width();
    const int64_t q = k + heads.key_width();
    const ops::RecurrenceInputs inputs{
        {{x, {q, heads.keys, heads.key_size}},
         {x, {k, heads.keys, heads.key_size}},
         {x, {0, heads.values, heads.value_size}}},
        {x, {heads.channels(), heads.values, 1}},
        delta_rule ? ops::HeadView{x, {heads.channels() + heads.values, heads.values, 1}}
                   : ops::HeadView{}};
    return {
        ops::recurrence(in.tape, inputs,
                        {.convolution = in.weights[kConvolution],
                         .convolution_bias = delta_rule ? nullptr : in.weights[kConvolutionBias],
                         .step_bias = in.weights[kStepBias],
                         .log_rate = in.weights[kLogRate],
                         .skip = delta_rule ? nullptr : in.weights[kSkip],
                         .first_channels = {q, k, 0},
                         .least_step = least_step,
                         .most_step = most_step},
                        spans)};
  }

  OpCase named(const char* name) const {
    std::vector<Input> inputs{
        {kActivation,
         {std::reduce(lengths.begin(), lengths.end()), heads.channels() + 2 * heads.values}},
        {kFp32Weight, {taps, heads.channels()}, 0.5},
        {kFp32Weight, {heads.values}, 0.5},
        {kFp32Weight, {heads.values}}};
    if (!delta_rule)
      inputs.insert(inputs.end(),
                    {{kFp32Weight, {heads.channels()}}, {kFp32Weight, {heads.values}}});
    return {concat(delta_rule ? "delta_rule_" : "mamba_", name), inputs,
            [*this](OpInputs& in) { return run(in); },
            [*this](const ReferenceInputs& in) { return expected(in); }};
  }
};

OpCase gated_norm_case(int64_t rows, int64_t groups, int64_t size, bool gates_first) {
  const int64_t width = groups * size;
  return {concat("gated_norm_", rows, gates_first ? "_gates_first" : ""),
          {{kActivation, {rows, width}},
           {kActivation, {rows, 3 + width}},
           {kFp32Weight, {gates_first ? width : size}}},
          [=](OpInputs& in) {
            return Vars{ops::gated_norm(in.tape, in.vars[0], {in.vars[1], 3}, *in.weights[2],
                                        groups, 1e-3F, gates_first)};
          },
          [=](const ReferenceInputs& in) {
            const Rows gates = in.rows(1);
            const auto times = [&](Rows x, const auto& factor) {
              for (int64_t i = 0; i < rows * width; ++i)
                x[i / width][i % width] *= factor(i / width, i % width);
              return x;
            };
            const auto gate = [&](int64_t row, int64_t column) {
              return silu_of(gates[row][3 + column]);
            };
            Rows out = gates_first ? times(in.rows(0), gate) : in.rows(0);
            out = reference::norm_heads(out, {0, groups, size}, Row(size, 1), 1e-3);
            out = times(out, [&](int64_t, int64_t column) {
              return in.flat(2)[column % in.flat(2).size()];
            });
            return Expected{{gates_first ? out : times(out, gate)}};
          }};
}

OpCase gate_elements_case() {
  return {"gate_elements",
          {{kActivation, {5, 27}}, {kActivation, {5, 27}}},
          [](OpInputs& in) { return Vars{ops::gate_elements(in.tape, in.vars[0], {in.vars[1]})}; },
          [](const ReferenceInputs& in) {
            Row out = in.flat(0);
            for (size_t i = 0; i < out.size(); ++i) out[i] *= reference::sigmoid(in.flat(1)[i]);
            return Expected{{reference::to_rows(out, 27)}};
          }};
}

OpCase scale_columns_case() {
  return {
      "scale_columns",
      {{kActivation, {5, 27}}, {kFp32Weight, {27}}},
      [](OpInputs& in) { return Vars{ops::scale_columns(in.tape, in.vars[0], *in.weights[1])}; },
      [](const ReferenceInputs& in) {
        Row out = in.flat(0);
        for (size_t i = 0; i < out.size(); ++i) out[i] *= in.flat(1)[i % 27];
        return Expected{{reference::to_rows(out, 27)}};
      }};
}

}  // namespace

std::vector<OpCase> recurrence_op_cases() {
  std::vector cases{gated_norm_case(37, 3, 21, false), gated_norm_case(18, 2, 264, true),
                    gated_norm_case(0, 2, 8, true), gate_elements_case(), scale_columns_case()};
  for (const bool delta_rule : {true, false}) {
    cases.push_back(
        RecurrenceCase{{150, 1, 0, 64, 3}, {2, 4, 9, 7}, delta_rule}.named("documents"));
    cases.push_back(RecurrenceCase{{67}, {1, 1, 72, 80}, delta_rule, 2}.named("wide"));
    cases.push_back(RecurrenceCase{{}, {1, 2, 8, 8}, delta_rule}.named("empty"));
  }
  cases.push_back(
      RecurrenceCase{{20}, {1, 3, 8, 8}, false, 5, 0.03F, 0.08F}.named("limited_steps"));
  return cases;
}

}  // namespace moiety::test
