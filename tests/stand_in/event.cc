// Events, which carry a stream's clock to other streams and to the host.
#include <chrono>
#include <optional>

#include "stream.h"

using namespace stand_in;

namespace {

// Waits that are enqueued keep the recording that they saw, even if the event is recorded again or destroyed.
struct Recording {
  Clock clock;
  std::optional<std::chrono::steady_clock::time_point> reached;
};

struct Event {
  int device;
  bool timed;
  std::shared_ptr<Recording> last = nullptr;
};

auto &events = *new Handles<CUevent, Event>{"event"};

}  // namespace

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
  return driver_call(__func__, [&](Lock &) {
    require_value(!(flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)), "unknown flags ", flags);
    *handle = events.add(std::make_shared<Event>(current_device(), !(flags & CU_EVENT_DISABLE_TIMING)));
    ++state.live_events;
  });
}

CUresult cuEventDestroy_v2(CUevent handle) {
  return driver_call(__func__, [&](Lock &) {
    require_current(events.get(handle)->device, "event");
    events.live.erase(handle);
    --state.live_events;
  });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto event = events.get(handle);
    auto stream = current_stream(stream_handle);
    require_current(event->device, "event");
    auto recording = event->last = std::make_shared<Recording>(stream->clock);
    // With its own tick, so that a host which sees it finish knows the stream to be idle.
    recording->clock.raise(stream->number, stream->clock.at(stream->number) + 1);
    stream->enqueue(lock, "cuEventRecord",
                    [=](Lock &, const Operation &) { recording->reached = std::chrono::steady_clock::now(); });
  });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags) {
  return driver_call(__func__, [&](Lock &lock) {
    require_value(flags == 0, "unknown flags ", flags);
    auto stream = current_stream(stream_handle);
    auto recording = events.get(handle)->last;
    if (!recording) return;
    stream->clock.join(recording->clock);
    stream->enqueue(lock, "cuStreamWaitEvent", [=](Lock &lock, const Operation &) {
      state.changed.wait(lock, [&] { return recording->reached || faulted(); });
    });
  });
}

CUresult cuEventQuery(CUevent handle) {
  return driver_call(__func__, [&](Lock &) {
    auto recording = events.get(handle)->last;
    if (recording && !recording->reached) return CUDA_ERROR_NOT_READY;
    if (recording) host_clock.join(recording->clock);
    return CUDA_SUCCESS;
  });
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start_handle, CUevent end_handle) {
  return driver_call(__func__, [&](Lock &) {
    auto start = events.get(start_handle), end = events.get(end_handle);
    for (auto &event : {start, end}) {
      require_current(event->device, "event");
      require(event->timed, CUDA_ERROR_INVALID_HANDLE, "the event was made without timing");
      require(event->last != nullptr, CUDA_ERROR_INVALID_HANDLE, "the event was never recorded");
    }
    if (!start->last->reached || !end->last->reached) return CUDA_ERROR_NOT_READY;
    *milliseconds = std::chrono::duration<float, std::milli>(*end->last->reached - *start->last->reached).count();
    return CUDA_SUCCESS;
  });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
