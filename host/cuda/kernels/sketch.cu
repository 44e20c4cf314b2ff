// Sums by which ranks compare their weights. The struct is mirrored in src/kernels/sketch.rs.

struct SketchArgs { u64 results; struct { u64 values, count; } runs[64]; };

// A block takes one run, and writes two f64 into the host's memory: the sum of its values, each with a factor of its
// own between 0.5 and 1 in size, and the sum of their squares.
template <class T> DEVICE void sketch(const SketchArgs &args) {
    __shared__ f64 sums[THREADS], squares[THREADS];
    const auto run = args.runs[blockIdx.x];
    // Most cards are slow in f64, so it takes over only after this many values.
    constexpr u32 IN_F32 = 16;
    f64 sum = 0, square = 0;
    for (u64 start = threadIdx.x; start < run.count; start += THREADS * IN_F32) {
        f32 short_sum = 0, short_square = 0;
        UNROLL for (u32 item = 0; item < IN_F32; item++) {
            const u64 at = start + item * THREADS;
            const f32 value = at < run.count ? (f32)widen(((const T *)run.values)[at]) : 0;
            short_sum += value * __uint_as_float((((u32)at * 0x9e3779b1) & 0x807fffff) | 0x3f000000);
            short_square += value * value;
        }
        sum += short_sum;
        square += short_square;
    }
    sums[threadIdx.x] = sum;
    squares[threadIdx.x] = square;
    for (u32 half = THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            sums[threadIdx.x] += sums[threadIdx.x + half];
            squares[threadIdx.x] += squares[threadIdx.x + half];
        }
    }
    if (threadIdx.x == 0) {
        ((volatile f64 *)args.results)[2 * blockIdx.x] = sums[0];
        ((volatile f64 *)args.results)[2 * blockIdx.x + 1] = squares[0];
    }
}

KERNEL(sketch_f16, SketchArgs) { sketch<f16>(args); }
KERNEL(sketch_bf16, SketchArgs) { sketch<bf16>(args); }
KERNEL(sketch_f32, SketchArgs) { sketch<f32>(args); }
KERNEL(sketch_f64, SketchArgs) { sketch<f64>(args); }
