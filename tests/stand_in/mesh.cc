#include "mesh.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <thread>
#include <utility>

using namespace stand_in;

namespace {

struct Greeting {
  int rank, ranks;
  pid_t process;
};

struct Socket {
  int descriptor;

  ~Socket() {
    if (descriptor >= 0) close(descriptor);
  }
  int release() { return std::exchange(descriptor, -1); }
};

bool transfer_all(auto transfer, int socket, void *data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(socket, static_cast<char *>(data) + done, bytes - done, MSG_NOSIGNAL);
    if (moved > 0) done += moved;
    else if (moved == 0 || errno != EINTR) return false;
  }
  return true;
}

// Binds or connects.
bool at_name(auto action, int socket, uint64_t id, int rank) {
  sockaddr_un name{AF_UNIX, {}};
  text("bucketline-stand-in-", id, "-", rank).copy(name.sun_path + 1, sizeof name.sun_path - 1);
  return action(socket, reinterpret_cast<sockaddr *>(&name), sizeof name) == 0;
}

}  // namespace

Mesh::~Mesh() {
  for (Peer &peer : peers)
    if (peer.socket >= 0) ::close(peer.socket);
}

void Mesh::open() {
  std::thread([self = shared_from_this()] {
    Lock lock(state.mutex);
    try {
      self->connect_all(lock);
    } catch (const Fault &fault) {
      record("ncclCommInitRankConfig", fault);
    }
    state.changed.notify_all();
  }).detach();
}

// Each rank calls those below it.
void Mesh::connect_all(Lock &lock) {
  Socket listener{socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  require_value(at_name(bind, listener.descriptor, id, rank) && listen(listener.descriptor, ranks()) == 0,
                "rank ", rank, " of this unique id is taken");
  for (int met = 0; met < ranks() - 1;) {
    const bool calling = met < rank;
    Socket link{calling ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)
                        : accept4(listener.descriptor, nullptr, nullptr, SOCK_CLOEXEC)};
    Greeting ours{rank, ranks(), getpid()}, theirs;
    bool greeted;
    {
      Unlocked unlocked(lock);
      greeted = link.descriptor >= 0 && (!calling || at_name(connect, link.descriptor, id, met)) &&
                transfer_all(::send, link.descriptor, &ours, sizeof ours) &&
                transfer_all(recv, link.descriptor, &theirs, sizeof theirs);
      if (!greeted) usleep(1000);
    }
    if (closed) return;
    if (!greeted) continue;
    require_value(theirs.ranks == ranks(), "ranks differ: rank ", theirs.rank, " counts ", theirs.ranks, " of them");
    adopt(theirs.rank, link.release(), theirs.process);
    ++met;
  }
  connected = true;
}

void Mesh::adopt(int peer, int socket, pid_t process) {
  peers[peer].socket = socket;
  peers[peer].process = process;
  std::thread(&Mesh::receive, shared_from_this(), peer).detach();
}

void Mesh::receive(int peer) {
  const int socket = peers[peer].socket;
  std::vector<Message> group;
  for (Message::Header header; transfer_all(recv, socket, &header, sizeof header);) {
    Message &message = group.emplace_back(header, Bytes(header.bytes));
    if (!transfer_all(recv, socket, message.payload.data(), header.bytes)) return;
    if (!header.ends_group) continue;
    Lock lock(state.mutex);
    std::move(group.begin(), group.end(), std::back_inserter(peers[peer].inbox));
    group.clear();
    state.changed.notify_all();
  }
}

void Mesh::send(Lock &lock, int peer, std::deque<Message> group) {
  if (peer == rank) {
    peers[peer].inbox = std::move(group);
    return;
  }
  Unlocked unlocked(lock);
  for (auto &[header, payload] : group) {
    header.bytes = payload.size();
    header.ends_group = &header == &group.back().header;
    if (!transfer_all(::send, peers[peer].socket, &header, sizeof header)) return;
    if (!transfer_all(::send, peers[peer].socket, payload.data(), payload.size())) return;
  }
}

void Mesh::close() {
  closed = true;
  for (Peer &peer : peers)
    if (peer.socket >= 0) shutdown(peer.socket, SHUT_RD);
  state.changed.notify_all();
}
