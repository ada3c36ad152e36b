#include "runtime/ops/attention/rope.h"

#include <cmath>

#include "runtime/kernels/gather.h"
#include "runtime/kernels/rotary.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/norm.h"

namespace moiety::ops {
namespace {

// Each pass asks anew, since the norm's weight may move between them.
Tensor scales_of(const RopeHeads& set) {
  return set.norm == nullptr ? Tensor() : norm_scales(*set.norm);
}

kernels::HeadGroups groups_of(const RopeHeads& set, const Rope& rope, const Tensor& scales) {
  const HeadColumns& heads = set.columns;
  const int64_t width = set.norm == nullptr ? heads.size : set.norm->size();
  require(width == heads.size || (width == heads.count * heads.size && heads.stride == heads.size),
          "QK-norm: the weight fits no heads");
  return {.positions = rope.positions.data<int32_t>(),
          .table = rope.table.matrix(),
          .weight = scales.data<float>(),
          .groups = heads.count * heads.size / width,
          .width = width,
          .stride = heads.stride,
          .head_size = heads.size,
          .heads_in_group = width / heads.size,
          .rotated = {set.first_rotated, set.first_rotated + rope.table.width()},
          .epsilon = rope.norm_epsilon};
}

void rotate(const kernels::HeadGroups& groups, int64_t first, const Tensor& in, const Tensor& out,
            float direction) {
  const int64_t pairs =
      in.raw() == out.raw() ? groups.heads_in_group * groups.half() : groups.width / 2;
  in.device().compute().launch(
      {in.rows() * groups.groups, pairs, in.dtype()},
      kernels::NormAndRotate{in.matrix().from(0, first), out.matrix().from(0, first), groups,
                             direction});
}

// Turns the set's columns of `gradient` from the output's into the input's.
void rotate_back(const RopeHeads& set, const Rope& rope, const Tensor& x, const Tensor& gradient) {
  const Tensor scales = scales_of(set);
  const kernels::HeadGroups groups = groups_of(set, rope, scales);
  const bool at_once = set.norm != nullptr && groups.rotates_all();
  if (!at_once) {
    kernels::HeadGroups unnormed = groups;
    unnormed.weight = nullptr;
    rotate(unnormed, set.columns.first, gradient, gradient, -1);
  }
  if (set.norm == nullptr) return;

  Stream& stream = gradient.device().compute();
  const Matrix input = x.matrix().from(0, set.columns.first);
  const Matrix own = gradient.matrix().from(0, set.columns.first);
  const int64_t count = gradient.rows() * groups.groups;
  const int64_t in_part = larger(kernels::kNormRowsPerTeam, at_once ? groups.groups : 1);
  const Tensor parts(gradient.device(), DType::kF32, {divide_up(count, in_part), groups.width});
  if (at_once) {
    stream.launch(
        {parts.rows(), groups.width / 2, gradient.dtype()},
        kernels::NormAndRotateBackward{input, own, parts.matrix(), groups, count, in_part});
  } else {
    stream.launch({parts.rows(), groups.width, gradient.dtype()},
                  kernels::RmsNormBackward{input,
                                           own,
                                           {},
                                           own,
                                           parts.matrix(),
                                           groups.weight,
                                           count,
                                           groups.width,
                                           groups.epsilon,
                                           groups.groups,
                                           groups.stride});
  }
  if (set.norm->requires_grad()) add_column_sums(set.norm->grad(), parts);
}

// Copies the columns that are in no set, and with them any sets that lie among those.
void copy_other_columns(const Tensor& x, const Tensor& out, const std::vector<RopeHeads>& sets) {
  int64_t first = 0;
  for (const RopeHeads& set : sets) {
    const HeadColumns& heads = set.columns;
    if (heads.first == first && heads.stride == heads.size) first = heads.end();
  }
  const int64_t width = x.width() - first;
  if (width == 0) return;
  x.device().compute().launch({x.rows(), width, x.dtype()},
                              kernels::GatherRows{x.matrix().from(0, first),
                                                  out.matrix().from(0, first), nullptr, 1, width});
}

}  // namespace

// These and the table round to fp32 where transformers does: published models learned those angles.
std::vector<float> rope_frequencies(int64_t size, double theta) {
  std::vector<float> frequencies;
  for (int64_t pair = 0; pair < size / 2; ++pair) {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(size);
    frequencies.push_back(1.0F / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

Tensor rope_table(Device& device, int64_t positions, const std::vector<float>& frequencies,
                  double amplitude) {
  const int64_t pairs = std::ssize(frequencies);
  std::vector<float> table(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    float* row = table.data() + position * 2 * pairs;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = static_cast<float>(amplitude * std::cos(angle));
      row[pairs + pair] = static_cast<float>(amplitude * std::sin(angle));
    }
  }
  return Tensor::from_host(device, table).reshaped({positions, 2 * pairs});
}

Var norm_and_rotate(Tape& tape, const Var& x, const std::vector<RopeHeads>& sets, const Rope& rope,
                    const Tensor& into) {
  const Tensor& in = x.value;
  Var out(into.defined() ? into : in.like());
  require(out.value.shape() == in.shape(), "norm_and_rotate: the result's shape differs");
  if (!into.defined()) copy_other_columns(in, out.value, sets);
  Tensor kept;  // only a norm's gradient needs the input
  for (const RopeHeads& set : sets) {
    const Tensor scales = scales_of(set);
    const kernels::HeadGroups groups = groups_of(set, rope, scales);
    require(in.rows() == rope.positions.size() && set.columns.end() <= in.width() &&
                groups.rotated.end <= groups.head_size && in.rows() * groups.groups <= UINT32_MAX,
            "norm_and_rotate: the shapes do not agree");
    rotate(groups, set.columns.first, in, out.value, 1);
    if (set.norm != nullptr) kept = in;
  }
  require(kept.size() == 0 || kept.raw() != into.raw(), "QK-norm cannot work in place");

  Tape::Nodes inputs{x};
  for (const auto& set : sets) inputs.emplace_back(set.norm);
  tape.record(inputs, {out}, [sets, rope, kept, dx = x.grad, dout = out.grad] {
    const Tensor gradient = dout->take_to_overwrite();
    for (const RopeHeads& set : sets) rotate_back(set, rope, kept, gradient);
    dx->add(gradient);
  });
  return out;
}

Var unpair(Tape& tape, const Var& x, int64_t head_size, int64_t rotated) {
  const auto apply = [=](const Tensor& in, bool undoes) {
    const Tensor heads = in.reshaped({in.size() / head_size, head_size});
    const Tensor out = heads.like();
    in.device().compute().launch(
        heads.grid(), kernels::Unpair{heads.matrix(), out.matrix(), rotated, head_size, undoes});
    return out.reshaped(in.shape());
  };
  Var out(apply(x.value, false));
  tape.record({x}, {out},
              [apply, dx = x.grad, dout = out.grad] { dx->add(apply(dout->take(), true)); });
  return out;
}

}  // namespace moiety::ops
