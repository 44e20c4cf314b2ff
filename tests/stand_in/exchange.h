// Carries out a group of NCCL calls on its stream. Every call meets its counterpart, and is compared with it.
#pragma once

#include "mesh.h"

namespace stand_in {

// A call outside ncclGroupStart and ncclGroupEnd is a group of one.
struct Group {
  CUstream stream = nullptr;
  std::vector<Call> calls;
  // For each peer: see Message::Header.
  std::vector<uint64_t> previous_communicators;
};

// Returns when all peers have answered, or with garbage in the outputs when the mesh is closed.
void exchange(Lock &lock, const Operation &operation, Mesh &mesh, const Group &group);

}  // namespace stand_in
