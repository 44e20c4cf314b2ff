// Reads the values of a program's chain of element-wise operations, so that the kernel which uses them is fused with it.
// All threads take the same branches. The structs are mirrored in src/kernels/chain.rs, and the formulas are the CPU's.

// A thread works on this many neighbouring values, which stay in its registers.
constexpr u32 RUN = 8;
typedef Group<f32, RUN> Run;
#define EACH(at) UNROLL for (u32 at = 0; at < RUN; at++)

enum : u32 { AS_F16, AS_BF16, AS_F32, AS_F64, QUANTIZED, LARGEST, CONSTANT, NOISE, STRIDED };
enum : u32 { ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, NEGATE, ABS, SIGN, SQRT, TAKE };

// A quantised block is a bfloat16 scale and then `size` bytes for each run, padded to 64 values. A block of the largest
// values has `size` entries in ascending order, each of a position and the two halves of a value.
struct Form { u32 kind, block, size, block_bytes; };

// `number` is a constant's bits, a seed, the columns of a strided operand, or the distance between packed parts.
struct Link { u64 address, number, strides[2]; Form form; u32 parts, fold, operation, is_reversed; };
struct Chain { u64 len, count; Link links[8]; };

DEVICE u64 least(u64 a, u64 b) { return a < b ? a : b; }
DEVICE u32 magnitude_of(f32 value) { return __float_as_uint(value) & 0x7fffffff; }
template <class T> DEVICE T maximum(T a, T b) { return a >= b || a != a ? a : b; }
DEVICE int greatest_code(u32 bits) { return bits == 1 ? 1 : (1 << (bits - 1)) - 1; }
DEVICE u32 entries_in(const Form &form, u64 length) { return (u32)((form.size * length + form.block - 1) / form.block); }

