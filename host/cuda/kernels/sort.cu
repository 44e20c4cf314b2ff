// A stable radix sort of keys, and the listing of marked positions. The structs are mirrored in src/kernels/sort.rs.
//
// A block works on one *tile*. Only integers are added, so no result depends on the order in which threads run.

constexpr u32 TILE_ITEMS = 8;
constexpr u32 TILE_KEYS = THREADS * TILE_ITEMS;
// One pass sorts by 8 bits, and each thread of a block looks after one digit.
constexpr u32 DIGITS = THREADS;

// The position of one of a thread's items. A warp's positions follow each other, item by item.
DEVICE u64 position_of_item(u32 item) {
    return (u64)blockIdx.x * TILE_KEYS + (warp_number() * TILE_ITEMS + item) * LANES + lane_number();
}

DEVICE u32 count_lower_lanes(u32 lanes) { return __popc(lanes & ((1u << lane_number()) - 1)); }

// `order` gives each key's first position; 0 stands for 0, 1, 2 and so on. `tile_counts` has the count of each digit in
// each tile, and `run_counts` in each run of `run_tiles` tiles, so that a block need not add up all tiles before it.
struct SortArgs { u64 keys, order, sorted_keys, sorted_order, count, shift, tile_counts, run_counts, run_tiles; };

DEVICE u32 digit_of(const SortArgs &args, u64 key) { return (u32)(key >> args.shift) % DIGITS; }

// `run_counts` starts as zeros.
KERNEL(count_digits, SortArgs) {
    __shared__ u32 counts[DIGITS];
    counts[threadIdx.x] = 0;
    __syncthreads();
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) {
        const u64 at = position_of_item(item);
        if (at < args.count) atomicAdd(&counts[digit_of(args, ((const u64 *)args.keys)[at])], 1u);
    }
    __syncthreads();
    const u32 count = counts[threadIdx.x], run = blockIdx.x / (u32)args.run_tiles;
    ((u32 *)args.tile_counts)[(u64)blockIdx.x * DIGITS + threadIdx.x] = count;
    atomicAdd((u32 *)args.run_counts + run * DIGITS + threadIdx.x, count);
}

// Where this tile's first key with this thread's digit goes.
DEVICE u32 start_of_digit(const SortArgs &args) {
    const u32 run_tiles = (u32)args.run_tiles, own_run = blockIdx.x / run_tiles;
    u32 in_all = 0, in_earlier_tiles = 0;
    for (u32 run = 0; run * run_tiles < gridDim.x; run++) {
        const u32 count = ((const u32 *)args.run_counts)[run * DIGITS + threadIdx.x];
        in_all += count;
        if (run < own_run) in_earlier_tiles += count;
    }
    for (u32 tile = own_run * run_tiles; tile < blockIdx.x; tile++)
        in_earlier_tiles += ((const u32 *)args.tile_counts)[(u64)tile * DIGITS + threadIdx.x];
    return sum_over_block(in_all).before + in_earlier_tiles;
}

KERNEL(sort_by_digit, SortArgs) {
    // For each warp and digit, first the number of such keys so far, and then where the first of them goes.
    __shared__ u32 places[WARPS][DIGITS];
    u64 keys[TILE_ITEMS];
    u32 equals_before[TILE_ITEMS];
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) {
        const u64 at = position_of_item(item);
        // Beyond the end, a key that sorts last displaces no other.
        keys[item] = at < args.count ? ((const u64 *)args.keys)[at] : ~0ull;
    }
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) places[warp][threadIdx.x] = 0;
    __syncthreads();
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) {
        const u32 digit = digit_of(args, keys[item]), equals = __match_any_sync(ALL_LANES, digit);
        const u32 so_far = places[warp_number()][digit], lower = count_lower_lanes(equals);
        equals_before[item] = so_far + lower;
        __syncwarp();
        if (lower == 0) places[warp_number()][digit] = so_far + __popc(equals);
        __syncwarp();
    }
    __syncthreads();

    u32 place = start_of_digit(args);
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
        const u32 count = places[warp][threadIdx.x];
        places[warp][threadIdx.x] = place;
        place += count;
    }
    __syncthreads();
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) {
        const u64 at = position_of_item(item);
        if (at >= args.count) continue;
        const u32 to = places[warp_number()][digit_of(args, keys[item])] + equals_before[item];
        ((u64 *)args.sorted_keys)[to] = keys[item];
        ((u32 *)args.sorted_order)[to] = args.order ? ((const u32 *)args.order)[at] : (u32)at;
    }
}

// A position is marked where `marks` is not 0, or without those, where a new one of the ascending `keys` begins.
struct MarkArgs { u64 keys, marks, count, tile_counts, positions, total; };

// The lanes of this warp whose positions are marked.
DEVICE u32 marked_lanes(const MarkArgs &args, u32 item) {
    const u64 at = position_of_item(item), *keys = (const u64 *)args.keys;
    const bool is_marked =
        at < args.count && (args.marks ? ((const u32 *)args.marks)[at] != 0 : at == 0 || keys[at] != keys[at - 1]);
    return __ballot_sync(ALL_LANES, is_marked);
}

KERNEL(count_marked, MarkArgs) {
    u32 in_warp = 0;
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) in_warp += __popc(marked_lanes(args, item));
    const u32 in_tile = sum_over_block(lane_number() == 0 ? in_warp : 0).total;
    if (threadIdx.x == 0) ((u32 *)args.tile_counts)[blockIdx.x] = in_tile;
}

// Writes the marked positions in order, and their `total`.
KERNEL(list_marked, MarkArgs) {
    u32 marked[TILE_ITEMS], in_warp = 0, in_some_tiles = 0;
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) in_warp += __popc(marked[item] = marked_lanes(args, item));
    for (u32 tile = threadIdx.x; tile < blockIdx.x; tile += THREADS) in_some_tiles += ((const u32 *)args.tile_counts)[tile];
    u32 place = sum_over_block(in_some_tiles).total;
    place += sum_over_block(lane_number() == LANES - 1 ? in_warp : 0).before;
    UNROLL for (u32 item = 0; item < TILE_ITEMS; item++) {
        if (marked[item] >> lane_number() & 1)
            ((u32 *)args.positions)[place + count_lower_lanes(marked[item])] = (u32)position_of_item(item);
        place += __popc(marked[item]);
    }
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == THREADS - 1) *(u32 *)args.total = place;
}
