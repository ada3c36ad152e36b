// cuDNN builds and judges our attention graphs for GPUs that are only described to it.
#ifdef MOIETY_WITH_CUDNN

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "runtime/cuda/cudnn_attention.h"

namespace moiety::test {
namespace {

cuda::DescribedGpu described_gpu(int capability, int multiprocessors, int shared_kib) {
  const nlohmann::json properties{{"deviceName", "described"},
                                  {"deviceVer", capability * 10},
                                  {"driverVer", 13000},
                                  {"cudaDeviceId", 0},
                                  {"pciDeviceId", 0},
                                  {"isTccDriver", 0},
                                  {"supportCoopLaunch", 1},
                                  {"multiProcessorCount", multiprocessors},
                                  {"warpSize", 32},
                                  {"maxGridSize", {INT32_MAX, 65535, 65535}},
                                  {"maxBlockSize", {1024, 1024, 64}},
                                  {"maxThreadsPerBlock", 1024},
                                  {"maxThreadsPerSM", 2048},
                                  {"maxCtasPerSM", 32},
                                  {"regsPerBlock", 65536},
                                  {"maxRegistersPerSM", 65536},
                                  {"maxSharedMemoryPerBlock", 48 << 10},
                                  {"maxSharedMemoryPerBlockOptin", shared_kib << 10},
                                  {"reservedSharedMemoryPerBlock", 1024},
                                  {"totalGlobalMem", int64_t{80} << 30},
                                  {"l2CacheSize", 40 << 20},
                                  {"smClockRateKHz", 1400000},
                                  {"memClockRateKHz", 1600000}};
  return {capability, properties.dump()};
}

AttentionShape packed_shape(int64_t batch, int64_t length, int64_t queries, int64_t keys,
                            int64_t size, int64_t window) {
  return {batch, length, queries, keys, size, window, (queries + 2 * keys) * size, queries * size};
}

TEST(Cudnn, HasKernelsForOurGraphsOnAmpereAndHopper) {
  // cuDNN wants a driver's library, but the toolkit's stand-in will do.
  if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr &&
      dlopen(MOIETY_DRIVER_STUB, RTLD_NOW) == nullptr) {
    GTEST_SKIP() << "this machine has neither a driver nor " << MOIETY_DRIVER_STUB;
  }
  using Pass = FusedAttention::Pass;
  AttentionShape some_heads = packed_shape(1, 8192, 32, 4, 128, 0);
  some_heads.query_heads = 16;
  some_heads.key_heads = 2;
  for (const cuda::DescribedGpu& gpu : {described_gpu(80, 108, 163), described_gpu(90, 132, 227)}) {
    for (const AttentionShape& shape :
         {packed_shape(4, 4096, 16, 16, 128, 0), packed_shape(2, 4096, 32, 4, 128, 0),
          packed_shape(1, 1536, 8, 2, 64, 200), packed_shape(256, 128, 4, 2, 8, 1), some_heads}) {
      for (const bool repeatable : {false, true}) {
        for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
          EXPECT_EQ(cuda::cudnn_objection(gpu, shape, pass, repeatable), "")
              << "capability " << gpu.capability << ", length " << shape.length << ", repeatable "
              << repeatable << ", backward " << (pass == Pass::kBackward);
        }
      }
    }
    EXPECT_NE(cuda::cudnn_objection(gpu, packed_shape(1, 128, 2, 2, 512, 0), Pass::kBackward, true),
              "");
  }
}

}  // namespace
}  // namespace moiety::test

#endif
