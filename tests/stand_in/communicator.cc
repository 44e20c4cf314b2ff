#include "communicator.h"

#include <sys/random.h>

#include <algorithm>
#include <cstring>
#include <utility>

using namespace stand_in;

namespace {

// Repeated to fill an ncclUniqueId, so that one which was cut short on its way is noticed.
ncclUniqueId unique_id(uint64_t number) {
  ncclUniqueId id;
  for (size_t at = 0; at < sizeof id; at += sizeof number) memcpy(id.internal + at, &number, sizeof number);
  return id;
}

// By the peer's process: the communicator of the last collective with it.
auto &last_communicators = *new std::map<pid_t, uint64_t>;

bool is_blocking(const ncclConfig_t *given) {
  if (!given) return true;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  require_value(given->size >= offsetof(ncclConfig_t, cgaClusterSize), "the config's size leaves out `blocking`");
  memcpy(&config, given, std::min(given->size, sizeof config));
  require_value(config.magic == NCCL_API_MAGIC, "the config's magic is wrong");
  require_value(config.version >= NCCL_VERSION(2, 14, 0), "NCCL ignores `blocking` in a config of version ",
                config.version);
  auto unset_or = [](int value, int least, int most) {
    return value == NCCL_CONFIG_UNDEF_INT || (value >= least && value <= most);
  };
  require_value(unset_or(config.blocking, 0, 1), "the config's `blocking` is ", config.blocking);
  require_value(config.version < NCCL_VERSION(2, 17, 0) ||
                    (unset_or(config.cgaClusterSize, 0, INT_MAX) && unset_or(config.minCTAs, 1, INT_MAX) &&
                     unset_or(config.maxCTAs, 1, INT_MAX) && unset_or(config.splitShare, 0, 1)),
                "the config's unused fields must be NCCL_CONFIG_UNDEF_INT");
  return config.blocking != 0;
}

void remove_communicator(ncclComm_t handle) {
  Mesh &mesh = *communicators.get(handle)->mesh;
  mesh.close();
  std::erase_if(last_communicators, [&](auto &entry) { return entry.second == mesh.id; });
  communicators.live.erase(handle);
  --state.live_communicators;
}

void await_groups(Lock &lock, const Communicator &communicator) {
  if (communicator.finished == communicator.enqueued) return;
  ++state.host_waits;
  state.changed.wait(lock, [&] { return communicator.finished == communicator.enqueued || faulted(); });
}

}  // namespace

void Communicator::require_ready() const {
  require(!in_progress, CUDA_ERROR_NOT_READY, "the communicator is used before ncclCommGetAsyncError said ncclSuccess");
}

ncclResult_t Communicator::begin_progress() {
  in_progress = true;
  polls = 0;
  return ncclInProgress;
}

ncclResult_t Communicator::submit(Lock &lock, Group group) {
  require_ready();
  require(!finalized, CUDA_ERROR_NOT_READY, "the communicator is used after ncclCommFinalize");
  // Never on stream 0, where it would block whichever thread polls.
  const bool on_zero = find_stream(group.stream, device)->is_zero();
  if (blocking || on_zero || enqueued % 3 != 0) return enqueue(lock, std::move(group)), ncclSuccess;
  deferred = std::move(group);
  return begin_progress();
}

ncclResult_t Communicator::poll(Lock &lock) {
  if (!in_progress) return ncclSuccess;
  if (++polls == 1 || !mesh->connected || (finalized && finished < enqueued)) return ncclInProgress;
  if (deferred) enqueue(lock, *std::exchange(deferred, std::nullopt));
  in_progress = false;
  return ncclSuccess;
}

void Communicator::enqueue(Lock &lock, Group group) {
  const bool collective = std::ranges::any_of(group.calls, [](auto &call) { return call.signature.is_collective(); });
  for (const Peer &peer : mesh->peers) {
    group.previous_communicators.push_back(last_communicators[peer.process]);
    if (collective) last_communicators[peer.process] = mesh->id;
  }
  auto work = [self = shared_from_this(), turn = enqueued++, group](Lock &lock, const Operation &operation) {
    state.changed.wait(lock, [&] { return self->finished == turn || faulted(); });
    if (!faulted()) exchange(lock, operation, *self->mesh, group);
    ++self->finished;
  };
  find_stream(group.stream, device)->enqueue(lock, group.calls[0].signature.name(), work);
}

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  constexpr const char *MEANINGS[] = {"no error",         "unhandled cuda error", "unhandled system error",
                                      "internal error",   "invalid argument",     "invalid usage",
                                      "remote process exited or there was a network error",
                                      "NCCL operation in progress"};
  return unsigned(result) < std::size(MEANINGS) ? MEANINGS[result] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
  const char *fault = stand_in_fault();
  return fault ? fault : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return nccl_call(__func__, [&](Lock &) {
    uint64_t number;
    if (getrandom(&number, sizeof number, 0) != sizeof number) return ncclSystemError;
    *id = unique_id(number);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
  return nccl_call(__func__, [&](Lock &lock) {
    uint64_t number;
    memcpy(&number, &id, sizeof number);
    const ncclUniqueId whole = unique_id(number);
    require_value(number && memcmp(&id, &whole, sizeof id) == 0, "the id is not one from ncclGetUniqueId");
    require_value(rank >= 0 && rank < ranks, "there is no rank ", rank, " of ", ranks);
    auto communicator = std::make_shared<Communicator>();
    communicator->device = current_device();
    communicator->blocking = is_blocking(config);
    communicator->mesh = std::make_shared<Mesh>(number, rank, ranks);
    communicator->mesh->open();
    *handle = communicators.add(communicator);
    ++state.live_communicators;
    if (!communicator->blocking) return communicator->begin_progress();
    state.changed.wait(lock, [&] { return communicator->mesh->connected || faulted(); });
    return ncclSuccess;
  });
}

// A dead peer is not reported, as it is not between the GPUs of one host.
ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *result) {
  return nccl_call_despite_fault(__func__, [&](Lock &lock) {
    auto communicator = communicators.get(handle);
    *result = faulted() ? ncclUnhandledCudaError : communicator->poll(lock);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return nccl_call_despite_fault(__func__, [&](Lock &) {
    if (handle) remove_communicator(handle);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return nccl_call(__func__, [&](Lock &lock) {
    auto communicator = communicators.get(handle);
    communicator->require_ready();
    require_value(!std::exchange(communicator->finalized, true), "the communicator is finalized twice");
    if (!communicator->blocking) return communicator->begin_progress();
    await_groups(lock, *communicator);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return nccl_call(__func__, [&](Lock &lock) {
    if (!handle) return ncclSuccess;
    auto communicator = communicators.get(handle);
    communicator->require_ready();
    await_groups(lock, *communicator);
    remove_communicator(handle);
    return ncclSuccess;
  });
}
