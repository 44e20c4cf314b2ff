// Streams, and the vector clocks that say which of their operations are ordered.
// Clocks advance when work is enqueued, so they do not depend on when it runs.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "device.h"

namespace stand_in {

// For each stream, how many of its operations are known to come before.
struct Clock {
  std::vector<uint64_t> ticks;

  uint64_t at(size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }
  void raise(size_t stream, uint64_t tick) {
    if (stream >= ticks.size()) ticks.resize(stream + 1);
    ticks[stream] = std::max(ticks[stream], tick);
  }
  void join(const Clock &other) {
    for (size_t stream = 0; stream < other.ticks.size(); ++stream) raise(stream, other.ticks[stream]);
  }
};

// What the host has seen finish. All its threads share it, as their own locks cannot be seen from here.
inline Clock &host_clock = *new Clock;

struct Operation {
  const char *name;
  int device;
  size_t stream;
  Clock clock;

  uint64_t tick() const { return clock.at(stream); }
};

// Runs on the stream's thread with the lock held. It is skipped after a fault.
using Work = std::function<void(Lock &, const Operation &)>;

struct Stream {
  int device;
  // The first DEVICES numbers are each device's stream 0.
  size_t number;
  Clock clock = {};
  uint64_t finished = 0;
  bool destroyed = false;
  std::deque<std::pair<Operation, Work>> queue = {};

  bool is_zero() const { return number < DEVICES; }
  // Stream 0 returns when the work is done, but that orders nothing: on a GPU it would not wait.
  void enqueue(Lock &lock, const char *name, Work work);
  // Makes the host wait for all that is enqueued, and leaves its clock alone.
  void drain(Lock &lock);
  void synchronize(Lock &lock);
};

std::string stream_name(size_t number);
std::shared_ptr<Stream> find_stream(CUstream handle, int device);
inline std::shared_ptr<Stream> current_stream(CUstream handle) { return find_stream(handle, current_device()); }
// Drains each of the device's streams that the host has not seen finish.
void drain_device(Lock &lock, int device);

}  // namespace stand_in
