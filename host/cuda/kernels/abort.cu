// Keeps the results of aborted collectives from being used. The structs are mirrored in src/kernels/abort.rs.

// The next two run as one block, before and after the ranks sum their tokens. See src/confirm.rs.
struct TokenArgs { u64 aborted_flag, sum, value; };

KERNEL(write_token, TokenArgs) {
    if (threadIdx.x == 0) *(u64 *)args.sum = *(const volatile u32 *)args.aborted_flag ? 0 : args.value;
}

KERNEL(check_tokens, TokenArgs) {
    if (threadIdx.x == 0 && *(const u64 *)args.sum != args.value) raise_flag(args.aborted_flag);
}

// As many as fit in a kernel's 4 KiB of arguments.
struct PoisonArgs { u64 aborted_flag, count; struct { u64 start, bytes; } targets[255]; };

// An aborted collective leaves plausible numbers, so they are made NaN in every type. It runs as one block, and only
// one thread reads the flag, which lies in the host's memory.
KERNEL(poison, PoisonArgs) {
    __shared__ u32 is_aborted;
    if (threadIdx.x == 0) is_aborted = *(const volatile u32 *)args.aborted_flag;
    __syncthreads();
    if (!is_aborted) return;
    for (u32 number = 0; number < args.count; number++) {
        const auto target = args.targets[number];
        for (u64 at = threadIdx.x; at < target.bytes; at += THREADS) ((u8 *)target.start)[at] = 0xff;
    }
}
