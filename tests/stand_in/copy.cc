// Copies and fills.
#include <cstring>

#include "memory.h"

using namespace stand_in;

namespace {

bool is_pageable(Range host) {
  Allocation *allocation = locate(host);
  require_value(!allocation || allocation->pinned, "the host's side is device memory");
  return !allocation;
}

// Pageable memory is the host's own business, which is done when the call returns, so it is not tracked.
enum class Pageable { neither, source, target };

void enqueue_copy(Lock &lock, Stream &stream, const char *name, Range target, Range source, Pageable pageable) {
  require_value(target.begin == source.begin || !target.overlaps(source), "the source and the target overlap");
  stream.enqueue(lock, name, [=](Lock &, const Operation &operation) {
    if (pageable != Pageable::source) check_access(operation, source, Access::read);
    if (pageable != Pageable::target) check_access(operation, target, Access::write);
    memmove(target.data(), source.data(), source.size());
  });
  // Pageable bytes on their way to the device may only be staged when the real call returns.
  if (pageable == Pageable::source) stream.drain(lock);
  if (pageable == Pageable::target) stream.synchronize(lock);
}

}  // namespace

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void *source, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(handle);
    if (bytes == 0) return;
    auto pageable = is_pageable({source, bytes}) ? Pageable::source : Pageable::neither;
    enqueue_copy(lock, *stream, "cuMemcpyHtoDAsync", {target, bytes}, {source, bytes}, pageable);
  });
}

CUresult cuMemcpyDtoHAsync_v2(void *target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(handle);
    if (bytes == 0) return;
    auto pageable = is_pageable({target, bytes}) ? Pageable::target : Pageable::neither;
    enqueue_copy(lock, *stream, "cuMemcpyDtoHAsync", {target, bytes}, {source, bytes}, pageable);
  });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(handle);
    if (bytes == 0) return;
    enqueue_copy(lock, *stream, "cuMemcpyDtoDAsync", {target, bytes}, {source, bytes}, Pageable::neither);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    const Range range(target, bytes);
    current_stream(handle)->enqueue(lock, "cuMemsetD8Async", [=](Lock &, const Operation &operation) {
      check_access(operation, range, Access::write);
      std::fill_n(range.data(), range.size(), value);
    });
  });
}
