#include "state.h"

#include <unistd.h>

#include <cstdio>

using namespace stand_in;

void stand_in::record(const char *where, const Fault &fault) {
  if (faulted()) return;
  state.fault = text(where, ": ", fault.text);
  fprintf(stderr, "stand-in fault in process %d: %s\n", getpid(), state.fault.c_str());
  state.changed.notify_all();
}

const char *stand_in_fault(void) {
  Lock lock(state.mutex);
  return faulted() ? state.fault.c_str() : nullptr;
}

uint64_t stand_in_count(const char *what) {
  Lock lock(state.mutex);
  const std::pair<std::string_view, uint64_t> counts[] = {
      {"live bytes", state.live_bytes},     {"live events", state.live_events},
      {"live streams", state.live_streams}, {"live communicators", state.live_communicators},
      {"launches", state.launches},         {"nccl calls", state.nccl_calls},
      {"host waits", state.host_waits},
  };
  for (auto [name, count] : counts)
    if (name == what) return count;
  record(__func__, {CUDA_ERROR_INVALID_VALUE, text("there is no count called '", what, "'")});
  return UINT64_MAX;
}

void stand_in_refuse_allocations(int count) {
  Lock lock(state.mutex);
  state.allocations_to_refuse = count;
}

void stand_in_hold(int on) {
  Lock lock(state.mutex);
  state.held = on;
  state.changed.notify_all();
}
