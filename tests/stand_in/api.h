// The real declarations, so that the compiler checks every signature. They are what the library exports.
#pragma once

#include <climits>
#include <cstdint>
#include <cstdlib>

#pragma GCC visibility push(default)
#include <cuda.h>

// nccl.h needs only these types from the runtime's headers, which PyTorch's wheels do not ship whole.
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
using cudaStream_t = CUstream;
using cudaEvent_t = CUevent;
#include <nccl.h>

#undef cuEventElapsedTime
extern "C" {
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);

// The first fault's text, or null.
const char *stand_in_fault(void);
// "live bytes", "live events", "live streams", "live communicators", "launches", "nccl calls" or "host waits".
uint64_t stand_in_count(const char *what);
// Pauses every stream but 0.
void stand_in_hold(int on);
// The next `count` allocations from a pool find the device out of memory.
void stand_in_refuse_allocations(int count);
}
#pragma GCC visibility pop
