// The kernels that end a program's chain: they store, pack or fold its values. The structs are mirrored in
// src/kernels/chain.rs.

// Without a `target` the values are only checked. The flag is set if one is NaN or its magnitude exceeds `limit`.
struct StoreArgs { Chain chain; u64 target, kind, flag; f64 limit; };

template <class T> DEVICE void store_floats(const Run &run, u64 address, u64 first, u64 left) {
    T *values = (T *)address + first;
    Group<T, RUN> group;
    EACH(at) narrow(run.at[at], group.at[at]);
    if (left >= RUN && address % 16 == 0) {
        *(Group<T, RUN> *)values = group;
    } else {
        EACH(at) if (at < left) values[at] = group.at[at];
    }
}

KERNEL(store_chain, StoreArgs) {
    const u64 first = thread_number() * RUN, left = args.chain.len - first;
    if (first >= args.chain.len) return;
    const Run run = evaluate(args.chain, first);
    bool is_within = true;
    EACH(at) is_within &= magnitude_of(run.at[at]) <= __float_as_uint((f32)args.limit);
    if (!is_within) raise_flag(args.flag);
    if (!args.target) return;
    switch (args.kind) {
    case AS_F16: return store_floats<f16>(run, args.target, first, left);
    case AS_BF16: return store_floats<bf16>(run, args.target, first, left);
    case AS_F32: return store_floats<f32>(run, args.target, first, left);
    default: return store_floats<f64>(run, args.target, first, left);
    }
}

// A team of 2^`team_bits` lanes packs each block. `first` is the position that the dither starts from.
struct QuantizeArgs { Chain chain; Form form; u64 target, team_bits, is_stochastic, seed, first; };

DEVICE void store_codes(const QuantizeArgs &args, Run run, f32 inverse, u64 position, u8 *bytes) {
    // Adding this rounds a small number to the nearest whole one, and leaves that in the low bits.
    constexpr f32 ROUNDER = 12582912;
    const u32 bits = args.form.size;
    const int limit = greatest_code(bits);
    EACH(at) run.at[at] *= inverse;
    if (args.is_stochastic) EACH(at) run.at[at] += (bits == 1 ? 2 : 1) * uniform(args.seed, (u32)position + at);
    u64 codes = 0;
    EACH(at) {
        const int whole = (int)(__float_as_uint(run.at[at] + ROUNDER) - __float_as_uint(ROUNDER));
        const u32 code = bits == 1 ? run.at[at] >= 0 : (whole < -limit ? -limit : whole > limit ? limit : whole) + limit;
        codes |= (u64)code << bits * at;
    }
    if (bits % 2) {
        EACH(at) if (at < bits) bytes[at] = (u8)(codes >> 8 * at);
    } else {
        EACH(at) if (2 * at < bits) ((u16 *)bytes)[at] = (u16)(codes >> 16 * at % 64);
    }
}

KERNEL(quantize_chain, QuantizeArgs) {
    const u32 team = 1 << args.team_bits, own = threadIdx.x % team * RUN, bits = args.form.size;
    const u64 number = thread_number() >> args.team_bits, start = number * args.form.block;
    if ((number - lane_number() / team) * args.form.block >= args.chain.len) return;
    const u32 length = start < args.chain.len ? (u32)least(args.form.block, args.chain.len - start) : 0;
    Run run = {};
    u32 largest = 0;
    f64 total = 0;
    for (u32 offset = own; offset < length; offset += team * RUN) {
        run = evaluate(args.chain, start + offset);
        EACH(at) largest = maximum(largest, magnitude_of(run.at[at]));
        if (bits == 1) EACH(at) total += __uint_as_float(magnitude_of(run.at[at]));
    }
    if (bits == 1) total = sum_over_team(total, team);
    else for (u32 distance = 1; distance < team; distance *= 2) largest = maximum(largest, from_partner(largest, distance));
    if (!length) return;

    const f32 exact = bits == 1 ? (f32)(total / length) : __uint_as_float(largest) / greatest_code(bits);
    const u32 upper = ((u32)least(magnitude_of(exact), 0x7fc00000) + (bits == 1 ? 0x8000 : 0xffff)) >> 16;
    const f32 inverse = upper >= 0x80 && upper < 0x7f80 ? 1 / __uint_as_float(upper << 16) : 0;
    u8 *block = (u8 *)args.target + number * args.form.block_bytes;
    if (own == 0) *(u16 *)block = (u16)upper;
    for (u32 offset = own; offset < (length + 63) / 64 * 64; offset += team * RUN) {
        // A block that the team covers at once is still in its registers.
        if (args.form.block > team * RUN) run = offset < length ? evaluate(args.chain, start + offset) : Run{};
        store_codes(args, run, inverse, args.first + start + offset, block + 2 + offset / RUN * bits);
    }
}

// Each of the `blocks` has `segments` of `segment` values, and a team folds one. Its total goes to `totals` as an f64, for
// `join_segments`, unless there is only one.
struct FoldArgs { Chain chain; u64 is_maximum, block, blocks, segment, segments, team_bits, totals, target; };

DEVICE f64 fold_start(const FoldArgs &args) { return args.is_maximum ? __uint_as_float(0xff800000) : 0; }
DEVICE f64 fold(const FoldArgs &args, f64 a, f64 b) { return args.is_maximum ? maximum(a, b) : a + b; }

DEVICE f64 fold_over_team(const FoldArgs &args, f64 total, u32 team) {
    for (u32 distance = 1; distance < team; distance *= 2) total = fold(args, total, from_partner(total, distance));
    return total;
}

KERNEL(fold_chain, FoldArgs) {
    const u32 team = 1 << args.team_bits, member = threadIdx.x % team;
    const u64 number = thread_number() >> args.team_bits, block = number / args.segments;
    if (number - lane_number() / team >= args.blocks * args.segments) return;
    const u64 start = block * args.block + number % args.segments * args.segment;
    const u64 end = least(least(start + args.segment, (block + 1) * args.block), args.chain.len);
    f64 total = fold_start(args);
    for (u64 first = (start / RUN + member) * RUN; first < end; first += team * RUN) {
        const Run run = evaluate(args.chain, first);
        EACH(at) if (first + at >= start && first + at < end) total = fold(args, total, run.at[at]);
    }
    total = fold_over_team(args, total, team);
    if (member || block >= args.blocks) return;
    if (args.segments == 1) ((f32 *)args.target)[block] = (f32)total;
    else ((f64 *)args.totals)[number] = total;
}

// A warp takes each block.
KERNEL(join_segments, FoldArgs) {
    const u64 block = thread_number() / LANES;
    if (block >= args.blocks) return;
    f64 total = fold_start(args);
    for (u64 at = lane_number(); at < args.segments; at += LANES)
        total = fold(args, total, ((const f64 *)args.totals)[block * args.segments + at]);
    total = fold_over_team(args, total, LANES);
    if (lane_number() == 0) ((f32 *)args.target)[block] = (f32)total;
}
