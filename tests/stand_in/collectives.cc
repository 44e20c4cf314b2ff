// NCCL's communication calls, and the groups that gather them.
#include <utility>

#include "communicator.h"

using namespace stand_in;

namespace {

thread_local struct {
  int depth = 0;
  ncclComm_t communicator = nullptr;
  Group group;
} gathering;

ncclResult_t submit_gathered(Lock &lock) {
  Group group = std::exchange(gathering.group, {});
  if (group.calls.empty()) return ncclSuccess;
  auto communicator = communicators.get(gathering.communicator);
  int unanswered = 0;
  for (const Call &call : group.calls) {
    if (!call.signature.is_collective() && call.signature.root == call.rank)
      unanswered += call.signature.kind == Kind::send ? 1 : -1;
    for (const Call &other : group.calls) {
      const bool to_itself = other.signature == call.counterpart() && call.signature.kind == Kind::recv &&
                             call.signature.root == call.rank && call.output.begin == other.input.begin;
      require_value(&call == &other || to_itself ||
                        !(call.output.overlaps(other.input) || call.output.overlaps(other.output)),
                    "a group's calls run in no order, and one writes ", call.output, " that another uses");
    }
  }
  require_value(unanswered == 0, "a send to oneself and its receive must be in one group");
  return communicator->submit(lock, std::move(group));
}

ncclResult_t add_call(Signature signature, const void *source, void *target, ncclComm_t handle, CUstream stream) {
  return nccl_call(signature.name(), [&](Lock &lock) {
    auto communicator = communicators.get(handle);
    communicator->require_ready();
    Group &group = gathering.group;
    require_value(group.calls.empty() || (gathering.communicator == handle && group.stream == stream),
                  "the stand-in models one communicator and one stream in a group");
    gathering.communicator = handle;
    group.stream = stream;
    group.calls.emplace_back(signature, source, target, communicator->mesh->rank, communicator->mesh->ranks());
    ++state.nccl_calls;
    return gathering.depth > 0 ? ncclSuccess : submit_gathered(lock);
  });
}

}  // namespace

ncclResult_t ncclGroupStart() {
  return nccl_call(__func__, [](Lock &) {
    ++gathering.depth;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupEnd() {
  return nccl_call(__func__, [](Lock &lock) {
    require(gathering.depth > 0, CUDA_ERROR_NOT_READY, "no group was started");
    return --gathering.depth > 0 ? ncclSuccess : submit_gathered(lock);
  });
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t handle, CUstream stream) {
  return add_call({Kind::all_reduce, count, type, op, 0}, source, target, handle, stream);
}

ncclResult_t ncclReduce(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t handle, CUstream stream) {
  return add_call({Kind::reduce, count, type, op, root}, source, target, handle, stream);
}

ncclResult_t ncclBroadcast(const void *source, void *target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, CUstream stream) {
  return add_call({Kind::broadcast, count, type, ncclSum, root}, source, target, handle, stream);
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type, ncclComm_t handle,
                           CUstream stream) {
  return add_call({Kind::all_gather, count, type, ncclSum, 0}, source, target, handle, stream);
}

ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t handle, CUstream stream) {
  return add_call({Kind::reduce_scatter, count, type, op, 0}, source, target, handle, stream);
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      CUstream stream) {
  return add_call({Kind::send, count, type, ncclSum, peer}, source, nullptr, handle, stream);
}

ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer, ncclComm_t handle, CUstream stream) {
  return add_call({Kind::recv, count, type, ncclSum, peer}, nullptr, target, handle, stream);
}
