// Devices, their primary contexts, and the frame around every driver call.
#pragma once

#include "state.h"

namespace stand_in {

constexpr int DEVICES = 2;
constexpr int LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5;

// False also in a process that was forked after cuInit, as with the real driver.
bool initialized();
// The device of this thread's current context.
int current_device();
void require_current(int device, const char *kind);

// Runs `body` under the lock, also after a fault. It may return a result that is no fault.
CUresult driver_call_despite_fault(const char *name, auto body) {
  if (!initialized()) return CUDA_ERROR_NOT_INITIALIZED;
  Lock lock(state.mutex);
  try {
    if constexpr (std::is_void_v<decltype(body(lock))>) return body(lock), CUDA_SUCCESS;
    else return body(lock);
  } catch (const Fault &fault) {
    record(name, fault);
    return fault.code;
  }
}

CUresult driver_call(const char *name, auto body) {
  if (initialized() && stand_in_fault()) return CUDA_ERROR_LAUNCH_FAILED;
  CUresult result = driver_call_despite_fault(name, body);
  return result == CUDA_SUCCESS && stand_in_fault() ? CUDA_ERROR_LAUNCH_FAILED : result;
}

}  // namespace stand_in
