// NCCL's arithmetic.
#pragma once

#include "call.h"

namespace stand_in {

size_t element_bytes(ncclDataType_t type);

// Reduces the elements from `begin` to `end` as a ring does that ends at rank `last`, rounding at every rank.
void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<Bytes> &inputs, int last, size_t begin, size_t end,
            void *output);

}  // namespace stand_in
