// Finds two accesses to the same bytes, one of them a write, with no order between them.
#pragma once

#include "stream.h"

namespace stand_in {

struct Range {
  uintptr_t begin = 0, end = 0;

  Range() = default;
  Range(uintptr_t address, size_t bytes) : begin(address), end(address + bytes) {}
  Range(const void *address, size_t bytes) : Range(reinterpret_cast<uintptr_t>(address), bytes) {}
  size_t size() const { return end - begin; }
  char *data() const { return reinterpret_cast<char *>(begin); }
  bool holds(Range other) const { return begin <= other.begin && other.end <= end; }
  bool overlaps(Range other) const { return std::max(begin, other.begin) < std::min(end, other.end); }
};

inline std::ostream &operator<<(std::ostream &out, Range range) {
  return out << range.size() << " bytes at " << static_cast<void *>(range.data());
}

enum class Access { read, write };

// Whichever of two unordered accesses runs second finds the other, so timing does not matter.
void check_order(const Operation &operation, Range range, Access access);
void forget_accesses(Range range);

}  // namespace stand_in
