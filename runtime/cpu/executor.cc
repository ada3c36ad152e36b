#include "runtime/cpu/executor.h"

#include <oneapi/dnnl/dnnl.h>

#include "runtime/core/tensor.h"
#include "runtime/kernels/elementwise.h"

namespace moiety::cpu {
namespace {

// In elements. Below this, waking another thread costs more than it saves.
constexpr int64_t kSmallestShare = 4096;
constexpr int64_t kCacheLine = 16;  // in floats

// A staged block of both operands fits in a core's second-level cache.
constexpr int64_t kStagedDepth = 256;
constexpr int64_t kStagedRows = 256;
constexpr int64_t kStagedColumns = 1024;

// The part of a product that gives these rows and columns, from this stretch of the sum.
Gemm block_of(const Gemm& product, Range rows, Range columns, Range depth) {
  const auto from = [](Operand operand, int64_t row, int64_t column) {
    operand.matrix =
        operand.transposed ? operand.matrix.from(column, row) : operand.matrix.from(row, column);
    return operand;
  };
  return {rows.size(),
          columns.size(),
          depth.size(),
          from(product.a, rows.begin, depth.begin),
          from(product.b, depth.begin, columns.begin),
          from(product.c, rows.begin, columns.begin),
          product.accumulate || depth.begin > 0,
          product.batch};
}

void each_stretch(int64_t count, int64_t most, const auto& visit) {
  for (int64_t first = 0; first < count; first += most) {
    visit(Range{first, smaller(count, first + most)});
  }
}

// oneDNN walks down the columns of a transposed `a` in place. If its rows lie a large power of two
// apart they all compete for a few cache sets, and the product runs at as little as 40% of its
// speed.
bool thrashes_cache(const Gemm& product) {
  return product.a.transposed && product.a.matrix.stride % 128 == 0 && product.k > 64 &&
         product.n >= 64;
}

Matrix padded_matrix(std::vector<float>& buffer, int64_t rows, int64_t width) {
  const int64_t stride = padded_width(width);
  buffer.resize(larger(std::ssize(buffer), rows * stride + kCacheLine));
  const auto address = reinterpret_cast<uintptr_t>(buffer.data()) / sizeof(float);
  return {buffer.data() + (kCacheLine - address % kCacheLine), stride};
}

}  // namespace

void onednn_sgemm(const Gemm& product) {
  const auto& [m, n, k, a, b, c, accumulate, batch] = product;
  const dnnl_status_t status =
      dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, 1,
                 a.matrix.fp32_row(0), a.matrix.stride, b.matrix.fp32_row(0), b.matrix.stride,
                 accumulate ? 1 : 0, c.matrix.fp32_row(0), c.matrix.stride);
  if (status != dnnl_success) fail("oneDNN's GEMM of ", m, " x ", n, " x ", k, " gave ", status);
}

void OneThread::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  memset(target, value, bytes);
}

void OneThread::run_gemm(const Gemm& product) {
  for (int64_t index = 0; index < product.batch; ++index) {
    Gemm single = product;
    single.batch = 1;
    for (Operand* operand : {&single.a, &single.b, &single.c}) {
      operand->matrix = operand->matrix.from(0, index * operand->batch_step);
    }
    if (single.a.matrix.dtype == DType::kF32 && !thrashes_cache(single)) {
      sgemm_(single);
    } else {
      run_staged(single);
    }
  }
}

// Copies blocks of the operands to fp32 with a harmless stride.
void OneThread::run_staged(const Gemm& product) {
  const bool narrow_result = product.c.matrix.dtype == DType::kBF16;
  each_stretch(product.n, kStagedColumns, [&](Range columns) {
    const Gemm strip = block_of(product, {0, product.m}, columns, {0, product.k});
    Gemm wide = strip;
    if (narrow_result) {
      wide.c = strip.accumulate ? staged(strip.c, strip.m, strip.n, c_)
                                : plain(padded_matrix(c_, strip.m, strip.n));
    }
    each_stretch(wide.k, kStagedDepth, [&](Range depth) {
      Gemm slab = block_of(wide, {0, wide.m}, {0, wide.n}, depth);
      if (slab.b.matrix.dtype != DType::kF32) slab.b = staged(slab.b, slab.k, slab.n, b_);
      each_stretch(slab.m, kStagedRows, [&](Range rows) {
        Gemm block = block_of(slab, rows, {0, slab.n}, {0, slab.k});
        block.a = staged(block.a, block.m, block.k, a_);
        sgemm_(block);
      });
    });
    if (narrow_result) {
      launch({strip.m, strip.n, DType::kBF16},
             kernels::Narrow{wide.c.matrix, strip.c.matrix, strip.n, strip.m * strip.n});
    }
  });
}

Operand OneThread::staged(const Operand& operand, int64_t rows, int64_t columns,
                          std::vector<float>& buffer) {
  if (operand.transposed) std::swap(rows, columns);
  const Matrix copy = padded_matrix(buffer, rows, columns);
  launch({rows, columns, operand.matrix.dtype},
         kernels::Widen{operand.matrix, copy, columns, rows * columns});
  return {copy, operand.transposed};
}

void AllThreads::split(int64_t work, int64_t most_parts, const auto& run) {
  const int64_t parts = smaller(smaller(size(), most_parts), work / kSmallestShare);
  if (parts <= 1) {
    run(threads_.front(), 0, 1);
    return;
  }
  // A team of another size would make OpenMP end threads, and start them again later.
#pragma omp parallel for num_threads(size()) schedule(static)
  for (int64_t part = 0; part < parts; ++part) run(threads_[part], part, parts);
}

void AllThreads::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  split(bytes / 64, size(), [&](OneThread& thread, int64_t part, int64_t parts) {
    const Range own = Range{0, bytes}.part(part, parts);
    thread.fill_bytes(static_cast<std::byte*>(target) + own.begin, value, own.size());
  });
}

void AllThreads::run_kernel(const Launch& launch) {
  const Range rows{0, launch.grid.rows};
  split(rows.size() * launch.grid.width, rows.size(),
        [&](OneThread& thread, int64_t part, int64_t parts) {
          thread.run_rows(launch, rows.part(part, parts));
        });
}

// Each thread takes a tile of the result, as near to square as their number allows.
void AllThreads::run_gemm(const Gemm& product) {
  const int64_t row_units = divide_up(product.m, kCacheLine);
  const int64_t column_units = divide_up(product.n, kCacheLine);
  split(row_units * product.n * product.k * product.batch / 4, row_units * column_units,
        [&](OneThread& thread, int64_t part, int64_t parts) {
          const auto edges = [&](int64_t across) {
            return divide_up(row_units, parts / across) + divide_up(column_units, across);
          };
          int64_t across = 1;
          for (int64_t other = 2; other <= parts; ++other) {
            if (parts % other == 0 && edges(other) < edges(across)) across = other;
          }
          const auto share = [](int64_t count, int64_t index, int64_t of) {
            const Range units = Range{0, divide_up(count, kCacheLine)}.part(index, of);
            return Range{units.begin * kCacheLine, smaller(count, units.end * kCacheLine)};
          };
          const Range rows = share(product.m, part / across, parts / across);
          const Range columns = share(product.n, part % across, across);
          if (rows.size() > 0 && columns.size() > 0) {
            thread.run_gemm(block_of(product, rows, columns, {0, product.k}));
          }
        });
}

}  // namespace moiety::cpu
