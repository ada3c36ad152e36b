#include "runtime/cuda/cudnn_attention.h"

#include <cudnn_frontend.h>

#include <cmath>
#include <iostream>
#include <map>

#include "runtime/core/error.h"

namespace moiety::cuda {
namespace {

namespace fe = cudnn_frontend;
using fe::graph::Graph;
using fe::graph::Tensor_attributes;
using Pass = FusedAttention::Pass;

enum Id : uint8_t { kQ = 1, kK, kV, kOut, kLogSums, kDOut, kDQ, kDK, kDV };

// cuDNN's axes are batch, head, position and column, whatever their order in memory.
Tensor_attributes& lay_out(Tensor_attributes& tensor, Id id, const AttentionShape& shape) {
  tensor.set_uid(id);
  if (id == kLogSums) {
    return tensor.set_data_type(fe::DataType_t::FLOAT)
        .set_dim({shape.batch, shape.query_heads, shape.length, 1})
        .set_stride({shape.query_heads * shape.length, shape.length, 1, 1});
  }
  const bool of_keys = id == kK || id == kV || id == kDK || id == kDV;
  const int64_t stride = id == kOut || id == kDOut ? shape.out_stride : shape.qkv_stride;
  return tensor.set_data_type(fe::DataType_t::BFLOAT16)
      .set_dim({shape.batch, of_keys ? shape.key_heads : shape.query_heads, shape.length,
                shape.head_size})
      .set_stride({shape.length * stride, shape.head_size, stride, 1});
}

// The left bound counts the query's own key, as `window` does.
template <class Attributes>
Attributes causal(const AttentionShape& shape) {
  Attributes attributes;
  attributes.set_attn_scale(1.0F / std::sqrt(static_cast<float>(shape.head_size)))
      .set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT)
      .set_diagonal_band_right_bound(0);
  if (shape.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(shape.window));
  return attributes;
}

void describe(Graph& graph, const AttentionShape& shape, Pass pass, bool repeatable) {
  graph.set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Id id) {
    Tensor_attributes tensor;
    return graph.tensor(lay_out(tensor, id, shape));
  };
  const auto output = [&](const std::shared_ptr<Tensor_attributes>& tensor, Id id) {
    lay_out(*tensor, id, shape).set_output(true);
  };
  if (pass == Pass::kForward) {
    const auto [out, log_sums] =
        graph.sdpa(input(kQ), input(kK), input(kV),
                   causal<fe::graph::SDPA_attributes>(shape).set_generate_stats(true));
    output(out, kOut);
    output(log_sums, kLogSums);
    return;
  }
  const auto [dq, dk, dv] = graph.sdpa_backward(
      input(kQ), input(kK), input(kV), input(kOut), input(kDOut), input(kLogSums),
      causal<fe::graph::SDPA_backward_attributes>(shape).set_deterministic_algorithm(repeatable));
  output(dq, kDQ);
  output(dk, kDK);
  output(dv, kDV);
}

// Without a handle, the graph must have been told of its GPU.
fe::error_t find_kernel(Graph& graph, cudnnHandle_t handle, bool repeatable) {
  fe::error_t status = graph.validate();
  if (status.is_good()) {
    status =
        handle == nullptr ? graph.build_operation_graph() : graph.build_operation_graph(handle);
  }
  if (status.is_good()) status = graph.create_execution_plans({fe::HeurMode_t::A});
  if (status.is_bad()) return status;
  if (repeatable) graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
  return graph.check_support();
}

void check_cudnn(cudnnStatus_t status, const char* action) {
  if (status != CUDNN_STATUS_SUCCESS) {
    fail("cuDNN failed while ", action, ": ", cudnnGetErrorString(status),
         ". Set gpu.attention=GEMMS to run without it");
  }
}

class CudnnAttention final : public FusedAttention {
 public:
  CudnnAttention(cudaStream_t stream, bool repeatable) : repeatable_(repeatable) {
    check_cudnn(cudnnCreate(&handle_), "starting");
    check_cudnn(cudnnSetStream(handle_, stream), "choosing a stream");
  }
  ~CudnnAttention() override {
    graphs_.clear();
    cudnnDestroy(handle_);
  }
  CudnnAttention(const CudnnAttention&) = delete;
  CudnnAttention& operator=(const CudnnAttention&) = delete;

  // To sum in a fixed order, cuDNN stores every score's gradient in bf16: 2 GiB of them at most.
  int64_t most_scores() const override { return repeatable_ ? int64_t{1} << 30 : INT64_MAX; }

  std::optional<int64_t> workspace_bytes(const AttentionShape& shape, Pass pass) override {
    const auto [entry, is_new] = graphs_.try_emplace({shape, pass});
    if (is_new) entry->second = build(shape, pass);
    int64_t bytes = 0;
    if (!entry->second || entry->second->get_workspace_size(bytes).is_bad()) return std::nullopt;
    return bytes;
  }

  void run(const AttentionShape& shape, Pass pass, const AttentionData& data,
           void* workspace) override {
    std::unordered_map<int64_t, void*> pointers{
        {kQ, data.q}, {kK, data.k}, {kV, data.v}, {kOut, data.out}, {kLogSums, data.log_sums}};
    if (pass == Pass::kBackward) {
      pointers.insert({{kDOut, data.dout}, {kDQ, data.dq}, {kDK, data.dk}, {kDV, data.dv}});
    }
    fe::error_t status = graphs_.at({shape, pass})->execute(handle_, pointers, workspace);
    if (status.is_bad()) {
      fail("cuDNN's attention failed: ", status.get_message(),
           ". Set gpu.attention=GEMMS to run without it");
    }
  }

 private:
  // Null if there is no kernel. Falling back is right but slow, so it is said, once.
  std::unique_ptr<Graph> build(const AttentionShape& shape, Pass pass) {
    auto graph = std::make_unique<Graph>();
    describe(*graph, shape, pass, repeatable_);
    fe::error_t status = find_kernel(*graph, handle_, repeatable_);
    if (status.is_good()) status = graph->build_plans();
    if (status.is_good()) return graph;
    if (!std::exchange(warned_, true)) {
      std::cerr << concat(
          "moiety: attention with heads of ", shape.head_size, " on ", shape.length,
          " tokens runs from GEMMs, which is slower. cuDNN says: ", status.get_message(), "\n");
    }
    return nullptr;
  }

  bool repeatable_;
  bool warned_ = false;
  cudnnHandle_t handle_ = nullptr;
  std::map<std::pair<AttentionShape, Pass>, std::unique_ptr<Graph>> graphs_;
};

}  // namespace

std::unique_ptr<FusedAttention> make_cudnn_attention(cudaStream_t stream, bool repeatable) {
  return std::make_unique<CudnnAttention>(stream, repeatable);
}

std::string cudnn_objection(const DescribedGpu& gpu, const AttentionShape& shape, Pass pass,
                            bool repeatable) {
  const auto properties = std::make_shared<fe::DeviceProperties>();
  fe::error_t status = properties->deserialize({gpu.properties.begin(), gpu.properties.end()});
  if (status.is_bad()) fail("cuDNN cannot read a GPU's description: ", status.get_message());
  Graph graph;
  graph.set_device_properties(properties).set_sm_version(gpu.capability);
  describe(graph, shape, pass, repeatable);
  status = find_kernel(graph, nullptr, repeatable);
  return status.is_good() ? "" : concat("no kernel. ", status.get_message());
}

}  // namespace moiety::cuda
