#include "runtime/cpu/stream.h"

#include <omp.h>
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <numeric>

namespace moiety::cpu {
namespace {

constexpr int64_t kWorthWaitingFor = 64 << 10;  // bytes

class CpuEvent final : public Event {
 public:
  void reach() {
    const std::lock_guard lock(mutex_);
    time_ = std::chrono::steady_clock::now();
    reached_ = true;
    changed_.notify_all();
  }

  void synchronize() const override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return reached_; });
  }

  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - dynamic_cast<const CpuEvent&>(earlier).time_)
        .count();
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  bool reached_ = false;
  std::chrono::steady_clock::time_point time_;
};

void counting_sort(const KeySort& job) {
  const auto bucket = [&](int64_t index) {
    return job.keys[index] < 0 ? job.groups : job.keys[index];
  };
  std::vector<int32_t> next(job.groups + 2);
  for (int64_t index = 0; index < job.count; ++index) ++next[bucket(index) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int32_t index = 0; index < job.count; ++index) {
    const int32_t position = next[bucket(index)]++;
    job.sorted_keys[position] = job.keys[index];
    job.order[position] = index;
  }
}

}  // namespace

CpuStream::CpuStream(const Options& options, int threads)
    : all_threads_({*options.kernels, options.bf16, options.sgemm}, threads),
      before_each_job_(options.before_each_job),
      thread_([this] { work(); }) {}

CpuStream::~CpuStream() {
  enqueue(nullptr);
  thread_.join();
}

void CpuStream::enqueue(std::function<void()> job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  arrived_.notify_one();
}

void CpuStream::work() {
  omp_set_num_threads(1);  // for oneDNN, which then leaves the threading to us
  // Arithmetic on denormals is up to 100 times slower. OpenMP's threads inherit this setting.
#ifdef __x86_64__
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#else
  asm volatile("msr fpcr, %0" ::"r"(uint64_t{1} << 24U));  // the same, with default rounding
#endif
  while (true) {
    std::unique_lock lock(mutex_);
    busy_ = !jobs_.empty();
    arrived_.wait(lock, [&] { return !jobs_.empty(); });
    busy_ = true;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    if (!job) return;
    if (before_each_job_) before_each_job_();
    job();
  }
}

EventPtr CpuStream::record() {
  auto event = std::make_shared<CpuEvent>();
  enqueue([event] { event->reach(); });
  return event;
}

void CpuStream::wait(const EventPtr& event) {
  enqueue([this, event] {
    busy_ = false;
    event->synchronize();
  });
}

void CpuStream::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  if (bytes > 0) enqueue([=, this] { all_threads_.fill_bytes(target, value, bytes); });
}

void CpuStream::copy(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) enqueue([=, this] { all_threads_.copy(target, source, bytes); });
}

void CpuStream::upload(void* target, const void* host, int64_t bytes) {
  // Waiting costs less than staging so much: the host only queues work, and is soon ahead again.
  if (bytes >= kWorthWaitingFor) {
    copy(target, host, bytes);
    record()->synchronize();
    return;
  }
  const auto* first = static_cast<const std::byte*>(host);
  enqueue([target, staged = std::vector(first, first + bytes)] {
    if (!staged.empty()) memcpy(target, staged.data(), staged.size());
  });
}

void CpuStream::download(void* host, const void* source, int64_t bytes) {
  // On one thread: others would go on spinning, on the cores that the host needs next.
  if (bytes > 0) enqueue([=] { memcpy(host, source, bytes); });
  synchronize();
}

void CpuStream::sort(const KeySort& job) {
  enqueue([job] { counting_sort(job); });
}

void CpuStream::run_kernel(const Launch& launch) {
  enqueue([this, launch] { all_threads_.run_kernel(launch); });
}

void CpuStream::run_gemm(const Gemm& product) {
  enqueue([this, product] { all_threads_.run_gemm(product); });
}

void CpuStream::run_tasks(std::vector<int64_t> costs, Task task) {
  enqueue([this, costs = std::move(costs), task = std::move(task)] { share_out(costs, task); });
}

// Largest first. A task that would keep the other threads waiting gets them all; the rest get
// one each. The choice depends on the costs alone, so results repeat bit for bit.
void CpuStream::share_out(const std::vector<int64_t>& costs, const Task& task) {
  std::vector<int64_t> order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t index) { return costs[index]; });
  int64_t remaining = std::reduce(costs.begin(), costs.end());
  const int threads = workers();
  size_t next = 0;
  const auto too_large = [&](int64_t cost) { return cost * threads > remaining + remaining / 4; };
  for (; next < order.size() && (threads == 1 || too_large(costs[order[next]])); ++next) {
    task(all_threads_, order[next], 0);
    remaining -= costs[order[next]];
  }
  if (next == order.size()) return;
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (size_t rank = next; rank < order.size(); ++rank) {
    task(all_threads_.thread(omp_get_thread_num()), order[rank], omp_get_thread_num());
  }
}

}  // namespace moiety::cpu
