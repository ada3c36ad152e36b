#include "runtime/cpu/onednn.h"

#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <tuple>

namespace moiety::cpu {
namespace {

using dnnl::memory;

const dnnl::engine& onednn_engine() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

memory::desc layout_of(const Operand& operand, int64_t rows, int64_t columns, int64_t stride) {
  return {{rows, columns},
          by_storage(operand.matrix.dtype, memory::data_type::f32, memory::data_type::bf16),
          operand.transposed ? memory::dims{1, stride} : memory::dims{stride, 1}};
}

// An expert's rows differ in every step, so the sizes are left open until each call.
dnnl::matmul matmul_of_any_size(const Gemm& product) {
  const auto open = [](const Operand& operand) {
    return layout_of(operand, DNNL_RUNTIME_DIM_VAL, DNNL_RUNTIME_DIM_VAL, DNNL_RUNTIME_DIM_VAL);
  };
  dnnl::post_ops after;
  if (product.accumulate) after.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
#if DNNL_VERSION_MAJOR < 3
  return dnnl::matmul::primitive_desc({open(product.a), open(product.b), open(product.c)},
                                      attributes, onednn_engine());
#else
  return dnnl::matmul::primitive_desc(onednn_engine(), open(product.a), open(product.b),
                                      open(product.c), attributes);
#endif
}

}  // namespace

bool has_bf16_instructions() {
  // A later instruction set has the bits of those that it includes.
  const auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

void onednn_gemm(const Gemm& product) {
  // A primitive's scratch space belongs to the thread that made it.
  thread_local std::map<std::tuple<DType, bool, bool, bool>, dnnl::matmul> matmuls;
  thread_local dnnl::stream stream(onednn_engine());
  const auto& [m, n, k, a, b, c, accumulate, batch] = product;
  dnnl::matmul& matmul = matmuls[{a.matrix.dtype, a.transposed, b.transposed, accumulate}];
  if (!matmul) matmul = matmul_of_any_size(product);
  const auto bound = [](const Operand& operand, int64_t rows, int64_t columns) {
    return memory(layout_of(operand, rows, columns, operand.matrix.stride), onednn_engine(),
                  operand.matrix.data);
  };
  matmul.execute(stream, {{DNNL_ARG_SRC, bound(a, m, k)},
                          {DNNL_ARG_WEIGHTS, bound(b, k, n)},
                          {DNNL_ARG_DST, bound(c, m, n)}});
  stream.wait();
}

}  // namespace moiety::cpu
