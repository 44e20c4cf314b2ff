// Sorting and summing the rows of sparse tensors. The structs are mirrored in src/kernels/sparse.rs.
//
// An *entry* is a row with its *key*, which is its index counted through the sparse dimensions in row-major order. No
// result depends on the order in which threads run.

constexpr u32 MAX_DIMS = 64;

// `indices` holds `dims` runs of `count`.
struct KeyArgs { u64 indices, keys, count, fault_flag, dims; u64 lengths[MAX_DIMS]; };

KERNEL(keys_from_indices, KeyArgs) {
    const u64 at = thread_number();
    if (at >= args.count) return;
    u64 key = 0;
    for (u32 dim = 0; dim < args.dims; dim++) {
        const u64 index = ((const u64 *)args.indices)[dim * args.count + at];
        if (index >= args.lengths[dim]) raise_flag(args.fault_flag);
        key = key * args.lengths[dim] + index;
    }
    ((u64 *)args.keys)[at] = key;
}

KERNEL(indices_from_keys, KeyArgs) {
    const u64 at = thread_number();
    if (at >= args.count) return;
    u64 key = ((const u64 *)args.keys)[at];
    for (u32 dim = (u32)args.dims; dim-- > 0;) {
        ((u64 *)args.indices)[dim * args.count + at] = key % args.lengths[dim];
        key /= args.lengths[dim];
    }
}

// How many of the ascending `keys` are below `key`, or not above it if `with_equal`.
DEVICE u64 count_before(const u64 *keys, u64 count, u64 key, bool with_equal) {
    u64 low = 0, high = count;
    while (low < high) {
        const u64 middle = (low + high) / 2;
        const u64 other = keys[middle];
        if (other < key || (with_equal && other == key)) low = middle + 1;
        else high = middle;
    }
    return low;
}

constexpr u32 WAYS = 4;

// `order` gives each key's first position; 0 stands for 0, 1, 2 and so on.
struct MergeArgs { u64 keys, order, merged_keys, merged_order, count, run; };

// Merges each WAYS sorted runs into one. A key finds its place by searching the other runs; equal keys keep their order.
KERNEL(merge_runs, MergeArgs) {
    const u64 at = thread_number();
    if (at >= args.count) return;
    const u64 *keys = (const u64 *)args.keys;
    const u64 key = keys[at], own = at / args.run, first = own / WAYS * WAYS;
    u64 place = first * args.run + (at - own * args.run);
    for (u64 other = first; other < first + WAYS && other * args.run < args.count; other++) {
        const u64 start = other * args.run, left = args.count - start;
        if (other != own) place += count_before(keys + start, left < args.run ? left : args.run, key, other < own);
    }
    ((u64 *)args.merged_keys)[place] = key;
    ((u32 *)args.merged_order)[place] = args.order ? ((const u32 *)args.order)[at] : (u32)at;
}

struct MarkArgs { u64 keys, marks, count; };

KERNEL(mark_new_keys, MarkArgs) {
    const u64 at = thread_number();
    const u64 *keys = (const u64 *)args.keys;
    if (at < args.count) ((u32 *)args.marks)[at] = at == 0 || keys[at] != keys[at - 1];
}

constexpr u32 BATCH = 16;

// `totals` has one number for each BATCH of `numbers`.
struct ScanArgs { u64 numbers, count, totals, chosen; };

KERNEL(sum_batches, ScanArgs) {
    const u64 batch = thread_number(), start = batch * BATCH;
    if (start >= args.count) return;
    u32 total = 0;
    for (u64 at = start; at < start + BATCH && at < args.count; at++) total += ((const u32 *)args.numbers)[at];
    ((u32 *)args.totals)[batch] = total;
}

// Given the sum of all numbers before each batch (0 stands for one batch), replaces each number by the sum of those
// before it. With `chosen`, the numbers are marks, and it lists the positions of those that are set instead.
KERNEL(spread_batches, ScanArgs) {
    const u64 batch = thread_number(), start = batch * BATCH;
    if (start >= args.count) return;
    u32 *numbers = (u32 *)args.numbers;
    u32 before = args.totals ? ((const u32 *)args.totals)[batch] : 0;
    for (u64 at = start; at < start + BATCH && at < args.count; at++) {
        const u32 number = numbers[at];
        if (!args.chosen) numbers[at] = before;
        else if (number) ((u32 *)args.chosen)[before] = (u32)at;
        before += number;
    }
}

// Result row r sums the sorted entries from starts[r] up to the next row's. Where `keys` is 0, `values` is a whole
// table, and result row r is its row starts[r].
struct RowArgs { u64 keys, order, values, entries, starts, rows, width, row_keys, row_values, overflow_flag; f64 divisor; };

// A thread sums one column of one row, in the entries' order.
template <class From, class To> DEVICE void sum_rows(const RowArgs &args) {
    typedef typename Wide<From>::Type W;
    const u64 columns = args.width ? args.width : 1, row = thread_number() / columns, column = thread_number() % columns;
    if (row >= args.rows) return;
    const u32 *starts = (const u32 *)args.starts, *order = (const u32 *)args.order;
    const u64 start = starts[row];
    if (column == 0) ((u64 *)args.row_keys)[row] = args.keys ? ((const u64 *)args.keys)[start] : start;
    if (!args.width) return;

    const From *values = (const From *)args.values + column;
    W total = widen(values[(args.keys ? order[start] : start) * args.width]);
    const u64 end = !args.keys ? start + 1 : row + 1 < args.rows ? starts[row + 1] : args.entries;
    for (u64 entry = start + 1; entry < end; entry++) total += widen(values[order[entry] * args.width]);
    To result;
    narrow(total / (W)args.divisor, result);
    ((To *)args.row_values)[row * args.width + column] = result;
    if (!is_finite(result)) raise_flag(args.overflow_flag);
}

KERNEL(sum_rows_f16_f32, RowArgs) { sum_rows<f16, f32>(args); }
KERNEL(sum_rows_bf16_f32, RowArgs) { sum_rows<bf16, f32>(args); }
KERNEL(sum_rows_f32_f32, RowArgs) { sum_rows<f32, f32>(args); }
KERNEL(sum_rows_f64_f64, RowArgs) { sum_rows<f64, f64>(args); }
KERNEL(sum_rows_f32_f16, RowArgs) { sum_rows<f32, f16>(args); }
KERNEL(sum_rows_f32_bf16, RowArgs) { sum_rows<f32, bf16>(args); }

// A row is `words` times 4 bytes.
struct ScatterArgs { u64 keys, values, rows, words, table, marks; };

// Puts rows with distinct keys into their places in a whole table, and marks those.
KERNEL(scatter_rows, ScatterArgs) {
    const u64 columns = args.words ? args.words : 1, row = thread_number() / columns, column = thread_number() % columns;
    if (row >= args.rows) return;
    const u64 key = ((const u64 *)args.keys)[row];
    if (column == 0) ((u32 *)args.marks)[key] = 1;
    if (args.words) ((u32 *)args.table)[key * args.words + column] = ((const u32 *)args.values)[row * args.words + column];
}

struct CutArgs { u64 keys, count, step, cuts, cut_count; };

// Cut c is the number of ascending keys below c times `step`.
KERNEL(find_cuts, CutArgs) {
    const u64 at = thread_number();
    if (at < args.cut_count) ((u64 *)args.cuts)[at] = count_before((const u64 *)args.keys, args.count, at * args.step, false);
}
