// Sums over the threads of a block or a warp.

struct Sums { u32 before, total; };

// The sums of `value` over the threads before this one, and over the whole block. All threads must call it.
DEVICE Sums sum_over_block(u32 value) {
    __shared__ u32 warp_totals[WARPS];
    u32 through = value;
    UNROLL for (u32 distance = 1; distance < LANES; distance *= 2) {
        const u32 lower = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane_number() >= distance) through += lower;
    }
    if (lane_number() == LANES - 1) warp_totals[warp_number()] = through;
    __syncthreads();
    Sums sums = {through - value, 0};
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
        sums.total += warp_totals[warp];
        if (warp < warp_number()) sums.before += warp_totals[warp];
    }
    __syncthreads();
    return sums;
}

DEVICE u32 from_partner(u32 value, u32 distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }
DEVICE f64 from_partner(f64 value, u32 distance) { return __shfl_xor_sync(ALL_LANES, value, distance); }

// A *team* is that many neighbouring lanes, a power of two. Each of them gets the sum. The whole warp must call it.
DEVICE f64 sum_over_team(f64 value, u32 team) {
    for (u32 distance = 1; distance < team; distance *= 2) value += from_partner(value, distance);
    return value;
}
