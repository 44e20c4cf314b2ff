// Kernels for the stand-in's own tests.
#ifdef __CUDACC_RTC__
#define KERNEL(name, Arguments) extern "C" __global__ void name(const Arguments args)
#endif

struct Span {
  float *values;
  unsigned long long count;
};
