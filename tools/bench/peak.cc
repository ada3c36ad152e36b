// Prints the GFLOP/s of fused multiply-adds in registers, on all cores at once: the best of a few
// short tries. Compile it for this processor, with OpenMP.
#include <omp.h>

#include <algorithm>
#include <cstdio>

int main() {
#ifdef __AVX512F__
  constexpr int kLanes = 16;
#else
  constexpr int kLanes = 8;
#endif
  using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
  constexpr int kSums = 12;
  constexpr long kRounds = 10'000'000;
  double best = 0;
  for (int attempt = 0; attempt < 12; ++attempt) {
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Vector sums[kSums] = {};
      Vector factor = {};
      for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
        for (Vector& sum : sums) asm volatile("vfmadd231ps %1, %1, %0" : "+x"(sum) : "x"(factor));
      }
    }
    const double flops = 2.0 * kLanes * kSums * kRounds * omp_get_max_threads();
    best = std::max(best, flops / (omp_get_wtime() - start) / 1e9);
  }
  std::printf("%.1f\n", best);
}
