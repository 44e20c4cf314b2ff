// What all parts share: one lock, the first fault, the counts and the tables of handles.
// Streams' threads outlive main(), so whatever they use is made with `new` and never destroyed.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>

#include "api.h"

namespace stand_in {

using Lock = std::unique_lock<std::mutex>;

struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::string fault;
  bool held = false;
  int allocations_to_refuse = 0;
  uintptr_t last_handle = 0x1000;
  uint64_t live_bytes = 0, live_events = 0, live_streams = 0, live_communicators = 0;
  uint64_t launches = 0, nccl_calls = 0, host_waits = 0;
};
inline State &state = *new State;

// A mistake of the program under test. `code` is what a driver call returns for it.
struct Fault {
  CUresult code;
  std::string text;
};

std::string text(const auto &...parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

void require(bool holds, CUresult code, const auto &...parts) {
  if (!holds) throw Fault{code, text(parts...)};
}
void require_value(bool holds, const auto &...parts) { require(holds, CUDA_ERROR_INVALID_VALUE, parts...); }

void record(const char *where, const Fault &fault);
inline bool faulted() { return !state.fault.empty(); }

// Lets go of the lock while it lives.
struct Unlocked {
  explicit Unlocked(Lock &lock) : lock(lock) { lock.unlock(); }
  ~Unlocked() { lock.lock(); }
  Lock &lock;
};

// No handle is given out twice, so a stale one is always noticed.
template <class Handle, class Object>
struct Handles {
  const char *kind;
  std::map<Handle, std::shared_ptr<Object>> live = {};

  Handle add(std::shared_ptr<Object> object) {
    auto handle = reinterpret_cast<Handle>(state.last_handle += 16);
    live[handle] = std::move(object);
    return handle;
  }
  std::shared_ptr<Object> get(Handle handle) const {
    require(live.contains(handle), CUDA_ERROR_INVALID_HANDLE, "use of a destroyed or unknown ", kind);
    return live.at(handle);
  }
};

}  // namespace stand_in
