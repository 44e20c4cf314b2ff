#include "exchange.h"

#include <algorithm>

using namespace stand_in;

namespace {

// A finite number in every type, so that nothing gives an aborted collective away.
constexpr char PLAUSIBLE_GARBAGE = 0x3c;

struct Awaited {
  const Call *call;
  Bytes *payload;
};

// Takes from a peer's inbox what the group still awaits. Collectives, sends and receives each keep their order.
void match(Mesh &mesh, const Group &group, int peer, std::vector<Awaited> &awaited) {
  auto &inbox = mesh.peers[peer].inbox;
  auto require_agreement = [&](bool agree, const Call &ours, const Message &theirs) {
    require_value(agree, "ranks differ: rank ", mesh.rank, " calls ", ours.signature, " where rank ", peer, " calls ",
                  theirs.header.signature);
  };
  std::erase_if(awaited, [&](const Awaited &each) {
    const Signature expected = each.call->counterpart();
    auto found = std::ranges::find_if(inbox, [&](const Message &message) {
      const Signature &theirs = message.header.signature;
      return expected.is_collective() ? theirs.is_collective() : theirs.kind == expected.kind;
    });
    if (found == inbox.end()) return false;
    require_agreement(found->header.signature == expected, *each.call, *found);
    const uint64_t ours = group.previous_communicators[peer], theirs = found->header.previous_communicator;
    require_value(!expected.is_collective() || !ours || !theirs || ours == theirs, "ranks differ: ranks ", mesh.rank,
                  " and ", peer, " use their communicators in different orders, which can deadlock a GPU");
    *each.payload = std::move(found->payload);
    inbox.erase(found);
    return true;
  });
  // Each would wait for the other's next group.
  if (!awaited.empty() && !inbox.empty()) require_agreement(false, *awaited[0].call, inbox[0]);
}

}  // namespace

void stand_in::exchange(Lock &lock, const Operation &operation, Mesh &mesh, const Group &group) {
  auto check_buffers = [&] {
    for (const Call &call : group.calls) {
      check_access(operation, call.input, Access::read);
      check_access(operation, call.output, Access::write);
    }
  };
  check_buffers();
  std::vector inputs(group.calls.size(), std::vector<Bytes>(mesh.ranks()));
  std::vector<std::vector<Awaited>> awaited(mesh.ranks());
  for (int peer = 0; peer < mesh.ranks(); ++peer) {
    std::deque<Message> messages;
    for (size_t index = 0; index < group.calls.size(); ++index) {
      const Call &call = group.calls[index];
      if (!call.involves(peer)) continue;
      const Range input = call.input_for(peer);
      // As NCCL's may, an aborted kernel passes stale data on.
      messages.push_back({{call.signature, group.previous_communicators[peer], 0, false},
                          mesh.closed ? Bytes(input.size(), PLAUSIBLE_GARBAGE)
                                      : Bytes(input.data(), input.data() + input.size())});
      awaited[peer].push_back({&call, &inputs[index][peer]});
    }
    mesh.send(lock, peer, std::move(messages));
  }
  state.changed.wait(lock, [&] {
    if (mesh.closed || faulted()) return true;
    for (int peer = 0; peer < mesh.ranks(); ++peer) match(mesh, group, peer, awaited[peer]);
    return std::ranges::all_of(awaited, [](auto &each) { return each.empty(); });
  });
  if (faulted()) return;
  // Again, since a tensor may have been unmapped during the wait.
  check_buffers();
  const bool aborted = mesh.closed;
  Unlocked unlocked(lock);
  for (size_t index = 0; index < group.calls.size(); ++index) {
    const Call &call = group.calls[index];
    if (aborted) std::fill_n(call.output.data(), call.output.size(), PLAUSIBLE_GARBAGE);
    else call.write_output(inputs[index]);
  }
}
