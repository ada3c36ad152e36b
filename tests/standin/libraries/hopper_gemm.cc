// The host code of Hopper's grouped GEMM runs as it is. Its kernel, whose tensor-core instructions
// the interpreter lacks, is replaced by a product for each tile that it would take.
#ifdef MOIETY_WITH_HOPPER_GEMM

#include "runtime/cuda/hopper_gemm.h"

#include <cblas.h>

#include <vector>

#include "runtime/cuda/hopper/tiles.h"
#include "runtime/cuda/lane_team.h"
#include "runtime/io/block_codes.h"
#include "runtime/kernels/gating.h"
#include "tests/standin/core/findings.h"
#include "tests/standin/core/memory.h"
#include "tests/standin/core/queues.h"
#include "tests/standin/core/settings.h"
#include "tests/standin/core/traffic.h"
#include "tests/standin/libraries/usage.h"

namespace moiety::standin {
namespace {

using Pass = SwiGluEpilogue::Pass;

template <class T>
T* touched(const void* start, int64_t count, Access access) {
  return reinterpret_cast<T*>(touch(start, count * static_cast<int64_t>(sizeof(T)), access));
}

template <class T>
T value_at(const T* address) {
  return *touched<T>(address, 1, Access::kRead);
}

// One group's.
struct Product : Gemm {
  Fp8Operands fp8;
};

int64_t stored_row(const Operand& operand, int64_t row) {
  return operand.order == nullptr ? row : value_at(operand.order + row) / operand.top_k;
}

// Whole rows, which `operand` may put in another order.
std::vector<float> read_fp8(Fp8Rows all, bool of_weights, const Operand& operand, Range rows,
                            int64_t width) {
  const std::span<const float> levels = values_of_codes(CodeFormat::kE4M3);
  std::vector<float> values;
  values.reserve(rows.size() * width);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t stored = stored_row(operand, row);
    const int64_t blocks = width / kFp8Block;
    const auto* codes = touched<uint8_t>(all.codes + stored * width, width, Access::kRead);
    const auto* scales = touched<float>(all.scales + stored / (of_weights ? kFp8Block : 1) * blocks,
                                        blocks, Access::kRead);
    for (int64_t i = 0; i < width; ++i) values.push_back(levels[codes[i]] * scales[i / kFp8Block]);
  }
  return values;
}

// Rounds the values to bf16 first, as the kernel does.
void write_fp8(Fp8Rows all, int64_t start, int64_t count, const auto& value) {
  for (int64_t first = 0; first < count; first += kFp8Block) {
    const auto rounded = [&](int64_t i) {
      return to_float(from_float<BFloat16>(value(first + i)));
    };
    float largest = 0;
    for (int64_t i = 0; i < kFp8Block; ++i) largest = fmaxf(largest, fabsf(rounded(i)));
    const Fp8Rows run = all.after(start + first);
    const float scale = *touched<float>(run.scales, 1, Access::kWrite) = fp8_scale(largest);
    auto* codes = touched<uint8_t>(run.codes, kFp8Block, Access::kWrite);
    for (int64_t i = 0; i < kFp8Block; ++i) codes[i] = e4m3_code(rounded(i) / scale);
  }
}

// A window on an operand as it is stored, in fp32.
std::vector<float> read_window(const Operand& operand, Range rows, Range columns) {
  std::vector<float> values;
  values.reserve(rows.size() * columns.size());
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const auto* from =
        touched<BFloat16>(operand.matrix.from(stored_row(operand, row), columns.begin).data,
                          columns.size(), Access::kRead);
    for (int64_t i = 0; i < columns.size(); ++i) values.push_back(to_float(from[i]));
  }
  return values;
}

void write_row(const Matrix& matrix, int64_t row, Range columns, const auto& value) {
  auto* to =
      touched<BFloat16>(matrix.from(row, columns.begin).data, columns.size(), Access::kWrite);
  for (int64_t i = 0; i < columns.size(); ++i) to[i] = from_float<BFloat16>(value(i));
}

std::vector<float> read_row(const Matrix& matrix, int64_t row, Range columns) {
  return read_window(plain(matrix), {row, row + 1}, columns);
}

Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

