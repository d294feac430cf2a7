// What a rank's kernels and its proxy write to each other, when the group spans nodes.
//
// On every other node a rank has a *relay*, which *carries* it: it takes the rank's header, counts
// and rows from the link, and acts for it there. A rank's *neighbours* are its relays and the ranks
// that it carries, and it exchanges messages with no others.
//
// For each buffer and neighbour, a rank has a ring of stages in its outbox, and one in its inbox. A
// *chunk* goes from a stage of the one to the same stage of the neighbour's other. Everything else
// is on the board, in pinned host memory.
//
// The proxy shows a neighbour's messages in the order in which they were ordered, each only after
// its payload has landed. So an epoch on the board means what one in a mailbox does.
#pragma once

#include <algorithm>

#include "core/row_jobs.h"
#include "core/runs.h"
#include "engine/protocol/window.h"

namespace ferry {

inline constexpr int kMaxChunks = 64;  // In a ring.
inline constexpr int kMaxRelayIndices = 4 * kMaxRanks;

// Who is where, as one rank sees it. A node serves the group in *waves*, in each of which a peer
// carries at most one rank. In wave 0 each carries itself. A *seat* is wave x peers + peer.
//
// A rank counts as its own last neighbour, with a ring that never leaves its device.
struct RelayMap {
  int16_t node[kMaxRanks];           // By rank.
  int16_t relay_index[kMaxRanks];    // By rank.
  int16_t source[kMaxRelayIndices];  // By seat: the rank that is carried there, or -1.
  int16_t neighbour[kMaxRanks];      // Each neighbour's rank.
  int16_t relay[kMaxRanks];          // By node: a neighbour.
  int16_t carried[kMaxRanks];        // By wave: a neighbour, or -1.
};

// What opens an operation, on the link. Only the counts in use are sent.
struct NetPost {
  Header header;
  int32_t counts[kMaxBins];

  static constexpr int64_t bytes(int bins) { return sizeof(Header) + sizeof(int32_t) * bins; }
};

// What one neighbour has said in one buffer. The epochs are those of a Mailbox.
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
  uint64_t halted;    // g: the neighbour gave up in generation g,
  Fault halt_reason;  // for this reason.
};

// What one rank tells another, apart from any payload.
struct Message {
  enum Kind : uint32_t {
    kPost,       // With a NetPost.
    kChunk,      // With the bytes at `offset` of the ring.
    kDrained,    //
    kCredit,     //
    kHalted,     // With a Fault. The proxy sends this and the rest by itself.
    kErrorText,  // With a Note.
    kMeeting,    // With an Attendance.
    kHeartbeat,  // `epoch` is its last call.
    kLost,       // `epoch` is the rank.
    kHello,      // `epoch` is 1 if its inbox is on the GPU.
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

// From a kernel to the proxy. A post and a credit go to every neighbour.
struct alignas(64) ProxyCommand {
  Message message;
  int64_t bytes;
  int32_t neighbour;
  int32_t doorbell;     // Of a post: the one to ring when every neighbour's has come, or -1.
  uint64_t generation;  //
  uint64_t number;      // From 1. Releases the rest.
};

struct alignas(128) Doorbells {
  uint64_t silent[kTickets];  // Odd, and new for each operation. A stream waits for 0.
};

// Doorbells | HaltNotice [neighbours] | NetMailbox [buffers][neighbours + 1] | Order [orders]
struct ProxyMemory {
  std::byte* data;
  int32_t neighbours;
  int32_t buffers;

  // Credits bound how far kernels can get without the proxy, so they never wait for room here: a
  // ring's chunks and their acknowledgements, a post and a credit, for each buffer and one more.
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

// How a rank gets beyond its node. All zero on one node.
struct NetHandle {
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
  int32_t small_channels;  // That every rank has, if all batches are small.

  [[nodiscard]] constexpr int neighbours() const { return proxy_memory.neighbours; }
  [[nodiscard]] constexpr int self() const { return neighbours(); }
  [[nodiscard]] constexpr std::byte* ring(std::byte* box, int buffer, int neighbour) const {
    if (neighbour == self()) return own_rings + buffer * ring_bytes;
    return box + (buffer * proxy_memory.neighbours + neighbour) * ring_bytes;
  }
};

// A rank's tokens are cut into tiles. A tile makes one chunk for each node, of just the rows that
// concern it. The cut follows from the shape and the settings, so no header is needed to know it.
struct Tiles {
  int32_t largest;  // In tokens.
  int32_t stages;   // In a ring. At least 2.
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
  // Past the last tile it is empty, and begins at the end.
  [[nodiscard]] FERRY_HOST_DEVICE Span span(int tokens, int tile) const {
    const int tiles = count(tokens);
    return tile < tiles ? share(tokens, tiles, tile) : Span{tokens, 0};
  }
  // How many tiles a sender runs ahead of its receiver. The rest of the ring waits for credit.
  [[nodiscard]] constexpr int lead() const { return stages / 2; }
};

// A dispatched token, in a chunk: row | scales | PackedRoute [topk] | Trailer
struct ChunkRecord {
  struct alignas(16) Trailer {
    int32_t token;  // In its tile.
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

// In a combine, tells a relay of one row that a peer has for a token of the rank that it carries.
struct alignas(16) RowListEntry {
  int32_t token;  // In its tile, or -1 for no row.
  int32_t slot;
  int32_t row;  // Of the peer's input, or -1 if it is in the token's cell.
  float weight;
};
constexpr int64_t row_list_bytes(int peers, int returns) {
  return round_up(int64_t{sizeof(RowListEntry)} * peers * returns, kCellAlignment);
}

}  // namespace ferry
