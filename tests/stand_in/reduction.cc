#include "reduction.h"

#include <bit>
#include <cmath>

using namespace stand_in;

namespace {

struct Bfloat16 {
  uint16_t bits;

  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
T combine(ncclRedOp_t op, T left, T right) {
  if constexpr (std::is_integral_v<T>) {
    if (op == ncclMax) return std::max(left, right);
    if (op == ncclMin) return std::min(left, right);
    return T(op == ncclProd ? uint64_t(left) * uint64_t(right) : uint64_t(left) + uint64_t(right));
  } else {
    const auto a = Wide<T>(left), b = Wide<T>(right);
    // As in NCCL, the greatest and the least pass over a NaN.
    return T(op == ncclMax ? std::fmax(a, b) : op == ncclMin ? std::fmin(a, b) : op == ncclProd ? a * b : a + b);
  }
}

// NCCL's average scales floating-point values before the sum, and divides integers after it.
template <class T>
void reduce_as(ncclRedOp_t op, const std::vector<Bytes> &inputs, int last, size_t begin, size_t end, T *output) {
  const int ranks = inputs.size();
  for (int step = 1; step <= ranks; ++step) {
    const T *input = reinterpret_cast<const T *>(inputs[(last + step) % ranks].data());
    for (size_t at = begin; at < end; ++at) {
      T value = input[at];
      if constexpr (!std::is_integral_v<T>)
        if (op == ncclAvg) value = T(Wide<T>(value) * Wide<T>(T(Wide<T>(1.0 / ranks))));
      output[at] = step == 1 ? value : combine(op, output[at], value);
      if constexpr (std::is_integral_v<T>)
        if (op == ncclAvg && step == ranks) output[at] /= ranks;
    }
  }
}

// Calls `body` with a null pointer to the type.
auto with_type(ncclDataType_t type, auto body) {
  switch (type) {
    case ncclInt8: return body(static_cast<int8_t *>(nullptr));
    case ncclUint8: return body(static_cast<uint8_t *>(nullptr));
    case ncclInt32: return body(static_cast<int32_t *>(nullptr));
    case ncclUint32: return body(static_cast<uint32_t *>(nullptr));
    case ncclInt64: return body(static_cast<int64_t *>(nullptr));
    case ncclUint64: return body(static_cast<uint64_t *>(nullptr));
    case ncclFloat16: return body(static_cast<_Float16 *>(nullptr));
    case ncclFloat32: return body(static_cast<float *>(nullptr));
    case ncclFloat64: return body(static_cast<double *>(nullptr));
    case ncclBfloat16: return body(static_cast<Bfloat16 *>(nullptr));
    default: throw Fault{CUDA_ERROR_INVALID_VALUE, text("unknown type ", type)};
  }
}

}  // namespace

size_t stand_in::element_bytes(ncclDataType_t type) {
  return with_type(type, []<class T>(T *) { return sizeof(T); });
}

void stand_in::reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<Bytes> &inputs, int last, size_t begin,
                      size_t end, void *output) {
  with_type(type, [&]<class T>(T *) { reduce_as(op, inputs, last, begin, end, static_cast<T *>(output)); });
}