// The sums of one tile, row by row. Where an axis is the block's rows, it counts from the first.
std::vector<float> sums_of(const Product& whole, Range m, Range n, Range k) {
  const bool ta = whole.a.transposed;
  const bool tb = whole.b.transposed || whole.fp8.present();
  std::vector<float> a;
  std::vector<float> b;
  if (whole.fp8.present()) {
    a = read_fp8(whole.fp8.rows, false, whole.a, m, whole.k);
    b = read_fp8(whole.fp8.weights, true, whole.b, n, whole.k);
  } else {
    a = ta ? read_window(whole.a, k, m) : read_window(whole.a, m, k);
    b = tb ? read_window(whole.b, n, k) : read_window(whole.b, k, n);
  }
  const auto size = [](Range range) { return static_cast<int>(range.size()); };
  std::vector<float> sums(m.size() * n.size());
  count_done({.flops = static_cast<double>(2 * m.size() * n.size() * k.size())});
  openblas_set_num_threads(1);
  cblas_sgemm(CblasRowMajor, ta ? CblasTrans : CblasNoTrans, tb ? CblasTrans : CblasNoTrans,
              size(m), size(n), size(k), 1, a.data(), size(ta ? m : k), b.data(), size(tb ? k : n),
              0, sums.data(), size(n));
  return sums;
}

std::vector<float> rounded_sums_of(const Product& whole, Range m, Range n) {
  std::vector<float> sums = sums_of(whole, m, n, {0, whole.k});
  for (float& sum : sums) sum = to_float(from_float<BFloat16>(sum));
  return sums;
}

float gate_of(const SwiGluEpilogue& swiglu, int64_t row) {
  return swiglu.gates == nullptr ? 1 : value_at(swiglu.gates + value_at(swiglu.order + row));
}

void add_gradient_tile(const Product& whole, Range m, Range n, Range rows) {
  const std::vector<float> sums = sums_of(whole, m, n, rows);
  for (int64_t row = 0; row < m.size(); ++row) {
    const void* start = whole.c.matrix.from(m.begin + row, n.begin).data;
    touched<float>(start, n.size(), Access::kRead);
    auto* to = touched<float>(start, n.size(), Access::kWrite);
    for (int64_t i = 0; i < n.size(); ++i) to[i] += sums[row * n.size() + i];
  }
}

void store_tile(const Product& whole, Range m, Range n) {
  const std::vector<float> sums = rounded_sums_of(whole, m, n);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const float* own = &sums[(row - m.begin) * n.size()];
    const std::vector<float> earlier =
        whole.accumulate ? read_row(whole.c.matrix, row, n) : std::vector<float>(n.size());
    write_row(whole.c.matrix, row, n, [&](int64_t i) { return own[i] + earlier[i]; });
  }
}

void activate_tile(const Product& whole, const SwiGluEpilogue& swiglu, Range m, Range n) {
  const Range of_values = shifted(n, whole.n / 2);
  const std::vector<float> gates = rounded_sums_of(whole, m, n);
  const std::vector<float> values = rounded_sums_of(whole, m, of_values);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const float* gate = &gates[(row - m.begin) * n.size()];
    const float* value = &values[(row - m.begin) * n.size()];
    const float scale = gate_of(swiglu, row);
    const auto out = [&](int64_t i) {
      return kernels::swiglu<cuda::Pack<1>>(gate[i], value[i], scale).v[0];
    };
    if (swiglu.fp8.present()) {
      write_fp8(swiglu.fp8, row * whole.n / 2 + n.begin, n.size(), out);
    } else {
      write_row(swiglu.activation, row, n, out);
    }
    if (!swiglu.projected.present()) continue;
    write_row(swiglu.projected, row, n, [&](int64_t i) { return gate[i]; });
    write_row(swiglu.projected, row, of_values, [&](int64_t i) { return value[i]; });
  }
}

