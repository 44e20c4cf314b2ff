// Allocations, and the checks of every access to memory. Addresses outside them are "foreign": the tests' tensors.
#pragma once

#include "ordering.h"

namespace stand_in {

constexpr size_t PAGE = 4096;

struct Allocation {
  Range range;
  int device;
  bool pinned;
  bool free_enqueued = false;
  Clock uses = {};
};

// The live allocation that holds all of `range`, or null if that is foreign. Anything else is a fault.
Allocation *locate(Range range);

// A kernel may use pinned memory for flags, which the host reads whenever it likes.
enum class Pinned { ordered, unordered };
void check_access(const Operation &operation, Range range, Access access, Pinned pinned = Pinned::ordered);

}  // namespace stand_in
