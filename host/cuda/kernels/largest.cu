// Selects the values of greatest magnitude in each block. The struct is mirrored in src/kernels/chain.rs.

struct LargestArgs { Form form; u64 values, len, target; };

// The least magnitude that is taken, and how many of that magnitude are.
struct Threshold { u32 magnitude, ties; };

// Finds it 8 bits at a time, from the top. Each thread looks after one digit, the greatest first.
DEVICE Threshold find_threshold(const f32 *values, u32 length, u32 wanted) {
    __shared__ u32 counts[THREADS], digit, above;
    Threshold found = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (u32 at = threadIdx.x; at < length; at += THREADS) {
            const u32 top = magnitude_of(values[at]) >> shift;
            if (top >> 8 == found.magnitude) atomicAdd(&counts[255 - top % 256], 1u);
        }
        __syncthreads();
        const u32 count = counts[threadIdx.x], before = sum_over_block(count).before;
        if (before < found.ties && found.ties <= before + count) digit = 255 - threadIdx.x, above = before;
        __syncthreads();
        found = {found.magnitude << 8 | digit, found.ties - above};
    }
    return found;
}

// A block of threads takes a block of values. Of equal magnitudes, the earlier ones are taken.
KERNEL(select_largest, LargestArgs) {
    const u64 start = (u64)blockIdx.x * args.form.block;
    const f32 *values = (const f32 *)args.values + start;
    const u32 length = (u32)least(args.form.block, args.len - start);
    const Threshold threshold = find_threshold(values, length, entries_in(args.form, length));
    u16 *entries = (u16 *)(args.target + (u64)blockIdx.x * args.form.block_bytes);
    u32 greater_so_far = 0, equal_so_far = 0;
    for (u32 tile = 0; tile < length; tile += THREADS * RUN) {
        const u32 first = tile + threadIdx.x * RUN, count = first < length ? (u32)least(RUN, length - first) : 0;
        const Run run = load_floats<f32>((u64)values, first, count);
        // The greater ones are counted in the upper half of a word, and the equal ones in the lower.
        u32 own = 0;
        EACH(at) {
            const u32 magnitude = magnitude_of(run.at[at]);
            own += at >= count ? 0 : magnitude > threshold.magnitude ? 1 << 16 : magnitude == threshold.magnitude;
        }
        const Sums sums = sum_over_block(own);
        u32 greater = greater_so_far + (sums.before >> 16), equal = equal_so_far + sums.before % (1 << 16);
        EACH(at) {
            const u32 magnitude = magnitude_of(run.at[at]), bits = __float_as_uint(run.at[at]);
            if (at >= count || magnitude < threshold.magnitude) continue;
            u16 *entry = entries + 3 * (greater + least(equal, threshold.ties));
            if (magnitude > threshold.magnitude) greater++;
            else if (equal++ >= threshold.ties) continue;
            entry[0] = (u16)(first + at), entry[1] = (u16)bits, entry[2] = (u16)(bits >> 16);
        }
        greater_so_far += sums.total >> 16, equal_so_far += sums.total % (1 << 16);
    }
}
