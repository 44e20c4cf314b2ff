#include "block.h"

#include <ucontext.h>

#include <array>
#include <deque>

using namespace stand_in;

namespace {

constexpr size_t MOST_THREADS = 1024, STACK_BYTES = 64 << 10;

struct Warp {
  std::vector<unsigned> waiting;
  // By the parity of the exchange, as one lane may give its next value before another has read the last.
  std::array<unsigned long, LANES> values[2];
  unsigned exchanges = 0, barriers = 0;
};

// Kernels take turns, so there is one.
struct Block {
  const Kernel *kernel;
  const void *arguments;
  std::deque<unsigned> unstarted, ready = {};
  std::vector<unsigned> waiting = {};
  std::vector<Warp> warps = {};
  unsigned running = 0, ended = 0, barriers = 0;
} &block = *new Block{};

ucontext_t scheduler, *const suspended = new ucontext_t[MOST_THREADS];
char *const stacks = new char[MOST_THREADS * STACK_BYTES];

// A thread that never waits leaves its stack to the next, which spares most kernels every switch.
void run_unstarted() {
  while (!block.unstarted.empty()) {
    block.running = block.unstarted.front();
    block.unstarted.pop_front();
    block.kernel->run_thread(block.arguments);
    ++block.ended;
  }
}

// Waits until `count` threads are in `waiting`. The last to come adds 1 to `times`.
void meet(std::vector<unsigned> &waiting, size_t count, unsigned &times) {
  waiting.push_back(block.running);
  const unsigned own = block.running;
  if (waiting.size() == count) {
    ++times;
    // At the front, so that one warp gets far ahead of the others wherever no barrier stops it.
    for (unsigned thread : waiting) block.ready.push_front(thread);
    waiting.clear();
  }
  swapcontext(&suspended[own], &scheduler);
}

}  // namespace

Moment stand_in::moment() { return {block.running, block.barriers, block.warps[block.running / LANES].barriers}; }

bool stand_in::is_on_a_stack(const void *address) {
  return address >= stacks && address < stacks + MOST_THREADS * STACK_BYTES;
}

bool stand_in::run_block(const Kernel &kernel, const void *arguments, const std::vector<unsigned> &order) {
  block = {&kernel, arguments, {order.begin(), order.end()}};
  block.warps.resize((order.size() + LANES - 1) / LANES);
  for (size_t used_stacks = 0; !block.ready.empty() || !block.unstarted.empty();) {
    if (block.ready.empty()) {
      ucontext_t fresh;
      getcontext(&fresh);
      fresh.uc_stack = {stacks + used_stacks++ * STACK_BYTES, 0, STACK_BYTES};
      fresh.uc_link = &scheduler;
      makecontext(&fresh, run_unstarted, 0);
      swapcontext(&scheduler, &fresh);
    } else {
      block.running = block.ready.front();
      block.ready.pop_front();
      swapcontext(&scheduler, &suspended[block.running]);
    }
  }
  return block.ended == order.size();
}

void stand_in::sync_block() { meet(block.waiting, place().threads.x, block.barriers); }

void stand_in::sync_warp() {
  Warp &warp = block.warps[block.running / LANES];
  meet(warp.waiting, LANES, warp.barriers);
}

unsigned long stand_in::exchange_bits(Exchange kind, unsigned long value, unsigned distance) {
  Warp &warp = block.warps[block.running / LANES];
  auto &values = warp.values[warp.exchanges % 2];
  const unsigned lane = block.running % LANES;
  values[lane] = value;
  meet(warp.waiting, LANES, warp.exchanges);
  if (kind == Exchange::shuffle_up) return lane >= distance ? values[lane - distance] : value;
  if (kind == Exchange::shuffle_xor) return values[lane ^ distance];
  unsigned lanes = 0;
  for (unsigned other = 0; other < LANES; ++other)
    lanes |= unsigned(kind == Exchange::ballot ? values[other] != 0 : values[other] == value) << other;
  return lanes;
}
