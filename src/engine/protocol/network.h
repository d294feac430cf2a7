// The memory through which a rank's kernels and its proxy thread talk, when the group spans nodes.
//
// On every other node a rank has a *relay*, which *carries* it: the relay receives the rank's
// header, counts and rows from the network, and acts for it inside that node. A rank's *neighbours*
// are its relays and the ranks that it carries. It exchanges messages with no others.
//
// For each buffer and neighbour, a rank has a ring of stages in its outbox, and another in its
// inbox. A *chunk* of rows goes from a stage of the sender's outbox to the same stage of the
// receiver's inbox. Everything else is in ProxyMemory, which is pinned host memory.
//
// The proxy shows a neighbour's messages in the order in which that neighbour's kernels queued
// them, each only after its payload has landed. So an epoch in a NetMailbox means what one in a
// Mailbox does.
#pragma once

#include <algorithm>

#include "core/row_jobs.h"
#include "core/runs.h"
#include "engine/protocol/window.h"

namespace ferry {

inline constexpr int kMaxChunks = 64;  // The most stages in a ring.
inline constexpr int kMaxRelayIndices = 4 * kMaxRanks;

// Which rank relays for which, as one rank sees it. A node may have to carry more ranks than it has
// peers, so it serves them in *waves*, in each of which a peer carries at most one rank. In wave 0
// each peer carries itself. A rank's *relay index* on this node is wave x peers + peer.
//
// A rank counts as its own last neighbour, with a ring that never leaves its device.
struct RelayMap {
  int16_t node[kMaxRanks];           // Each rank's node.
  int16_t relay_index[kMaxRanks];    // Each rank's relay index.
  int16_t source[kMaxRelayIndices];  // The rank that has each relay index, or -1.
  int16_t neighbour[kMaxRanks];      // Each neighbour's rank.
  int16_t relay[kMaxRanks];    // For each node, the neighbour that is this rank's relay there.
  int16_t carried[kMaxRanks];  // For each wave, the neighbour that this rank carries, or -1.
};

// The first message of an operation to each neighbour. Only the counts in use are sent.
struct NetPost {
  Header header;
  int32_t counts[kMaxBins];

  static constexpr int64_t bytes(int bins) { return sizeof(Header) + sizeof(int32_t) * bins; }
};

// What one neighbour has told this rank in one buffer. The proxy writes it, and kernels read it.
// Kernels write the one for the rank itself, from which the proxy sends `post`. The epochs mean
// what those of a Mailbox do, but `filled` and `drained` are by stage of the ring.
struct alignas(128) NetMailbox {
  uint64_t posted;
  uint64_t credit;
  struct Chunk {
    uint64_t epoch;
    int64_t bytes;
  } filled[kMaxChunks];
  uint64_t drained[kMaxChunks];
  NetPost post;
};

struct alignas(128) HaltNotice {
  uint64_t halted;    // The last generation in which the neighbour halted.
  Fault halt_reason;  // Why it did.
};

// What one rank tells another, apart from any payload.
struct Message {
  enum Kind : uint32_t {
    kPost,       // The payload is a NetPost.
    kChunk,      // The payload belongs at `offset` of the ring.
    kDrained,    //
    kCredit,     //
    kHalted,     // The payload is a Fault. The proxy sends this and the later kinds by itself.
    kErrorText,  // The payload is an ErrorText.
    kBarrier,    // The payload is the sender's entry in a recovery.
    kHeartbeat,  // `epoch` names the sender's last call.
    kLost,       // `epoch` is the rank that was lost.
    kHello,      // `epoch` is 1 if the sender's inbox is on the GPU.
    kWelcome,    //
    kBye,        //
    kFarewell    //
  };
  Kind kind;
  uint16_t buffer;
  uint16_t stage;
  uint64_t epoch;
  int64_t offset;
};

// A kernel's request that the proxy send a message. A post and a credit go to every neighbour.
struct alignas(64) ProxyCommand {
  Message message;
  int64_t bytes;
  int32_t neighbour;
  // For a post: the doorbell to ring once every neighbour's post has come, or -1.
  int32_t doorbell;
  uint64_t generation;  //
  uint64_t number;  // Counts from 1. It is stored last, and its release publishes the other fields.
};

struct alignas(128) Doorbells {
  // A kernel arms one with an odd value that is new for each operation. The stream then waits until
  // the proxy rings it, by storing 0.
  uint64_t silent[kTickets];
};

// Doorbells | HaltNotice [neighbours] | NetMailbox [buffers][neighbours + 1] | ProxyCommand [...]
struct ProxyMemory {
  std::byte* data;
  int32_t neighbours;
  int32_t buffers;

  // The length of the command queue. Credits bound how far kernels can get ahead of the proxy, so
  // they never wait for room: it holds a ring's chunks, their acknowledgements, a post and a
  // credit, for each buffer and one more.
  [[nodiscard]] constexpr int commands() const {
    return (buffers + 1) * (2 * kMaxChunks * neighbours + 2);
  }
  [[nodiscard]] constexpr int64_t mailboxes_offset() const {
    return sizeof(Doorbells) + sizeof(HaltNotice) * neighbours;
  }
  [[nodiscard]] constexpr int64_t commands_offset() const {
    return mailboxes_offset() + int64_t{sizeof(NetMailbox)} * buffers * (neighbours + 1);
  }
  [[nodiscard]] constexpr int64_t bytes() const {
    return round_up(commands_offset() + int64_t{sizeof(ProxyCommand)} * commands(), 4096);
  }

