// Runs a kernel's blocks one after another, and watches what they touch.
#pragma once

#include "memory.h"
#include "shim.h"

namespace stand_in {

constexpr size_t MAX_ARGUMENT_BYTES = 4096;

struct Launch {
  Kernel kernel;
  unsigned blocks, threads;
  std::vector<char> arguments;
};

void run_kernel(Lock &lock, const Operation &operation, const Launch &launch);

}  // namespace stand_in
