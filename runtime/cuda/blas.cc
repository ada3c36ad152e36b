#include "runtime/cuda/blas.h"

#include "runtime/cuda/check.h"
#include "runtime/cuda/column_major.h"
#include "runtime/cuda/cublas_library.h"

namespace moiety::cuda {
namespace {

constexpr uint64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLASLt failed while ", action, ": ", MOIETY_CUBLAS(cublasLtGetStatusString)(status));
  }
}

cublasLtMatrixLayoutOpaque_t layout_of(const ColumnMajorMatrix& matrix, int64_t batch) {
  cublasLtMatrixLayoutOpaque_t layout{};
  check_blas(MOIETY_CUBLAS(cublasLtMatrixLayoutInit_internal)(
                 &layout, sizeof layout, by_storage(matrix.dtype, CUDA_R_32F, CUDA_R_16BF),
                 matrix.rows, matrix.columns, matrix.leading),
             "describing a matrix");
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check_blas(
        MOIETY_CUBLAS(cublasLtMatrixLayoutSetAttribute)(&layout, attribute, &value, sizeof value),
        "describing a batch");
  };
  if (batch > 1) {
    set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_step);
  }
  return layout;
}

// CUBLAS_COMPUTE_32F never rounds fp32 inputs to TF32.
cublasLtMatmulDescOpaque_t operation_of(const ColumnMajorGemm& product) {
  cublasLtMatmulDescOpaque_t operation{};
  check_blas(MOIETY_CUBLAS(cublasLtMatmulDescInit_internal)(&operation, sizeof operation,
                                                            CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describing a product");
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, bool is_transposed) {
    const int32_t value = is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check_blas(
        MOIETY_CUBLAS(cublasLtMatmulDescSetAttribute)(&operation, attribute, &value, sizeof value),
        "setting a transpose");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, product.a.transposed);
  set(CUBLASLT_MATMUL_DESC_TRANSB, product.b.transposed);
  return operation;
}

cublasLtMatmulPreferenceOpaque_t preference_of(const ColumnMajorGemm& product) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check_blas(MOIETY_CUBLAS(cublasLtMatmulPreferenceInit_internal)(&preference, sizeof preference),
             "making a preference");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check_blas(MOIETY_CUBLAS(cublasLtMatmulPreferenceSetAttribute)(&preference, attribute, &value,
                                                                   sizeof value),
               "setting a preference");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // A split sum is then joined in fp32, also when the result is bf16.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  // The heuristic does not see the pointers, and assumes 256 bytes unless told.
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, product.a.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, product.b.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, product.c.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, product.c.alignment());
  return preference;
}

}  // namespace

Blas::Blas()
    : workspace_(make_workspace(kWorkspaceBytes)), destroy_(MOIETY_CUBLAS(cublasLtDestroy)) {
  check_blas(MOIETY_CUBLAS(cublasLtCreate)(&handle_), "starting");
}

Blas::~Blas() { destroy_(handle_); }

void Blas::gemm(const Gemm& product, cudaStream_t stream) {
  const ColumnMajorGemm call = to_column_major(product);
  auto operation = operation_of(call);
  auto preference = preference_of(call);
  auto a = layout_of(call.a, call.batch);
  auto b = layout_of(call.b, call.batch);
  auto c = layout_of(call.c, call.batch);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  // cuBLASLt caches these answers itself.
  const cublasStatus_t status = MOIETY_CUBLAS(cublasLtMatmulAlgoGetHeuristic)(
      handle_, &operation, &a, &b, &c, &c, &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_SUCCESS || found == 0) {
    fail("cuBLASLt has no kernel for a product of ", product.m, " x ", product.n, " x ", product.k,
         " (", MOIETY_CUBLAS(cublasLtGetStatusString)(status), ")");
  }
  const float alpha = 1;
  check_blas(
      MOIETY_CUBLAS(cublasLtMatmul)(handle_, &operation, &alpha, call.a.data, &a, call.b.data, &b,
                                    &call.beta, call.c.data, &c, call.c.data, &c, &best.algo,
                                    workspace_.get(), kWorkspaceBytes, stream),
      "multiplying");
}

}  // namespace moiety::cuda
