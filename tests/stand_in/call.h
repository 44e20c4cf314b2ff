// One NCCL call: what it reads, what it sends to each rank, and what it makes of their answers.
#pragma once

#include "memory.h"

namespace stand_in {

enum class Kind { all_reduce, reduce, broadcast, all_gather, reduce_scatter, send, recv };

// What the ranks must agree on. `root` is the peer of a send or a receive.
struct Signature {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int root;

  bool operator==(const Signature &) const = default;
  bool is_collective() const { return kind != Kind::send && kind != Kind::recv; }
  const char *name() const;
};
std::ostream &operator<<(std::ostream &out, const Signature &signature);

using Bytes = std::vector<char>;

struct Call {
  // Checks the arguments.
  Call(Signature signature, const void *source, void *target, int rank, int ranks);

  bool involves(int peer) const { return signature.is_collective() || peer == signature.root; }
  // The call that a peer must make.
  Signature counterpart() const;
  Range input_for(int peer) const;
  // Takes each rank's `input_for` this one.
  void write_output(const std::vector<Bytes> &inputs) const;

  Signature signature;
  int rank, ranks;
  // Empty where this rank has none.
  Range input, output;
};

}  // namespace stand_in
