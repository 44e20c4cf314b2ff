// Runs the threads of one block by turns. Each goes on until it ends, or waits for its warp or its block.
#pragma once

#include <vector>

#include "shim.h"

namespace stand_in {

constexpr unsigned LANES = 32;

// Which thread is running, and how often it has been through __syncthreads and __syncwarp.
struct Moment {
  unsigned thread, barriers, warp_barriers;

  bool follows(const Moment &earlier) const {
    return thread == earlier.thread || barriers > earlier.barriers ||
           (thread / LANES == earlier.thread / LANES && warp_barriers > earlier.warp_barriers);
  }
};

Moment moment();
// Whether `address` is among a thread's own variables.
bool is_on_a_stack(const void *address);
// Starts the threads in `order`. Returns false if some are left waiting for others that never come.
bool run_block(const Kernel &kernel, const void *arguments, const std::vector<unsigned> &order);

}  // namespace stand_in
