#include "parallel/comm/nccl_communicator.h"

#include <cstdlib>

#include "runtime/cuda/check.h"

namespace moiety {
namespace {

std::string complaint(ncclResult_t status, const char* what) {
  const bool confined = std::getenv("SLURM_GPUS_PER_TASK") != nullptr;
  return concat(
      "NCCL failed during ", what, ": ", ncclGetErrorString(status), ". ",
      ncclGetLastError(nullptr),
      confined ? ". --gpus-per-task can hide a node's GPUs from each other: use --gpus-per-node"
               : "");
}

void check(ncclResult_t status, const char* what) {
  if (status == ncclSuccess) return;
  const bool lost = status == ncclRemoteError || status == ncclSystemError;
  fail(complaint(status, what), lost ? kLostRankOrLink : "");
}

}  // namespace

NcclCommunicator::NcclCommunicator(const World& world, cuda::CudaDevice& device,
                                   int multiprocessors)
    : Communicator(world, device), stream_(device.communication()) {
  if (world.size() == 1) return;
  ncclUniqueId id{};
  world.together("starting NCCL", [&] {
    if (world.leads()) check(ncclGetUniqueId(&id), "start-up");
  });
  world.broadcast({id.internal, sizeof id.internal}, 0, "starting NCCL")
      .copy(id.internal, sizeof id.internal);
  {
    const WatchedWait watched("starting NCCL", world.timeout_s());
    ncclConfig_t settings = NCCL_CONFIG_INITIALIZER;
    if (multiprocessors > 0) settings.maxCTAs = multiprocessors;
    check(ncclCommInitRankConfig(&handle_, world.size(), id, world.rank(), &settings), "start-up");
  }
  device.compute().spare_multiprocessors(multiprocessors);
  connect_all();
}

NcclCommunicator::~NcclCommunicator() {
  if (handle_ == nullptr) return;
  finish_exchanges();
  const WatchedWait watched("closing NCCL", world().timeout_s());
  ncclCommDestroy(handle_);
}

// NCCL connects two ranks at their first message. A link that cannot work should fail now, and its
// buffers should be taken before the model's.
void NcclCommunicator::connect_all() {
  const Tensor sent = Tensor::zeros(device(), DType::kF32, {1});
  const Tensor received(device(), DType::kF32, {world().size()});
  Exchange greeting{"the first NCCL all-to-all"};
  for (int peer = 0; peer < world().size(); ++peer) {
    greeting.send(peer, sent);
    greeting.receive(peer, received.slice({peer, peer + 1}));
  }
  wait(start(greeting));
  synchronize();
}

Communicator::Mark NcclCommunicator::mark(const char* exchange) {
  int gpu = 0;
  cuda::check(cudaGetDevice(&gpu), exchange);
  cudaEvent_t created = nullptr;
  cuda::check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), exchange);
  const std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
  cuda::check(cudaEventRecord(created, stream_.handle()), exchange);
  return [gpu, event, exchange, handle = handle_] {
    cuda::check(cudaSetDevice(gpu), exchange);  // or the asking thread would open GPU 0
    const cudaError_t status = cudaEventQuery(event.get());
    if (status != cudaErrorNotReady) {
      cuda::check(status, exchange);
      return true;
    }
    ncclResult_t fault = ncclSuccess;
    check(ncclCommGetAsyncError(handle, &fault), exchange);
    if (fault != ncclSuccess && fault != ncclInProgress) fail(complaint(fault, exchange));
    return false;
  };
}

// NCCL has no uneven all-to-all, but a group of sends and receives makes progress as one.
void NcclCommunicator::post(Exchange messages) {
  check(ncclGroupStart(), messages.name);
  for (const PeerMessage& message : messages.sends) {
    check(ncclSend(message.data, message.bytes, ncclUint8, message.peer, handle_, stream_.handle()),
          messages.name);
  }
  for (const PeerMessage& message : messages.receives) {
    check(ncclRecv(message.data, message.bytes, ncclUint8, message.peer, handle_, stream_.handle()),
          messages.name);
  }
  check(ncclGroupEnd(), messages.name);
}

}  // namespace moiety
