KERNEL(add_one, Span) {
  for (unsigned long long at = blockIdx.x * blockDim.x + threadIdx.x; at < args.count; at += gridDim.x * blockDim.x)
    args.values[at] += 1;
}

struct alignas(16) Four {
  float values[4];
};

KERNEL(copy_four, Span) {
  Four *fours = reinterpret_cast<Four *>(args.values);
  fours[1] = fours[0];
}

struct TooLarge {
  Span span;
  char padding[4096];
};

KERNEL(too_large, TooLarge) { args.span.values[0] = 0; }

// Turns 64 values round through shared memory. `count` names the mistake to make, if it is not 0.
KERNEL(reverse, Span) {
  __shared__ float staged[64];
  if (args.count != 1 || threadIdx.x != 0) staged[threadIdx.x] = args.values[threadIdx.x];
  if (args.count == 2) __syncwarp();
  else if (args.count != 3 || threadIdx.x != 0) __syncthreads();
  else return;
  args.values[threadIdx.x] = staged[63 - threadIdx.x];
}

KERNEL(overwrite_while_read, Span) {
  __shared__ float staged;
  if (threadIdx.x == 0) staged = 1;
  __syncthreads();
  args.values[threadIdx.x] = staged;
  if (threadIdx.x == 0) staged = 2;
}

KERNEL(ask_the_warp, Span) {
  const unsigned lower = __shfl_up_sync(~0u, threadIdx.x, 2), thirds = __ballot_sync(~0u, threadIdx.x % 3 == 0);
  args.values[threadIdx.x] = lower + 100 * __popc(thirds) + 10000 * __popc(__match_any_sync(~0u, threadIdx.x / 20));
}
