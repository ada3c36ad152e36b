#pragma once

#include <cublasLt.h>

#include "runtime/cuda/handles.h"

namespace moiety::cuda {

// cuBLASLt, with a workspace for one stream.
class Blas {
 public:
  Blas();
  ~Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;

  void gemm(const Gemm& product, cudaStream_t stream);

 private:
  OwnedMemory workspace_;
  cublasLtHandle_t handle_ = nullptr;
  decltype(&cublasLtDestroy) destroy_;  // found early, since a search can fail
};

}  // namespace moiety::cuda
