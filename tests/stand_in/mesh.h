// A socket from each rank of a communicator to each other. Their names are abstract, so no file is left behind.
#pragma once

#include "call.h"

namespace stand_in {

// What one call tells one peer.
struct Message {
  struct Header {
    Signature signature;
    // The communicator of the previous collective with this peer, or 0.
    uint64_t previous_communicator;
    size_t bytes;
    bool ends_group;
  } header;
  Bytes payload;
};

struct Peer {
  int socket = -1;
  pid_t process = 0;
  // A group's messages arrive here together.
  std::deque<Message> inbox;
};

struct Mesh : std::enable_shared_from_this<Mesh> {
  Mesh(uint64_t id, int rank, int ranks) : id(id), rank(rank), peers(ranks) {}
  ~Mesh();

  // Connects in the background, for as long as it takes.
  void open();
  // Stops receiving. Groups that are still queued can send.
  void close();
  // Sending to a peer that has died does nothing.
  void send(Lock &lock, int peer, std::deque<Message> group);
  int ranks() const { return peers.size(); }

  const uint64_t id;
  const int rank;
  std::vector<Peer> peers;
  bool connected = false, closed = false;

 private:
  void connect_all(Lock &lock);
  void adopt(int peer, int socket, pid_t process);
  void receive(int peer);
};

}  // namespace stand_in
