// What a kernel is written against.
//
// A kernel is a plain struct of arguments with `operator()(team, row)`. On the CPU a team is one
// thread and a pack is a Highway vector (cpu/vector_team.h). On CUDA a team is 1 to 256 threads
// and a pack is eight values (cuda/lane_team.h).
//
//   team.row(matrix, r)       a pointer to a row, in the launch's storage type
//   team.each(width, body)    calls body(at) for packs that cover the columns
//   team.sum(width, body)     the sum, or
//   team.max(width, body)     the largest, of the packs that body returns; every lane gets it
//   team.each_index(n, body)  calls body(i) once for each i
//   team.split(n, width, body)  calls body(part, i) once for each i, where `part` is as much of
//                             the team as `width` columns keep busy. It has only `each`
//   team.each_row(n, body)    the same, where `part` is a whole team, of at most a warp
//   team.multiply(gemm)       a small product of fp32 matrices, with a sync before and after. In a
//                             launch of bf16, a GPU rounds the operands to 11 bits
//   team.hold(runs, body)     for several passes that share their loads: see held.h
//   team.set(pointer, value)  writes one value
//   team.sync()               lets each lane read what the others wrote, and overwrite what they
//                             read. Passes of the same width need none: a column keeps its lane
//
//   at.load(row), at.store(row, pack), at.fill(value), at.columns()
//
// A body changes nothing but through `at`: a team may call it once more to see what it touches.
//
// Packs hold fp32 and mix with floats. They have + - * /, exp, sqrt, reciprocal,
// where_less(a, b, yes, no) and where_equal(a, b, yes, no).
#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/base/matrix.h"

namespace moiety::kernels {

inline constexpr float kInfinity = __builtin_huge_valf();

// The width of a launch whose teams use `multiply` or `each_row`.
inline constexpr int64_t kWidthToMultiply = 4096;

// An index that points nowhere: a dropped choice, or a token without a target.
inline constexpr int32_t kNone = -1;

// These two are within 2 ulp. On a GPU each is one instruction, where a division branches and so
// holds back the loads behind it.
MOIETY_SHARED float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0F / x;
#endif
}

MOIETY_SHARED float inverse_sqrt(float x) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0F / sqrtf(x);
#endif
}

template <class Pack>
MOIETY_SHARED Pack sigmoid(const Pack& x) {
  return reciprocal(1.0F + exp(0.0F - x));
}

template <class Team, class T>
MOIETY_SHARED float dot(const Team& team, int64_t width, const T* a, const T* b) {
  return team.sum(width, [&](auto at) { return at.load(a) * at.load(b); });
}

// Integer sums do not depend on their order, so this is the one atomic that kernels may use.
MOIETY_SHARED void increment(int32_t* counter) {  // NOLINT(readability-non-const-parameter)
#ifdef __CUDA_ARCH__
  atomicAdd(counter, 1);
#else
  __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
#endif
}

// A run of elements with no rows of its own is cut into rows of this width.
inline constexpr int64_t kFlatWidth = 2048;

MOIETY_SHARED int64_t flat_width(int64_t count, int64_t row) {
  return smaller(kFlatWidth, count - row * kFlatWidth);
}

}  // namespace moiety::kernels