  [[nodiscard]] FERRY_HOST_DEVICE Doorbells& doorbells() const {
    return *reinterpret_cast<Doorbells*>(data);
  }
  [[nodiscard]] FERRY_HOST_DEVICE HaltNotice& halt_notice(int neighbour) const {
    return reinterpret_cast<HaltNotice*>(data + sizeof(Doorbells))[neighbour];
  }
  [[nodiscard]] FERRY_HOST_DEVICE NetMailbox& net_mailbox(int buffer, int neighbour) const {
    return reinterpret_cast<NetMailbox*>(data +
                                         mailboxes_offset())[buffer * (neighbours + 1) + neighbour];
  }
  [[nodiscard]] FERRY_HOST_DEVICE ProxyCommand& command(uint64_t number) const {
    return reinterpret_cast<ProxyCommand*>(data + commands_offset())[number % commands()];
  }
};

// Where a rank's network memory lies. It is all zero on one node.
struct NetMemory {
  const RelayMap* map;
  ProxyMemory proxy_memory;
  std::byte* inbox;
  std::byte* outbox;
  std::byte* own_rings;
  int64_t ring_bytes;
  int32_t node;
  int32_t nodes;
  int32_t waves;
  int32_t small_batch;
  int32_t small_channels;  // The channels that every rank has if all batches are small.

  [[nodiscard]] constexpr int neighbours() const { return proxy_memory.neighbours; }
  [[nodiscard]] constexpr int self() const { return neighbours(); }
  [[nodiscard]] constexpr std::byte* ring(std::byte* box, int buffer, int neighbour) const {
    if (neighbour == self()) return own_rings + buffer * ring_bytes;
    return box + (buffer * proxy_memory.neighbours + neighbour) * ring_bytes;
  }
};

// A rank's tokens are cut into *tiles*. A tile makes one chunk for each node, of just the rows that
// go there. The cut follows from the shape and the settings, so a rank can send before it has any
// header.
struct Tiles {
  int32_t largest;  // The most tokens in a tile.
  int32_t stages;   // The stages in a ring, at least 2.
  int64_t stage_bytes;

  // A small batch is cut finer than it must be, so that more CTAs share it.
  static constexpr int kFinest = 4;
  [[nodiscard]] constexpr int spread() const { return std::min(stages, 8); }

  [[nodiscard]] constexpr int count(int tokens) const {
    return std::max(ceil_div(tokens, largest), std::min(ceil_div(tokens, int{kFinest}), spread()));
  }
  // The longest tile of any batch of up to this many tokens.
  [[nodiscard]] constexpr int longest(int tokens) const {
    return std::min({largest, tokens, std::max(int{kFinest}, ceil_div(tokens, spread()))});
  }
  // A tile's tokens. Past the last tile, the span is empty and begins at `tokens`.
  [[nodiscard]] FERRY_HOST_DEVICE Span span(int tokens, int tile) const {
    const int tiles = count(tokens);
    return tile < tiles ? split(tokens, tiles, tile) : Span{tokens, 0};
  }
  // How many tiles a sender runs ahead of its receiver. The rest of the ring waits for credit.
  [[nodiscard]] constexpr int lead() const { return stages / 2; }
};

// A dispatched token, in a chunk: row | scales | PackedRoute [topk] | Trailer
struct ChunkRecord {
  struct alignas(16) Trailer {
    int32_t token;  // The token's index in its tile.
    uint32_t checksum;
    uint32_t routes_checksum;
  };
  int64_t routes_offset;
  int64_t trailer_offset;
  int64_t bytes;

  static constexpr ChunkRecord of(const RowFormat& format, int topk) {
    const int64_t routes =
        round_up(scales_in_cell(format.bytes) + format.total_bytes() - format.bytes, 16);
    const int64_t trailer = routes + int64_t{sizeof(PackedRoute)} * topk;
    return {routes, trailer, round_up(trailer + sizeof(Trailer), kCellAlignment)};
  }
  [[nodiscard]] FERRY_HOST_DEVICE PackedRoute* routes(std::byte* chunk, int row) const {
    return reinterpret_cast<PackedRoute*>(chunk + row * bytes + routes_offset);
  }
  [[nodiscard]] FERRY_HOST_DEVICE Trailer& trailer(std::byte* chunk, int row) const {
    return *reinterpret_cast<Trailer*>(chunk + row * bytes + trailer_offset);
  }
};

// In a combine, a peer lists for a relay the rows that it has for the rank which that relay
// carries.
struct alignas(16) RowListEntry {
  int32_t token;  // The token's index in its tile, or -1 for no row.
  int32_t slot;
  int32_t row;  // The row of the peer's input, or -1 if the peer has pushed it to the token's cell.
  float weight;
};
constexpr int64_t row_list_bytes(int peers, int returns) {
  return round_up(int64_t{sizeof(RowListEntry)} * peers * returns, kCellAlignment);
}

}  // namespace ferry
