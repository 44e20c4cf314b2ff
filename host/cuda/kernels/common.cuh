// What all kernels share. They include nothing, so that NVRTC needs no toolkit.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#ifdef __CUDACC_RTC__
#define DEVICE static __device__ __forceinline__
// Compiling every kernel would take seconds, so the host appends an ENTRY for the one that it wants.
#define KERNEL(name, Args) typedef Args name##_args; DEVICE void name##_body(const Args &args)
#define ENTRY(name) extern "C" __global__ void name(const __grid_constant__ name##_args args) { name##_body(args); }
#define UNROLL _Pragma("unroll")

DEVICE u16 half_from_float(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE f32 float_from_half(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#else
#define UNROLL
#endif

// The threads in a block.
constexpr u32 THREADS = 256;
constexpr u32 LANES = 32, WARPS = THREADS / LANES, ALL_LANES = 0xffffffff;

DEVICE u64 thread_number() { return (u64)blockIdx.x * THREADS + threadIdx.x; }
DEVICE u32 warp_number() { return threadIdx.x / LANES; }
DEVICE u32 lane_number() { return threadIdx.x % LANES; }

// Is loaded and stored at once, up to 16 bytes at a time.
template <class T, u32 N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Group { T at[N]; };

// The type that arithmetic on a T is done in.
template <class T> struct Wide { typedef f32 Type; };
template <> struct Wide<f64> { typedef f64 Type; };

DEVICE f32 widen(f16 value) { return float_from_half(value.bits); }
DEVICE f32 widen(bf16 value) { return __uint_as_float((u32)value.bits << 16); }
DEVICE f32 widen(f32 value) { return value; }
DEVICE f64 widen(f64 value) { return value; }

// Rounds to the nearest, and a tie to even.
template <class W> DEVICE void narrow(W value, f16 &out) { out.bits = half_from_float((f32)value); }
template <class W> DEVICE void narrow(W value, f32 &out) { out = (f32)value; }
template <class W> DEVICE void narrow(W value, f64 &out) { out = value; }
template <class W> DEVICE void narrow(W value, bf16 &out) {
    const u32 bits = __float_as_uint((f32)value);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    out.bits = (u16)(is_nan ? (bits >> 16) | 0x40 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

DEVICE bool is_finite(f16 value) { return (value.bits & 0x7c00) != 0x7c00; }
DEVICE bool is_finite(bf16 value) { return (value.bits & 0x7f80) != 0x7f80; }
DEVICE bool is_finite(f32 value) { return (__float_as_uint(value) & 0x7f800000) != 0x7f800000; }
DEVICE bool is_finite(f64 value) { return value - value == 0; }

// Sets a flag in the host's memory, if there is one.
DEVICE void raise_flag(u64 flag) {
    if (flag) *(volatile u32 *)flag = 1;
}
