// The keys and the rows of sparse tensors. The structs are mirrored in src/kernels/sparse.rs.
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

// Result row r sums the sorted entries from starts[r] up to the next row's. Where `keys` is 0, `values` is a whole
// table, and result row r is its row starts[r].
struct RowArgs {
    u64 keys, order, values, entries, starts, rows, width, columns_each, row_keys, row_values, overflow_flag;
    f64 divisor;
};

// A row that many entries share is one long sum, which would otherwise wait for memory at each of them.
constexpr u32 ENTRIES_AHEAD = 8;

// A thread sums N columns of one row, in the entries' order.
template <class From, class To, u32 N> DEVICE void sum_columns(const RowArgs &args) {
    typedef typename Wide<From>::Type W;
    const u64 groups = args.width ? args.width / N : 1, row = thread_number() / groups;
    const u64 group = thread_number() - row * groups;
    if (row >= args.rows) return;
    const u32 *starts = (const u32 *)args.starts, *order = (const u32 *)args.order;
    const u32 start = starts[row];
    if (group == 0) ((u64 *)args.row_keys)[row] = args.keys ? ((const u64 *)args.keys)[start] : start;
    if (!args.width) return;

    const Group<From, N> *values = (const Group<From, N> *)args.values + group;
    const u32 end = !args.keys ? start + 1 : row + 1 < args.rows ? starts[row + 1] : (u32)args.entries;
    Group<From, N> loaded[ENTRIES_AHEAD];
    W total[N];
    loaded[0] = values[(args.keys ? order[start] : start) * groups];
    UNROLL for (u32 column = 0; column < N; column++) total[column] = widen(loaded[0].at[column]);
    for (u32 first = start + 1; first < end; first += ENTRIES_AHEAD) {
        UNROLL for (u32 ahead = 0; ahead < ENTRIES_AHEAD; ahead++)
            loaded[ahead] = values[order[first + ahead < end ? first + ahead : first] * groups];
        UNROLL for (u32 ahead = 0; ahead < ENTRIES_AHEAD; ahead++) {
            if (first + ahead >= end) continue;
            UNROLL for (u32 column = 0; column < N; column++) total[column] += widen(loaded[ahead].at[column]);
        }
    }
    Group<To, N> result;
    bool finite = true;
    UNROLL for (u32 column = 0; column < N; column++) {
        narrow(total[column] / (W)args.divisor, result.at[column]);
        finite &= is_finite(result.at[column]);
    }
    ((Group<To, N> *)args.row_values)[thread_number()] = result;
    if (!finite) raise_flag(args.overflow_flag);
}

template <class From, class To> DEVICE void sum_rows(const RowArgs &args) {
    if (args.columns_each == 4) sum_columns<From, To, 4>(args);
    else sum_columns<From, To, 1>(args);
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

constexpr u32 MAX_QUERIES = 124;

// There are `count` ascending keys.
struct LookupArgs { u64 keys, count, answers, query_count; u64 queries[MAX_QUERIES]; };

KERNEL(key_at, LookupArgs) {
    const u64 at = thread_number();
    if (at >= args.query_count) return;
    const u64 position = args.queries[at];
    ((u64 *)args.answers)[at] = position < args.count ? ((const u64 *)args.keys)[position] : 0;
}

KERNEL(count_below, LookupArgs) {
    const u64 at = thread_number();
    if (at >= args.query_count) return;
    u64 low = 0, high = args.count;
    while (low < high) {
        const u64 middle = (low + high) / 2;
        if (((const u64 *)args.keys)[middle] < args.queries[at]) low = middle + 1;
        else high = middle;
    }
    ((u64 *)args.answers)[at] = low;
}