void go_back_through_tile(const Product& whole, const SwiGluEpilogue& swiglu, Range m, Range n) {
  const Range of_values = shifted(n, whole.n);
  const std::vector<float> sums = rounded_sums_of(whole, m, n);
  for (int64_t row = m.begin; row < m.end; ++row) {
    const std::vector<float> gate = read_row(swiglu.projected, row, n);
    const std::vector<float> value = read_row(swiglu.projected, row, of_values);
    const float scale = gate_of(swiglu, row);
    std::vector<kernels::SwiGluGradients<cuda::Pack<1>>> found;
    float dscale = 0;
    for (int64_t i = 0; i < n.size(); ++i) {
      found.push_back(kernels::swiglu_gradients<cuda::Pack<1>>(
          gate[i], value[i], scale, sums[(row - m.begin) * n.size() + i]));
      dscale += found.back().dscale.v[0];
    }
    const auto write_gradient = [&](Range columns, const auto& gradient) {
      write_row(swiglu.projected, row, columns, gradient);
      if (swiglu.fp8.present())
        write_fp8(swiglu.fp8, row * 2 * whole.n + columns.begin, n.size(), gradient);
    };
    write_gradient(n, [&](int64_t i) { return found[i].dgate.v[0]; });
    write_gradient(of_values, [&](int64_t i) { return found[i].dvalue.v[0]; });
    write_row(swiglu.activation, row, n, [&](int64_t i) { return found[i].out.v[0]; });
    if (!swiglu.dgate_parts.present()) continue;
    const int64_t part = n.begin / SwiGluEpilogue::kColumnsInPart;
    *touched<float>(swiglu.dgate_parts.fp32_row(row) + part, 1, Access::kWrite) = dscale;
  }
}

void compute_tile(Product whole, const SwiGluEpilogue& swiglu, const cuda::hopper::Tile& tile) {
  using cuda::hopper::kTileM;
  using cuda::hopper::kTileN;
  const Range m = shifted({0, tile.height}, int64_t{tile.m} * kTileM);
  const auto columns = [&](int64_t width, int64_t most) {
    return Range{tile.n * width, smaller((tile.n + 1) * width, most)};
  };
  if (whole.a.transposed) {
    whole.c.matrix = whole.c.matrix.from(0, tile.group * whole.m * whole.n);
    add_gradient_tile(whole, m, columns(kTileN, whole.n), shifted({0, tile.rows}, tile.first_row));
    return;
  }
  whole.b.matrix = whole.b.matrix.from(0, tile.group * whole.n * whole.k);
  if (whole.fp8.present())
    whole.fp8.weights = whole.fp8.weights.after(tile.group * whole.n * whole.k, true);
  const Range rows = shifted(m, tile.first_row);
  if (swiglu.pass == Pass::kForward) {
    activate_tile(whole, swiglu, rows, columns(kTileN / 2, whole.n / 2));
  } else if (swiglu.pass == Pass::kBackward) {
    go_back_through_tile(whole, swiglu, rows, columns(kTileN, whole.n));
  } else {
    store_tile(whole, rows, columns(kTileN, whole.n));
  }
}

// Each tile counts as a block of its own, so that one which is taken twice shows as a race.
void compute_tiles(const GroupedGemm& product, const SwiGluEpilogue& swiglu, const Fp8Operands& fp8,
                   int blocks) {
  const Gemm& whole = product.whole;
  const auto count = static_cast<int>(product.groups.end);
  const int32_t* starts = product.starts == nullptr
                              ? nullptr
                              : touched<int32_t>(product.starts, count + 1, Access::kRead);
  const cuda::hopper::Groups groups =
      cuda::hopper::groups_of(whole, starts, count, product.first_row);
  for (int block = 0; block < blocks; ++block) {
    cuda::hopper::Tile tile{};
    for (cuda::hopper::TileWalk walk(block, blocks); walk.next(groups, tile);) {
      execution.begin_block();
      if (tile.height > 0) compute_tile({whole, fp8}, swiglu, tile);
    }
  }
}

}  // namespace

// The linker's --wrap sends the program's calls here.
void real_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                      const Fp8Operands& fp8, int multiprocessors,
                      cudaStream_t stream) asm("__real_" MOIETY_HOPPER_GEMM_SYMBOL);
void wrapped_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                         const Fp8Operands& fp8, int multiprocessors,
                         cudaStream_t stream) asm("__wrap_" MOIETY_HOPPER_GEMM_SYMBOL);

void wrapped_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                         const Fp8Operands& fp8, int multiprocessors, cudaStream_t stream) {
  if (settings().capability != 90) report("Hopper's grouped GEMM is only for sm_90");
  gemm_usage().grouped_kernels.insert("Hopper");
  real_hopper_gemm(product, swiglu, fp8, multiprocessors, stream);
  enqueue(stream, "Hopper's grouped GEMM",
          [=] { compute_tiles(product, swiglu, fp8, cuda::hopper::blocks_on(multiprocessors)); });
}

}  // namespace moiety::standin

#endif
