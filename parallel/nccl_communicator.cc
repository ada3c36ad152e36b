#include "parallel/nccl_communicator.h"

namespace moiety {
namespace {

void check(ncclResult_t status, const char* what) {
  if (status != ncclSuccess) {
    fail("NCCL failed during ", what, ": ", ncclGetErrorString(status), ". ",
         ncclGetLastError(nullptr));
  }
}

}  // namespace

NcclCommunicator::NcclCommunicator(const World& world, cuda::CudaDevice& device)
    : Communicator(world, device), stream_(device.communication()) {
  if (world.size() == 1) return;
  ncclUniqueId id{};
  world.together("starting NCCL", [&] {
    if (world.leads()) check(ncclGetUniqueId(&id), "start-up");
  });
  world.broadcast({id.internal, sizeof id.internal}, 0, "starting NCCL")
      .copy(id.internal, sizeof id.internal);
  check(ncclCommInitRank(&handle_, world.size(), id, world.rank()), "start-up");
}

NcclCommunicator::~NcclCommunicator() {
  if (handle_ != nullptr) ncclCommDestroy(handle_);
}

// NCCL has no uneven all-to-all, but a group of sends and receives makes progress as one.
void NcclCommunicator::post(Exchange messages) {
  check(ncclGroupStart(), messages.name);
  for (const Message& message : messages.sends) {
    check(ncclSend(message.data, message.bytes, ncclUint8, message.peer, handle_, stream_.handle()),
          messages.name);
  }
  for (const Message& message : messages.receives) {
    check(ncclRecv(message.data, message.bytes, ncclUint8, message.peer, handle_, stream_.handle()),
          messages.name);
  }
  check(ncclGroupEnd(), messages.name);
}

}  // namespace moiety
