#include "call.h"

#include "reduction.h"

using namespace stand_in;

const char *Signature::name() const {
  constexpr const char *NAMES[] = {"ncclAllReduce",     "ncclReduce", "ncclBroadcast", "ncclAllGather",
                                   "ncclReduceScatter", "ncclSend",   "ncclRecv"};
  return NAMES[int(kind)];
}

std::ostream &stand_in::operator<<(std::ostream &out, const Signature &call) {
  return out << call.name() << "(count " << call.count << ", type " << call.type << ", op " << call.op
             << (call.is_collective() ? ", root " : ", peer ") << call.root << ")";
}

Call::Call(Signature signature, const void *source, void *target, int rank, int ranks)
    : signature(signature), rank(rank), ranks(ranks) {
  const auto [kind, count, type, op, root] = signature;
  require_value(unsigned(op) < ncclNumOps, "unknown op ", op);
  require_value(root >= 0 && root < ranks, "there is no rank ", root);
  const size_t width = element_bytes(type), bytes = count * width;
  if (kind != Kind::recv && (kind != Kind::broadcast || rank == root))
    input = Range(source, kind == Kind::reduce_scatter ? bytes * ranks : bytes);
  if (kind != Kind::send && (kind != Kind::reduce || rank == root))
    output = Range(target, kind == Kind::all_gather ? bytes * ranks : bytes);
  require_value(input.begin % width == 0 && output.begin % width == 0, "a buffer is misaligned for its type");
  const bool in_place = input.begin + (kind == Kind::reduce_scatter ? rank * bytes : 0) ==
                        output.begin + (kind == Kind::all_gather ? rank * bytes : 0);
  require_value(in_place || !input.overlaps(output), "the buffers overlap, and not as an in-place call's do");
}

Signature Call::counterpart() const {
  if (signature.is_collective()) return signature;
  return {signature.kind == Kind::send ? Kind::recv : Kind::send, signature.count, signature.type, signature.op, rank};
}

Range Call::input_for(int peer) const {
  if (signature.kind == Kind::reduce && peer != signature.root) return {};
  if (signature.kind != Kind::reduce_scatter) return input;
  const size_t share = input.size() / ranks;
  return {input.begin + peer * share, share};
}

void Call::write_output(const std::vector<Bytes> &inputs) const {
  if (output.size() == 0) return;
  const auto [kind, count, type, op, root] = signature;
  if (kind == Kind::all_reduce) {
    for (int chunk = 0; chunk < ranks; ++chunk)
      reduce(type, op, inputs, chunk, count * chunk / ranks, count * (chunk + 1) / ranks, output.data());
  } else if (kind == Kind::reduce || kind == Kind::reduce_scatter) {
    reduce(type, op, inputs, rank, 0, count, output.data());
  } else {
    char *at = output.data();
    for (const Bytes &bytes : inputs) at = std::copy(bytes.begin(), bytes.end(), at);
  }
}
