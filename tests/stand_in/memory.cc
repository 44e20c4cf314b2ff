#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

using namespace stand_in;

namespace {

constexpr size_t ARENA_BYTES = size_t{1} << 40, DEVICE_BYTES = size_t{4} << 30;
// Left empty on each side of an allocation.
constexpr size_t GUARD = 64 << 10;
// Reads as a NaN in every floating-point type, and as a huge index.
constexpr uint64_t GARBAGE = 0x7ff7'7ff7'7ff7'7ff7;

struct Pool {
  int device;
};

auto &pools = *new Handles<CUmemoryPool, Pool>{"memory pool"};
// By the start of the guard before each.
auto &allocations = *new std::map<uintptr_t, Allocation>;
// No address in it is used twice, so a stale pointer is always noticed.
Range arena;
uintptr_t arena_top;

size_t whole_guards(size_t bytes) { return (bytes + GUARD - 1) / GUARD * GUARD; }

void fill_with_garbage(Range range) {
  const size_t whole = range.size() / sizeof GARBAGE * sizeof GARBAGE;
  for (size_t at = 0; at < whole; at += sizeof GARBAGE) memcpy(range.data() + at, &GARBAGE, sizeof GARBAGE);
  std::copy_n(reinterpret_cast<const char *>(&GARBAGE), range.size() - whole, range.data() + whole);
}

// Null if memory has run out.
Allocation *allocate(size_t bytes, bool pinned) {
  require_value(bytes > 0, "an allocation of zero bytes");
  const int device = current_device();
  if (!arena.begin) {
    constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(nullptr, ARENA_BYTES, PROT_READ | PROT_WRITE, FLAGS, -1, 0);
    require_value(start != MAP_FAILED, "the stand-in cannot reserve its addresses: ", strerror(errno));
    arena = Range(start, ARENA_BYTES);
    arena_top = arena.begin;
  }
  const size_t span = whole_guards(bytes) + 2 * GUARD;
  if (bytes > DEVICE_BYTES - state.live_bytes || span > arena.end - arena_top) return nullptr;
  Allocation &allocation = allocations[arena_top] = {Range(arena_top + GUARD, bytes), device, pinned};
  arena_top += span;
  state.live_bytes += bytes;
  return &allocation;
}

Allocation &begin_free(uintptr_t address, bool pinned) {
  auto found = allocations.find(address - GUARD);
  require_value(found != allocations.end() && !found->second.free_enqueued,
                "double free, or a pointer that no allocation returned");
  require_value(found->second.pinned == pinned, "pinned and device memory are each freed by their own call");
  found->second.free_enqueued = true;
  state.live_bytes -= found->second.range.size();
  return found->second;
}

void finish_free(Range range) {
  forget_accesses(range);
  madvise(range.data(), whole_guards(range.size()), MADV_DONTNEED);
  allocations.erase(range.begin - GUARD);
}

}  // namespace

Allocation *stand_in::locate(Range range) {
  require_value(range.begin <= range.end, "out of bounds: ", range);
  if (!arena.overlaps(range)) {
    const uintptr_t page = range.begin - range.begin % getpagesize();
    require_value(msync(reinterpret_cast<void *>(page), range.end - page, MS_ASYNC) == 0, "unmapped memory: ", range);
    return nullptr;
  }
  auto next = allocations.upper_bound(range.begin);
  Allocation *near = next == allocations.begin() ? nullptr : &std::prev(next)->second;
  require_value(near && range.begin < near->range.end + GUARD,
                "use after free, or a missing event wait before the free: ", range);
  require_value(near->range.holds(range), "out of bounds: ", range, ", beside an allocation of ", near->range);
  return near;
}

void stand_in::check_access(const Operation &operation, Range range, Access access, Pinned pinned) {
  if (range.size() == 0) return;
  if (Allocation *allocation = locate(range)) {
    require_value(allocation->pinned || allocation->device == operation.device, range, " are another device's");
    allocation->uses.raise(operation.stream, operation.tick());
    if (allocation->pinned && pinned == Pinned::unordered) return;
  }
  check_order(operation, range, access);
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
  return driver_call(__func__, [&](Lock &) {
    const CUmemLocation &location = properties->location;
    require_value(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, "allocType must be PINNED");
    require_value(location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < DEVICES,
                  "the location must be a device");
    bool unused = properties->handleTypes || properties->win32SecurityAttributes || properties->usage;
    for (auto byte : properties->reserved) unused |= byte != 0;
    require_value(!unused, "the other properties must be zero");
    *handle = pools.add(std::make_shared<Pool>(location.id));
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
  return driver_call(__func__, [&](Lock &) {
    pools.get(handle);
    require_value(value && attribute >= CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES &&
                      attribute <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                  "attribute ", attribute, " cannot be set so");
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t) {
  return driver_call(__func__, [&](Lock &) { pools.get(handle); });
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return driver_call(__func__, [&](Lock &) {
    pools.get(handle);
    pools.live.erase(handle);
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(handle);
    require_current(pools.get(pool)->device, "memory pool");
    if (state.allocations_to_refuse > 0) {
      state.allocations_to_refuse--;
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
    Allocation *allocation = allocate(bytes, false);
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = allocation->range.begin;
    stream->enqueue(lock, "cuMemAllocFromPoolAsync", [range = allocation->range](Lock &, const Operation &operation) {
      check_access(operation, range, Access::write);
      fill_with_garbage(range);
    });
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  return driver_call(__func__, [&](Lock &lock) {
    auto stream = current_stream(handle);
    const Range range = begin_free(address, false).range;
    stream->enqueue(lock, "cuMemFreeAsync", [=](Lock &, const Operation &operation) {
      check_access(operation, range, Access::write);
      finish_free(range);
    });
  });
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
  return driver_call(__func__, [&](Lock &) {
    constexpr unsigned KNOWN = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    require_value(!(flags & ~KNOWN), "unknown flags ", flags);
    Allocation *allocation = allocate(bytes, true);
    if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
    fill_with_garbage(allocation->range);
    *address = allocation->range.data();
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *mapped, void *address, unsigned flags) {
  return driver_call(__func__, [&](Lock &) {
    current_device();
    require_value(flags == 0, "unknown flags ", flags);
    Allocation *allocation = locate(Range(address, 1));
    require_value(allocation && allocation->pinned, "the memory is not pinned");
    *mapped = reinterpret_cast<CUdeviceptr>(address);
  });
}

// The real call waits for the whole device, without promising to. So this one waits, and orders nothing.
CUresult cuMemFreeHost(void *address) {
  return driver_call(__func__, [&](Lock &lock) {
    current_device();
    const Clock seen = host_clock;
    Allocation &allocation = begin_free(reinterpret_cast<uintptr_t>(address), true);
    drain_device(lock, allocation.device);
    for (size_t stream = 0; stream < allocation.uses.ticks.size(); ++stream)
      require_value(seen.at(stream) >= allocation.uses.at(stream), "use after free: the host has not seen ",
                    stream_name(stream), " finish with the pinned ", allocation.range);
    finish_free(allocation.range);
  });
}
