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
