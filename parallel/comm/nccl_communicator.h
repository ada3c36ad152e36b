#pragma once

#include <nccl.h>

#include "parallel/comm/communicator.h"
#include "runtime/cuda/device.h"

namespace moiety {

// MPI only carries NCCL's first handshake.
class NcclCommunicator final : public Communicator {
 public:
  // NCCL gets that many of the GPU's multiprocessors to itself, or with 0 takes what it likes.
  NcclCommunicator(const World& world, cuda::CudaDevice& device, int multiprocessors);
  ~NcclCommunicator() override;
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

 private:
  void post(Exchange messages) override;
  Mark mark(const char* exchange) override;
  void connect_all();

  cuda::CudaStream& stream_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace moiety