DEVICE u64 mix(u64 seed, u64 more) {
    u64 mixed = ((seed << 23 | seed >> 41) ^ more) + 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

DEVICE f32 uniform(u64 seed, u32 position) {
    u32 mixed = (position + (u32)seed) * 0x9e3779b1;
    mixed = (mixed ^ mixed >> 15 ^ (u32)(seed >> 32)) * 0x85ebca6b;
    mixed = (mixed ^ mixed >> 13) * 0xc2b2ae35;
    return ((f32)((mixed ^ mixed >> 16) >> 16) - 32767.5f) / 65536;
}

DEVICE f32 noise(u64 seed, u32 position) {
    f32 total = uniform(mix(seed, 0), position);
    UNROLL for (u32 draw = 1; draw < 4; draw++) total += uniform(mix(seed, draw), position);
    return total * 1.7320508f;
}

template <class T> DEVICE Run load_floats(u64 address, u64 first, u32 count) {
    const T *values = (const T *)address + first;
    Run run = {};
    if (count == RUN && address % 16 == 0) {
        const Group<T, RUN> group = *(const Group<T, RUN> *)values;
        EACH(at) run.at[at] = (f32)widen(group.at[at]);
    } else {
        EACH(at) if (at < count) run.at[at] = (f32)widen(values[at]);
    }
    return run;
}

DEVICE Run load_quantized(u64 address, const Form &form, u64 first) {
    const u64 number = first / form.block;
    const u32 bits = form.size;
    const u8 *block = (const u8 *)address + number * form.block_bytes;
    const u8 *bytes = block + 2 + (u32)(first - number * form.block) / RUN * bits;
    const f32 scale = __uint_as_float((u32) * (const u16 *)block << 16);
    u64 codes = 0;
    if (bits % 2) {
        EACH(at) if (at < bits) codes |= (u64)bytes[at] << 8 * at;
    } else {
        EACH(at) if (2 * at < bits) codes |= (u64)((const u16 *)bytes)[at] << 16 * at % 64;
    }
    Run run;
    EACH(at) {
        const int code = (int)(codes >> bits * at) & ((1 << bits) - 1);
        run.at[at] = (f32)((bits == 1 ? 2 * code : code) - greatest_code(bits)) * scale;
    }
    return run;
}

// Any bytes are safe to read, also those that an aborted collective leaves.
DEVICE Run load_largest(u64 address, const Form &form, u64 len, u64 first, u32 count) {
    Run run = {};
    for (u64 number = first / form.block; number * form.block < first + count; number++) {
        const u64 start = number * form.block;
        const u16 *entries = (const u16 *)(address + number * form.block_bytes);
        const u32 total = entries_in(form, least(form.block, len - start));
        u32 low = 0;
        for (u32 high = total; low < high;) {
            const u32 middle = (low + high) / 2;
            if (start + entries[3 * middle] < first) low = middle + 1;
            else high = middle;
        }
        for (; low < total && start + entries[3 * low] - first < RUN; low++) {
            const u32 place = (u32)(start + entries[3 * low] - first);
            const f32 value = __uint_as_float(entries[3 * low + 1] | (u32)entries[3 * low + 2] << 16);
            EACH(at) run.at[at] = at == place ? value : run.at[at];
        }
    }
    return run;
}

DEVICE Run load_strided(const Link &link, u64 first, u32 count) {
    u64 row = first / link.number, column = first - row * link.number;
    Run run = {};
    EACH(at) {
        if (at < count) run.at[at] = ((const f32 *)link.address)[row * link.strides[0] + column * link.strides[1]];
        if (++column == link.number) row++, column = 0;
    }
    return run;
}

DEVICE Run load_part(const Link &link, u32 part, u64 len, u64 first, u32 count) {
    const u64 address = link.address + part * link.number;
    Run run;
    switch (link.form.kind) {
    case AS_F16: return load_floats<f16>(address, first, count);
    case AS_BF16: return load_floats<bf16>(address, first, count);
    case AS_F32: return load_floats<f32>(address, first, count);
    case AS_F64: return load_floats<f64>(address, first, count);
    case QUANTIZED: return load_quantized(address, link.form, first);
    case LARGEST: return load_largest(address, link.form, len, first, count);
    case STRIDED: return load_strided(link, first, count);
    case NOISE: EACH(at) run.at[at] = noise(link.number, (u32)first + at); return run;
    default: EACH(at) run.at[at] = __uint_as_float((u32)link.number); return run;
    }
}

DEVICE Run apply(u32 operation, Run a, Run b) {
    switch (operation) {
    case ADD: EACH(at) a.at[at] += b.at[at]; return a;
    case SUBTRACT: EACH(at) a.at[at] -= b.at[at]; return a;
    case MULTIPLY: EACH(at) a.at[at] *= b.at[at]; return a;
    case DIVIDE: EACH(at) a.at[at] /= b.at[at]; return a;
    case MAXIMUM: EACH(at) a.at[at] = maximum(a.at[at], b.at[at]); return a;
    case MINIMUM: EACH(at) a.at[at] = -maximum(-a.at[at], -b.at[at]); return a;
    case NEGATE: EACH(at) a.at[at] = -a.at[at]; return a;
    case ABS: EACH(at) a.at[at] = __uint_as_float(magnitude_of(a.at[at])); return a;
    case SIGN: EACH(at) a.at[at] = a.at[at] > 0 ? 1 : a.at[at] < 0 ? -1 : a.at[at] == 0 ? 0 : a.at[at]; return a;
    case SQRT: EACH(at) a.at[at] = __fsqrt_rn(a.at[at]); return a;
    default: return b;
    }
}

// The values from `first` on, which is a multiple of RUN within the chain. Those beyond its end are 0.
DEVICE Run evaluate(const Chain &chain, u64 first) {
    const u32 count = (u32)least(RUN, chain.len - first);
    Run run = {};
    for (u32 number = 0; number < chain.count; number++) {
        const Link &link = chain.links[number];
        Run operand = {};
        for (u32 part = 0; part < link.parts; part++)
            operand = apply(part ? link.fold : TAKE, operand, load_part(link, part, chain.len, first, count));
        run = apply(link.operation, link.is_reversed ? operand : run, link.is_reversed ? run : operand);
    }
    EACH(at) run.at[at] = at < count ? run.at[at] : 0;
    return run;
}
