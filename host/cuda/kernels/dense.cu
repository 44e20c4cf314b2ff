// Packing, unpacking and summing dense values. The structs are mirrored in src/kernels/dense.rs.

// As many as fit in a kernel's 4 KiB of arguments, which spares a copy of the table to the device.
constexpr u32 PIECES = 128;
// Each thread moves this many groups, and loads them all before it stores any.
constexpr u32 GROUPS = 4;

// A source of 0 stands for zeros. The number of elements shares a word with that of its flag, to fit in the arguments.
struct Piece { u64 source, target, count_and_flag; };
constexpr u32 FLAG_BITS = 24;

struct MoveArgs {
    Piece pieces[PIECES];
    // The blocks that work on each piece and those before it.
    u32 block_ends[PIECES];
    u64 piece_count;
    f64 multiplier, divisor;
    u64 overflow_flags;
};

// Says whether the result is finite.
template <class From, class To> DEVICE bool change(const MoveArgs &args, From from, To &to) {
    typedef decltype(widen(from) + widen(to)) W;
    W value = (W)widen(from) * (W)args.multiplier;
    if (args.divisor != 1) value /= (W)args.divisor;
    narrow(value, to);
    return is_finite(to);
}

DEVICE bool change(const MoveArgs &, u8 from, u8 &to) {
    to = from;
    return true;
}

DEVICE u32 piece_of_block(const MoveArgs &args) {
    u32 low = 0, high = (u32)args.piece_count - 1;
    while (low < high) {
        const u32 middle = (low + high) / 2;
        if (blockIdx.x < args.block_ends[middle]) high = middle;
        else low = middle + 1;
    }
    return low;
}

// A block moves one tile of one piece.
template <class From, class To> DEVICE void move(const MoveArgs &args) {
    constexpr u32 N = 16 / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
    constexpr u32 TILE = THREADS * GROUPS * N;
    const u32 number = piece_of_block(args);
    const Piece piece = args.pieces[number];
    const u64 start = (u64)(blockIdx.x - (number ? args.block_ends[number - 1] : 0)) * TILE;
    const u64 left = (piece.count_and_flag >> FLAG_BITS) - start;
    const u32 count = left < TILE ? (u32)left : TILE;
    To *target = (To *)piece.target + start;
    if (!piece.source) {
        for (u32 at = threadIdx.x; at < count; at += THREADS) target[at] = To();
        return;
    }

    const From *source = (const From *)piece.source + start;
    const u32 groups = (piece.source | piece.target) % 16 == 0 ? count / N : 0;
    bool finite = true;
    Group<From, N> loaded[GROUPS];
    UNROLL for (u32 item = 0; item < GROUPS; item++) {
        const u32 at = item * THREADS + threadIdx.x;
        if (at < groups) loaded[item] = ((const Group<From, N> *)source)[at];
    }
    UNROLL for (u32 item = 0; item < GROUPS; item++) {
        const u32 at = item * THREADS + threadIdx.x;
        if (at >= groups) continue;
        Group<To, N> changed;
        UNROLL for (u32 lane = 0; lane < N; lane++) finite &= change(args, loaded[item].at[lane], changed.at[lane]);
        ((Group<To, N> *)target)[at] = changed;
    }
    for (u32 at = groups * N + threadIdx.x; at < count; at += THREADS) {
        To changed;
        finite &= change(args, source[at], changed);
        target[at] = changed;
    }
    if (!finite && args.overflow_flags) raise_flag(args.overflow_flags + 8 * (piece.count_and_flag % (1 << FLAG_BITS)));
}

#define MOVES(From)                                                   \
    KERNEL(move_##From##_f16, MoveArgs) { move<From, f16>(args); }    \
    KERNEL(move_##From##_bf16, MoveArgs) { move<From, bf16>(args); }  \
    KERNEL(move_##From##_f32, MoveArgs) { move<From, f32>(args); }    \
    KERNEL(move_##From##_f64, MoveArgs) { move<From, f64>(args); }
MOVES(f16)
MOVES(bf16)
MOVES(f32)
MOVES(f64)
KERNEL(move_u8_u8, MoveArgs) { move<u8, u8>(args); }

// `parts` holds `part_count` runs of `groups` times 16 bytes.
struct SumArgs { u64 parts, part_count, groups, target; f64 divisor; };

// Sums the parts in order, divides, and rounds once.
template <class T> DEVICE void sum_parts(const SumArgs &args) {
    constexpr u32 N = 16 / sizeof(T);
    typedef typename Wide<T>::Type W;
    const u64 at = thread_number();
    if (at >= args.groups) return;
    const Group<T, N> *parts = (const Group<T, N> *)args.parts + at;
    Group<T, N> group = parts[0];
    W total[N];
    UNROLL for (u32 lane = 0; lane < N; lane++) total[lane] = widen(group.at[lane]);
    for (u64 part = 1; part < args.part_count; part++) {
        group = parts[part * args.groups];
        UNROLL for (u32 lane = 0; lane < N; lane++) total[lane] += widen(group.at[lane]);
    }
    UNROLL for (u32 lane = 0; lane < N; lane++) narrow(total[lane] / (W)args.divisor, group.at[lane]);
    ((Group<T, N> *)args.target)[at] = group;
}

KERNEL(sum_parts_f16, SumArgs) { sum_parts<f16>(args); }
KERNEL(sum_parts_bf16, SumArgs) { sum_parts<bf16>(args); }
KERNEL(sum_parts_f32, SumArgs) { sum_parts<f32>(args); }
KERNEL(sum_parts_f64, SumArgs) { sum_parts<f64>(args); }
