#include "kernel.h"

#include <algorithm>
#include <bit>
#include <csetjmp>
#include <numeric>
#include <optional>
#include <unordered_map>

#include "block.h"

using namespace stand_in;

// The library's own variables. Those that a kernel can reach are its shared memory.
extern "C" [[gnu::visibility("hidden")]] char __bss_start[], _end[];

namespace {

// What the running block has done to 4 bytes of shared memory: the last plain write, and all since then.
struct SharedWord {
  std::optional<Moment> write;
  std::vector<Moment> reads, additions;
};

// One bit for each byte that was read, and one for each that was written.
struct Page {
  uintptr_t address;
  Range allowed;
  uint64_t touched[2][PAGE / 64] = {};
};

struct Watch {
  Place place = {};
  Range arguments;
  std::unordered_map<uintptr_t, SharedWord> shared;
  std::map<uintptr_t, Page> pages;
  Page *recent[1021] = {};
  std::optional<Fault> fault;
  // A bad access must not happen, and the compiler takes its hooks never to throw.
  jmp_buf stop;
};
thread_local Watch *watch;

template <class... Parts>
[[noreturn]] void stop_kernel(Parts... parts) {
  watch->fault = Fault{CUDA_ERROR_LAUNCH_FAILED, text(parts...)};
  longjmp(watch->stop, 1);
}

Page *find_page(uintptr_t address, Range range) {
  auto known = watch->pages.find(address);
  if (known != watch->pages.end() && known->second.allowed.holds(range)) return &known->second;
  try {
    Lock lock(state.mutex);
    Allocation *allocation = locate(range);
    return &(watch->pages[address] = {address, allocation ? allocation->range : Range(address, PAGE)});
  } catch (const Fault &fault) {
    watch->fault = fault;
  }
  longjmp(watch->stop, 1);
}

bool is_shared(const void *address) { return address >= __bss_start && address < _end; }

enum class SharedAccess { read, write, addition };

void touch_shared(uintptr_t address, SharedAccess access) {
  auto &[write, reads, additions] = watch->shared[address / 4];
  const Moment now = moment();
  auto require_after = [&](const Moment &earlier) {
    if (!now.follows(earlier))
      stop_kernel("a race in shared memory: no barrier lies between threads ", earlier.thread, " and ", now.thread);
  };
  if (write) require_after(*write);
  else if (access != SharedAccess::write) stop_kernel("it reads shared memory that its block has not written");
  if (access != SharedAccess::read) std::ranges::for_each(reads, require_after);
  if (access != SharedAccess::addition) std::ranges::for_each(additions, require_after);
  if (access == SharedAccess::write) write = now, reads.clear(), additions.clear();
  else (access == SharedAccess::read ? reads : additions).push_back(now);
}

void touch(const void *start, size_t bytes, Access access) {
  Watch *const current = watch;
  const Range range(start, bytes);
  if (!current || is_on_a_stack(start) || current->arguments.holds(range)) return;
  if (is_shared(start)) {
    for (uintptr_t at = range.begin; at < range.end; at += 4)
      touch_shared(at, access == Access::read ? SharedAccess::read : SharedAccess::write);
    return;
  }
  for (uintptr_t at = range.begin; at != range.end;) {
    const Range part(at, std::min(range.end - at, 64 - at % 64));
    const uintptr_t address = at - at % PAGE;
    Page *&page = current->recent[at / PAGE % std::size(current->recent)];
    if (!page || page->address != address || !page->allowed.holds(part)) page = find_page(address, part);
    page->touched[int(access)][at % PAGE / 64] |= ~uint64_t{0} >> (64 - part.size()) << at % 64;
    at = part.end;
  }
}

void check_touched(const Operation &operation, const Watch &seen, Access access) {
  Range run;
  for (auto &[address, page] : seen.pages)
    for (size_t word = 0; word < PAGE / 64; ++word)
      for (uint64_t bits = page.touched[int(access)][word]; bits; bits &= bits + (bits & -bits)) {
        const int skipped = std::countr_zero(bits);
        const Range next(address + word * 64 + skipped, std::countr_one(bits >> skipped));
        if (next.begin != run.end) {
          check_access(operation, run, access, Pinned::unordered);
          run.begin = next.begin;
        }
        run.end = next.end;
      }
  check_access(operation, run, access, Pinned::unordered);
}

// Steps of this size visit each of `count` places once, out of order.
uint64_t scrambling_step(uint64_t count) {
  uint64_t step = count * 5 / 8 + 1;
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

[[gnu::noinline]] void run_blocks(const Launch &launch, std::vector<unsigned> &order) {
  alignas(64) char arguments[MAX_ARGUMENT_BYTES];
  std::copy(launch.arguments.begin(), launch.arguments.end(), arguments);
  watch->arguments = Range(arguments, launch.arguments.size());
  const uint64_t block_step = scrambling_step(launch.blocks), thread_step = scrambling_step(launch.threads);
  Place &place = watch->place = {{}, {}, {launch.threads}, {launch.blocks}};
  for (uint64_t block = 1; block <= launch.blocks; ++block) {
    place.block.x = block * block_step % launch.blocks;
    for (uint64_t at = 0; at < launch.threads; ++at) order[at] = (block + at * thread_step) % launch.threads;
    watch->shared.clear();
    if (!run_block(launch.kernel, arguments, order))
      stop_kernel("some threads of block ", place.block.x, " wait at a barrier or a shuffle that others never reach");
  }
}

[[gnu::noinline]] void run_watched(Watch &seen, const Launch &launch) {
  static auto &one_at_a_time = *new std::mutex;
  const std::lock_guard turn(one_at_a_time);
  std::vector<unsigned> order(launch.threads);
  watch = &seen;
  if (setjmp(seen.stop) == 0) run_blocks(launch, order);
  watch = nullptr;
}

// How the compiler begins what it tells the hooks of undefined behaviour.
struct SourceLine {
  const char *file;
  unsigned line;
};

}  // namespace

Place stand_in::place() {
  Place place = watch->place;
  place.thread.x = moment().thread;
  return place;
}

unsigned stand_in::add_atomically(unsigned *target, unsigned amount) {
  if (is_shared(target)) touch_shared(reinterpret_cast<uintptr_t>(target), SharedAccess::addition);
  else touch(target, sizeof *target, Access::write);
  return (*target += amount) - amount;
}

void stand_in::run_kernel(Lock &lock, const Operation &operation, const Launch &launch) {
  Watch seen;
  {
    Unlocked unlocked(lock);
    run_watched(seen, launch);
  }
  // First, because a missing wait explains a wild access.
  check_touched(operation, seen, Access::read);
  check_touched(operation, seen, Access::write);
  if (seen.fault) throw *seen.fault;
}

// The compiler calls these from the kernels.
extern "C" {
#define HOOKS(bytes)                                                      \
  void __tsan_read##bytes(void *at) { touch(at, bytes, Access::read); } \
  void __tsan_write##bytes(void *at) { touch(at, bytes, Access::write); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
#undef HOOKS
void __tsan_read_range(void *at, long bytes) { touch(at, bytes, Access::read); }
void __tsan_write_range(void *at, long bytes) { touch(at, bytes, Access::write); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(void *source, void *address) {
  auto [file, line] = *static_cast<SourceLine *>(source);
  stop_kernel("misaligned access to ", address, " at ", file, ":", line);
}
void __ubsan_handle_out_of_bounds(void *source, void *) {
  auto [file, line] = *static_cast<SourceLine *>(source);
  stop_kernel("out of bounds: an array's index at ", file, ":", line);
}
}
