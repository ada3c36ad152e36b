#pragma once

#include <optional>

#include "launcher/config/hardware.pb.h"
#include "runtime/core/device.h"
#include "runtime/core/fused_attention.h"

namespace moiety {

// Computes nothing. Its clock goes on by the time that the hardware needs for each launch's work.
class DryStream final : public Stream, private IntervalListener {
 public:
  DryStream(const config::Hardware& hardware, int workers);

  EventPtr record() override;
  void wait(const EventPtr& /*event*/) override {}
  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void copy(void* target, const void* source, int64_t bytes) override;
  void upload(void* target, const void* host, int64_t bytes) override { copy(target, host, bytes); }
  // Gives zeros, or for the groups of the last sort starts that are evenly spaced.
  void download(void* host, const void* source, int64_t bytes) override;
  void sort(const KeySort& job) override { sorted_ = job; }
  void run_tasks(std::vector<int64_t> costs, Task task) override;
  int workers() const override { return workers_; }

 private:
  void run_kernel(const Launch& /*launch*/) override {}
  void run_gemm(const Gemm& /*product*/) override {}
  void run_group_table(const Gemm& /*whole*/, const GroupTable& /*table*/) override {}
  void run_fused_gemm(const GroupedGemm& /*product*/, const SwiGluEpilogue& /*swiglu*/) override {}

  void open(const char* /*name*/) override {}
  void close() override {}
  void declared(const DeclaredWork& work) override;

  const config::Hardware& hardware_;
  int workers_;
  double clock_s_ = 0;
  DeclaredWork all_;
  KeySort sorted_{};
};

// A device for predictions. Its memory is addresses with nothing behind them, so any model fits.
class DryDevice final : public Device {
 public:
  // Without `attention`, it has no library for that.
  DryDevice(const config::Hardware& hardware, const Tiling& tiling, int workers,
            std::optional<AttentionLimits> attention);

  std::string description() const override { return "a plan"; }
  int64_t memory_bytes() const override { return INT64_MAX; }
  int64_t free_bytes() const override { return INT64_MAX; }
  const Tiling& tiling() const override { return tiling_; }
  Stream& compute() override { return compute_; }
  Stream& communication() override { return communication_; }
  FusedAttention* fused_attention() override { return attention_.get(); }
  Pool& host_pool() override { return pool(); }

 private:
  std::byte* reserve(int64_t bytes) override;
  void unreserve(std::byte* /*segment*/, int64_t /*bytes*/) override {}

  Tiling tiling_;
  DryStream compute_, communication_;
  std::unique_ptr<FusedAttention> attention_;
  int64_t reserved_ = 0;
};

}  // namespace moiety
