#include "runtime/ops/rotary.h"

#include <array>
#include <cmath>

#include "runtime/kernels/gather.h"
#include "runtime/kernels/rotary.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/learning.h"

namespace moiety::ops {
namespace {

// The queries, or the keys.
struct Side {
  int64_t column;
  const Parameter* norm;
  kernels::HeadGroups groups;
};

std::array<Side, 2> sides_of(const Heads& heads, const Rotation& rotation) {
  const auto side = [&](int64_t column, int64_t width, const Parameter* norm) {
    const int64_t group = norm == nullptr ? width : norm->size();
    require(width % group == 0 && group % heads.size == 0, "QK-norm: the weight fits no heads");
    const int64_t used = norm == nullptr ? heads.size : group;
    return Side{column,
                norm,
                {rotation.positions.data<int32_t>(), rotation.angles.matrix(),
                 norm == nullptr ? nullptr : norm->value.data<float>(), width / used, used,
                 heads.size, rotation.epsilon}};
  };
  return {side(0, heads.query_width(), rotation.query_norm),
          side(heads.query_width(), heads.key_width(), rotation.key_norm)};
}

void rotate_back(const Side& side, const Tensor& input, const Tensor& gradient) {
  const int64_t count = gradient.rows() * side.groups.groups;
  const int64_t teams = divide_up(count, kernels::kNormRowsPerTeam);
  const bool normed = side.norm != nullptr;
  const Tensor parts =
      normed ? Tensor(gradient.device(), DType::kF32, {teams, side.groups.width}) : Tensor();
  gradient.device().compute().launch(
      {teams, side.groups.width / 2, gradient.dtype()},
      kernels::NormAndRotateBackward{normed ? input.matrix().from(0, side.column) : Matrix{},
                                     gradient.matrix().from(0, side.column), parts.matrix(),
                                     side.groups, count});
  if (requires_grad(side.norm)) add_column_sums(side.norm->grad, parts);
}

}  // namespace

Tensor rotary_angles(Device& device, int64_t positions, int64_t head_size, double theta) {
  const int64_t half = head_size / 2;
  std::vector<float> table(positions * head_size);
  for (int64_t pair = 0; pair < half; ++pair) {
    // Rounded to fp32 where transformers rounds, since published models learned those angles.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
    const float frequency = 1.0F / static_cast<float>(std::pow(theta, exponent));
    for (int64_t position = 0; position < positions; ++position) {
      const double angle = static_cast<float>(position) * frequency;
      table[position * head_size + pair] = static_cast<float>(std::cos(angle));
      table[position * head_size + half + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return Tensor::from_host(device, table).reshaped({positions, head_size});
}

Var norm_and_rotate(Tape& tape, const Var& qkv, const Heads& heads, const Rotation& rotation) {
  const Tensor& x = qkv.value;
  require(x.width() == heads.width() && x.rows() == rotation.positions.size() &&
              heads.size % 2 == 0 && rotation.angles.width() == heads.size,
          "norm_and_rotate: the shapes do not agree");
  Var out(x.like());
  Stream& stream = x.device().compute();
  const auto sides = sides_of(heads, rotation);
  for (const Side& side : sides) {
    stream.launch({x.rows() * side.groups.groups, side.groups.width / 2, x.dtype()},
                  kernels::NormAndRotate{x.matrix().from(0, side.column),
                                         out.value.matrix().from(0, side.column), side.groups});
    if (side.norm != nullptr) tape.use(*side.norm);
  }
  const int64_t values = heads.query_width() + heads.key_width();
  stream.launch({x.rows(), heads.key_width(), x.dtype()},
                kernels::GatherRows{x.matrix().from(0, values), out.value.matrix().from(0, values),
                                    nullptr, 1, heads.key_width()});

  const bool needs_input = rotation.query_norm != nullptr || rotation.key_norm != nullptr;
  // `rotation` keeps the tables that `sides` points into.
  tape.record(
      [sides, rotation, input = needs_input ? x : Tensor(), dx = qkv.grad, dout = out.grad] {
        const Tensor gradient = dout->take_to_overwrite();
        for (const Side& side : sides) rotate_back(side, input, gradient);
        dx->add(gradient);
      });
  return out;
}

}  // namespace moiety::ops
