#include "stream.h"

#include <thread>

using namespace stand_in;

namespace {

auto &streams = *new Handles<CUstream, Stream>{"stream"};
// By number. A destroyed stream stays until its work is done.
auto &running_streams = *new std::map<size_t, std::shared_ptr<Stream>>;
size_t next_stream_number = DEVICES;

void serve(std::shared_ptr<Stream> stream) {
  Lock lock(state.mutex);
  while (true) {
    state.changed.wait(lock, [&] {
      return stream->queue.empty() ? stream->destroyed : !state.held || stream->is_zero() || faulted();
    });
    if (stream->queue.empty()) break;
    auto [operation, work] = std::move(stream->queue.front());
    stream->queue.pop_front();
    try {
      if (!faulted()) work(lock, operation);
    } catch (const Fault &fault) {
      record(text(operation.name, " on ", stream_name(stream->number)).c_str(), fault);
    }
    ++stream->finished;
    state.changed.notify_all();
  }
  running_streams.erase(stream->number);
}

std::shared_ptr<Stream> start_stream(int device, size_t number) {
  auto stream = running_streams[number] = std::make_shared<Stream>(device, number);
  std::thread(serve, stream).detach();
  return stream;
}

}  // namespace

void Stream::enqueue(Lock &lock, const char *name, Work work) {
  clock.join(host_clock);
  clock.raise(number, clock.at(number) + 1);
  queue.emplace_back(Operation{name, device, number, clock}, std::move(work));
  state.changed.notify_all();
  if (is_zero()) drain(lock);
}

void Stream::drain(Lock &lock) {
  if (!is_zero()) ++state.host_waits;
  state.changed.wait(lock, [&, last = clock.at(number)] { return finished >= last; });
}

void Stream::synchronize(Lock &lock) {
  Clock reached = clock;
  drain(lock);
  host_clock.join(reached);
}

std::string stand_in::stream_name(size_t number) {
  return text("stream ", number < DEVICES ? 0 : number - DEVICES + 1);
}

std::shared_ptr<Stream> stand_in::find_stream(CUstream handle, int device) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY)
    return running_streams.contains(device) ? running_streams[device] : start_stream(device, device);
  auto stream = streams.get(handle);
  require(stream->device == device, CUDA_ERROR_INVALID_HANDLE, "the stream is another device's");
  return stream;
}

void stand_in::drain_device(Lock &lock, int device) {
  for (auto &[number, stream] : std::map(running_streams))
    if (stream->device == device && host_clock.at(number) < stream->clock.at(number)) stream->drain(lock);
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int) {
  return driver_call(__func__, [&](Lock &) {
    require_value(flags == CU_STREAM_NON_BLOCKING, "without CU_STREAM_NON_BLOCKING it would take turns with stream 0");
    *handle = streams.add(start_stream(current_device(), next_stream_number++));
    ++state.live_streams;
  });
}

CUresult cuStreamDestroy_v2(CUstream handle) {
  return driver_call(__func__, [&](Lock &) {
    auto stream = streams.get(handle);
    require_current(stream->device, "stream");
    stream->destroyed = true;
    streams.live.erase(handle);
    --state.live_streams;
    state.changed.notify_all();
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  return driver_call(__func__, [&](Lock &) {
    current_stream(handle);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  thread_local CUstreamCaptureMode current = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return driver_call(__func__, [&](Lock &) { std::swap(current, *mode); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) { current_stream(handle)->synchronize(lock); });
}
