// Products with a thin matrix, and orthogonal columns. The structs are mirrored in src/kernels/matrix.rs.

// A block makes a square of the product, and goes along the inner dimension in steps of DEPTH.
constexpr u32 SIDE = 16, DEPTH = 64;

// `outer` is the length of its dimension in the product.
struct Factor { u64 values, outer, outer_stride, inner_stride; };
struct ProductArgs { Factor left, right; u64 inner, target; };

DEVICE void load_strip(const Factor &factor, u64 outer_first, u64 inner_first, u32 depth, f32 (*strip)[SIDE + 1]) {
    UNROLL for (u32 item = 0; item < SIDE * DEPTH / THREADS; item++) {
        // Neighbouring threads read neighbouring values, whichever way those run.
        const u32 at = item * THREADS + threadIdx.x, inner = factor.inner_stride == 1 ? at % DEPTH : at / SIDE;
        const u32 outer = factor.inner_stride == 1 ? at / DEPTH : at % SIDE;
        const u64 place = (outer_first + outer) * factor.outer_stride + (inner_first + inner) * factor.inner_stride;
        if (inner < depth) strip[inner][outer] = outer_first + outer < factor.outer ? ((const f32 *)factor.values)[place] : 0;
    }
}

// Each value is summed in the order of the inner dimension, as on the CPU.
KERNEL(multiply_matrices, ProductArgs) {
    __shared__ f32 left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];
    const u32 across = (u32)((args.right.outer + SIDE - 1) / SIDE), row = threadIdx.x / SIDE, column = threadIdx.x % SIDE;
    const u64 top = (u64)(blockIdx.x / across) * SIDE, side = (u64)(blockIdx.x % across) * SIDE;
    f32 total = 0;
    for (u64 first = 0; first < args.inner; first += DEPTH) {
        const u32 depth = (u32)least(DEPTH, args.inner - first);
        if (first) __syncthreads();
        load_strip(args.left, top, first, depth, left);
        load_strip(args.right, side, first, depth, right);
        __syncthreads();
        for (u32 inner = 0; inner < depth; inner++) total += left[inner][row] * right[inner][column];
    }
    if (top + row < args.left.outer && side + column < args.right.outer)
        ((f32 *)args.target)[(top + row) * args.right.outer + side + column] = total;
}

// `scratch` has room for the columns as f64. There are at most as many as a block has threads.
struct Matrix { u64 values, rows, columns, scratch, target; };
struct OrthogonalArgs { Matrix matrices[96]; };

// A column that keeps less of its length than this, once the earlier ones are taken out, is only rounding.
constexpr f64 LEAST_KEPT = 1e-6;

// A warp works on a column, and each lane keeps to its own rows.
#define OWN_ROWS(row) for (u64 row = lane_number(); row < rows; row += LANES)

DEVICE f64 dot(const f64 *a, const f64 *b, u64 rows) {
    f64 total = 0;
    OWN_ROWS(row) total += a[row] * b[row];
    return sum_over_team(total, LANES);
}

DEVICE void take_out(f64 *__restrict__ column, const f64 *__restrict__ other, u64 rows) {
    const f64 along = dot(column, other, rows);
    OWN_ROWS(row) column[row] -= along * other[row];
}

// Gives it length 1, and says whether anything was left of the length that it had `before`. A NaN stays.
DEVICE bool normalize(f64 *column, u64 rows, f64 before) {
    const f64 length = __dsqrt_rn(dot(column, column, rows)), inverse = 1 / length;
    OWN_ROWS(row) column[row] *= inverse;
    return length > LEAST_KEPT * before || !is_finite(before);
}

// Gram-Schmidt, with a block for each matrix. A finished column is taken out of all later ones side by side.
KERNEL(orthogonalize, OrthogonalArgs) {
    __shared__ f64 lengths[THREADS];
    const Matrix matrix = args.matrices[blockIdx.x];
    const u64 rows = matrix.rows, columns = matrix.columns;
    f64 *all = (f64 *)matrix.scratch;
    for (u32 number = warp_number(); number < columns; number += WARPS) {
        f64 *column = all + number * rows;
        OWN_ROWS(row) column[row] = ((const f32 *)matrix.values)[row * columns + number];
        const f64 length = __dsqrt_rn(dot(column, column, rows));
        if (lane_number() == 0) lengths[number] = length;
    }
    __syncthreads();
    for (u32 number = 0; number < columns; number++) {
        f64 *column = all + number * rows;
        if (number % WARPS == warp_number()) {
            if (!normalize(column, rows, lengths[number])) {
                OWN_ROWS(row) column[row] = noise(number, (u32)row);
                const f64 before = __dsqrt_rn(dot(column, column, rows));
                for (u32 earlier = 0; earlier < number; earlier++) take_out(column, all + earlier * rows, rows);
                if (!normalize(column, rows, before)) OWN_ROWS(row) column[row] = 0;
            }
            OWN_ROWS(row) ((f32 *)matrix.target)[row * columns + number] = (f32)column[row];
        }
        __syncthreads();
        for (u32 later = warp_number(); later < columns; later += WARPS)
            if (later > number) take_out(all + later * rows, column, rows);
    }
}
