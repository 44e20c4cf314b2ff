// What a kernel's source needs to compile for the CPU. Like NVRTC, it brings no standard header.
#pragma once

namespace stand_in {

struct Kernel {
  const char *name;
  unsigned long argument_bytes;
  void (*run_thread)(const void *arguments);
};
bool add_kernel(Kernel kernel);

struct Place {
  struct {
    unsigned x;
  } thread, block, threads, blocks;
};
// A call, so that reading it is not taken for an access to memory.
[[gnu::pure]] Place place();

void sync_block();
void sync_warp();
enum class Exchange { shuffle_up, shuffle_xor, ballot, match };
// All 32 lanes take part, whatever a call's mask says.
unsigned long exchange_bits(Exchange kind, unsigned long value, unsigned distance);
inline unsigned exchange_in_warp(Exchange kind, unsigned value, unsigned distance = 0) {
  return exchange_bits(kind, value, distance);
}
inline double exchange_in_warp(Exchange kind, double value, unsigned distance) {
  return __builtin_bit_cast(double, exchange_bits(kind, __builtin_bit_cast(unsigned long, value), distance));
}
unsigned add_atomically(unsigned *target, unsigned amount);

}  // namespace stand_in

#define threadIdx (stand_in::place().thread)
#define blockIdx (stand_in::place().block)
#define blockDim (stand_in::place().threads)
#define gridDim (stand_in::place().blocks)

// Kernels take turns and so do their blocks, so one copy is enough.
#define __shared__ static
#define __syncthreads stand_in::sync_block
#define __syncwarp stand_in::sync_warp
#define __shfl_up_sync(_, value, distance) stand_in::exchange_in_warp(stand_in::Exchange::shuffle_up, value, distance)
#define __shfl_xor_sync(_, value, distance) stand_in::exchange_in_warp(stand_in::Exchange::shuffle_xor, value, distance)
#define __ballot_sync(_, value) stand_in::exchange_in_warp(stand_in::Exchange::ballot, unsigned(value))
#define __match_any_sync(_, value) stand_in::exchange_in_warp(stand_in::Exchange::match, value)
#define __popc __builtin_popcount
#define __fsqrt_rn __builtin_sqrtf
#define __dsqrt_rn __builtin_sqrt
#define atomicAdd stand_in::add_atomically

// Always inlined, because the compiler does not watch a struct that is passed to a call straight from memory.
#define DEVICE static inline __attribute__((always_inline))
#define KERNEL(name, Arguments)                                                                            \
  static void kernel_##name(const Arguments &args);                                                        \
  static const bool added_##name = stand_in::add_kernel(                                                   \
      {#name, sizeof(Arguments), [](const void *args) { kernel_##name(*static_cast<const Arguments *>(args)); }}); \
  static void kernel_##name(const Arguments &args)

DEVICE unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
DEVICE float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
DEVICE unsigned short half_from_float(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
DEVICE float float_from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
