// A communicator's life, and the frame around every NCCL call.
#pragma once

#include <optional>

#include "exchange.h"

namespace stand_in {

struct Communicator : std::enable_shared_from_this<Communicator> {
  int device;
  bool blocking;
  std::shared_ptr<Mesh> mesh;
  // From a call that returns ncclInProgress until ncclCommGetAsyncError says ncclSuccess.
  bool in_progress = false;
  int polls = 0;
  std::optional<Group> deferred;
  bool finalized = false;
  // Groups run one after another, whatever their streams.
  uint64_t enqueued = 0, finished = 0;

  void require_ready() const;
  ncclResult_t submit(Lock &lock, Group group);
  ncclResult_t poll(Lock &lock);
  ncclResult_t begin_progress();

 private:
  void enqueue(Lock &lock, Group group);
};

inline auto &communicators = *new Handles<ncclComm_t, Communicator>{"communicator"};

ncclResult_t nccl_call_despite_fault(const char *name, auto body) {
  Lock lock(state.mutex);
  try {
    return body(lock);
  } catch (const Fault &fault) {
    record(name, fault);
    return fault.code == CUDA_ERROR_INVALID_VALUE ? ncclInvalidArgument : ncclInvalidUsage;
  }
}

ncclResult_t nccl_call(const char *name, auto body) {
  return nccl_call_despite_fault(name, [&](Lock &lock) {
    const ncclResult_t result = faulted() ? ncclUnhandledCudaError : body(lock);
    return faulted() ? ncclUnhandledCudaError : result;
  });
}

}  // namespace stand_in
