#include "runtime/cpu/executor.h"

#include <sys/mman.h>

#include <utility>

#include "runtime/core/tensor.h"
#include "runtime/cpu/onednn.h"
#include "runtime/kernels/elementwise.h"
#include "runtime/kernels/gather.h"

namespace moiety::cpu {
namespace {

// In elements. Below this, waking another thread costs more than it saves.
constexpr int64_t kSmallestShare = 4096;
constexpr int64_t kEvenShare = 4;   // products for each thread, after which one more matters little
constexpr int64_t kCacheLine = 16;  // in floats

// A bf16 result of a long sum is summed in fp32, this much at a time.
constexpr int64_t kWideRows = 768;
constexpr int64_t kWideColumns = 512;

// Copies and padding would cost more than AMX gains.
constexpr int64_t kTooThinForOneDnn = 16;

// The part of a product that gives these rows and columns, from this part of its sum.
Gemm block_of(const Gemm& product, Range rows, Range columns, Range depth) {
  const auto from = [](Operand operand, int64_t row, int64_t column) {
    if (operand.transposed) std::swap(row, column);
    if (operand.order != nullptr) operand.order += std::exchange(row, 0);
    operand.matrix = operand.matrix.from(row, column);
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

Gemm part_of_batch(Gemm product, Range part) {
  product.batch = part.size();
  for (Operand* operand : {&product.a, &product.b, &product.c}) {
    operand->matrix = operand->matrix.from(0, part.begin * operand->batch_step);
  }
  return product;
}

void each_stretch(int64_t count, int64_t most, const auto& visit) {
  for (int64_t first = 0; first < count; first += most) {
    visit(Range{first, smaller(count, first + most)});
  }
}

// In small pages, parts of a packed block would push each other out of the cache.
std::shared_ptr<float> gemm_workspace() {
  constexpr size_t kHugePage = 2 << 20;
  static_assert(kGemmWorkspace * sizeof(float) <= kHugePage);
  std::shared_ptr<float> memory(static_cast<float*>(std::aligned_alloc(kHugePage, kHugePage)),
                                std::free);
  if (!memory) throw std::bad_alloc();
  madvise(memory.get(), kHugePage, MADV_HUGEPAGE);
  return memory;
}

Matrix padded_matrix(std::vector<float>& buffer, int64_t rows, int64_t width) {
  const int64_t stride = padded_width(width);
  buffer.resize(larger(std::ssize(buffer), rows * stride + kCacheLine));
  const auto address = reinterpret_cast<uintptr_t>(buffer.data()) / sizeof(float);
  return {buffer.data() + (kCacheLine - address % kCacheLine), stride};
}

}  // namespace

OneThread::OneThread(const Arithmetic& arithmetic)
    : arithmetic_(arithmetic), workspace_(gemm_workspace()) {}

void OneThread::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  memset(target, value, bytes);
}

void OneThread::run_gemm(const Gemm& product) {
  for (int64_t index = 0; index < product.batch; ++index) {
    const Gemm single = part_of_batch(product, {index, index + 1});
    if (single.c.matrix.dtype == DType::kF32 ||
        (single.k <= unbroken_sum(arithmetic_.bf16) && arithmetic_.sgemm == nullptr)) {
      multiply(single);
    } else {
      multiply_and_narrow(single);
    }
  }
}

void OneThread::multiply(const Gemm& product) {
  if (arithmetic_.sgemm != nullptr) {
    Gemm wide = product;
    wide.a = staged(product.a, product.m, product.k, a_);
    wide.b = staged(product.b, product.k, product.n, b_);
    arithmetic_.sgemm(wide);
  } else if (product.a.matrix.dtype == DType::kBF16 && arithmetic_.bf16 == Bf16Method::kOneDnn &&
             smaller(product.m, smaller(product.n, product.k)) > kTooThinForOneDnn) {
    each_stretch(product.n, kOneDnnBlock, [&](Range columns) {
      each_stretch(product.m, kOneDnnBlock, [&](Range rows) {
        each_stretch(product.k, kOneDnnBlock,
                     [&](Range depth) { onednn_gemm(block_of(product, rows, columns, depth)); });
      });
    });
  } else {
    arithmetic_.table.multiply(product, arithmetic_.bf16, workspace_.get());
  }
}

void OneThread::multiply_and_narrow(const Gemm& product) {
  each_stretch(product.n, kWideColumns, [&](Range columns) {
    each_stretch(product.m, kWideRows, [&](Range rows) {
      const Gemm block = block_of(product, rows, columns, {0, product.k});
      Gemm wide = block;
      wide.c = block.accumulate ? staged(block.c, block.m, block.n, c_)
                                : plain(padded_matrix(c_, block.m, block.n));
      multiply(wide);
      launch({block.m, block.n, DType::kBF16},
             kernels::CastFromFloat{wide.c.matrix, block.c.matrix, block.n, block.m * block.n});
    });
  });
}

// As a plain fp32 matrix, which is a copy unless it is one already.
Operand OneThread::staged(const Operand& operand, int64_t rows, int64_t columns,
                          std::vector<float>& buffer) {
  if (operand.matrix.dtype == DType::kF32 && operand.order == nullptr) return operand;
  if (operand.transposed) std::swap(rows, columns);
  const Matrix copy = padded_matrix(buffer, rows, columns);
  const Grid grid{rows, columns, operand.matrix.dtype};
  if (operand.order == nullptr) {
    launch(grid, kernels::CastToFloat{operand.matrix, copy, columns, rows * columns});
  } else {
    launch(grid, kernels::GatherRows{operand.matrix, copy, operand.order, operand.top_k, columns});
  }
  return {copy, operand.transposed};
}

AllThreads::AllThreads(const Arithmetic& arithmetic, int threads) {
  for (int thread = 0; thread < threads; ++thread) threads_.emplace_back(arithmetic);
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

void AllThreads::copy(void* target, const void* source, int64_t bytes) {
  split(bytes / 64, size(), [&](OneThread& /*thread*/, int64_t part, int64_t parts) {
    const Range own = Range{0, bytes}.part(part, parts);
    memcpy(static_cast<std::byte*>(target) + own.begin,
           static_cast<const std::byte*>(source) + own.begin, own.size());
  });
}

void AllThreads::run_kernel(const Launch& launch) {
  const Range rows{0, launch.grid.rows};
  split(rows.size() * launch.grid.width, rows.size(),
        [&](OneThread& thread, int64_t part, int64_t parts) {
          thread.run_rows(launch, rows.part(part, parts));
        });
}

void AllThreads::run_gemm(const Gemm& product) {
  const int64_t row_units = divide_up(product.m, kCacheLine);
  const int64_t column_units = divide_up(product.n, kCacheLine);
  const int64_t work = row_units * product.n * product.k * product.batch / 4;
  // Whole products of a batch go to the thread whose share of a kernel's rows made their operands.
  // Reading them from another core's cache can take longer than multiplying.
  if (product.batch % size() == 0 || product.batch >= kEvenShare * size()) {
    split(work, product.batch, [&](OneThread& thread, int64_t part, int64_t parts) {
      thread.run_gemm(part_of_batch(product, Range{0, product.batch}.part(part, parts)));
    });
    return;
  }
  // Otherwise each thread takes a tile of the result, as near to square as their number allows.
  split(work, row_units * column_units, [&](OneThread& thread, int64_t part, int64_t parts) {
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
