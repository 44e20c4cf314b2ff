#include "ordering.h"

using namespace stand_in;

namespace {

struct Use {
  const char *name = nullptr;
  size_t stream = 0;
  uint64_t tick = 0;
};

// The last write, and each stream's last read since then.
struct History {
  Use write;
  std::vector<Use> reads;
};

// Each history holds from its address up to the next one's.
auto &histories = *new std::map<uintptr_t, History>{{0, {}}};

auto split_at(uintptr_t address) {
  auto next = histories.upper_bound(address), holder = std::prev(next);
  return holder->first == address ? holder : histories.emplace_hint(next, address, holder->second);
}

}  // namespace

void stand_in::check_order(const Operation &operation, Range range, Access access) {
  const Use use{operation.name, operation.stream, operation.tick()};
  const auto first = split_at(range.begin), last = split_at(range.end);
  for (auto at = first; at != last; ++at) {
    auto require_after = [&](const Use &earlier, const char *verb) {
      if (operation.clock.at(earlier.stream) >= earlier.tick) return;
      require_value(false, "missing event wait: it ", access == Access::read ? "reads " : "writes ",
                    Range(at->first, std::next(at)->first - at->first), ", which ", earlier.name, " on ",
                    stream_name(earlier.stream), verb, ", with no order between them");
    };
    auto &[write, reads] = at->second;
    require_after(write, " writes");
    if (access == Access::write) {
      for (auto &read : reads) require_after(read, " reads");
    } else {
      std::erase_if(reads, [&](const Use &read) { return read.stream == use.stream; });
      reads.push_back(use);
    }
  }
  if (access == Access::write) {
    first->second = {use, {}};
    histories.erase(std::next(first), last);
  }
}

void stand_in::forget_accesses(Range range) {
  const auto first = split_at(range.begin), last = split_at(range.end);
  histories.erase(first, std::next(last));
}
