// The memory through which a rank's kernels and its proxy thread talk, when the group spans nodes.
//
// On every other node a rank has a *relay*, which *carries* it: the relay receives the rank's
// header, counts and rows from the network, and acts for it inside that node. A rank's *neighbours*
// are its relays and the ranks that it carries. It exchanges messages with no others.
//
// For each neighbour and buffer, a rank has a *box* in its outbox, and another in its inbox.
// Whatever it sends goes from its outbox to the same offset of the receiver's box:
//
//   small batch   NetPost | MessageLayout's tables and rows, all in one message
//   large batch   NetPost | a ring of stages, each of which carries a *chunk* of rows at a time
//
// The epochs and the commands are in ProxyMemory, which is pinned host memory.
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
// A rank counts as its own last neighbour, with a box that never leaves its device.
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
  int64_t has_rows;  // Combine: the relay's rows are in this message, and its node's ranks agree.
  int32_t counts[kMaxBins];

  static constexpr int64_t bytes(int bins) {
    return round_up(static_cast<int64_t>(offsetof(NetPost, counts) + sizeof(int32_t) * bins),
                    kCellAlignment);
  }
};
inline constexpr int64_t kRingOffset = NetPost::bytes(kMaxBins);

// Where the parts of a small batch's message lie in its box. It has cells only for the rows that it
// carries, in any order, and a table says which cell each row has.
//
//   dispatch   PackedRoute [tokens][topk] | cell of [tokens]          | cells
//   combine    whether the node agrees    | cell of [tokens][returns] | cells
//
// A verified dispatch's table goes on with the checksums of the rows, and then of the routes.
struct MessageLayout {
  int64_t head_offset;
  int64_t table_offset;
  int64_t cells_offset;
  int64_t cell_bytes;

  constexpr MessageLayout(int bins, int64_t head_bytes, int64_t entries, int64_t cell_bytes)
      : head_offset(NetPost::bytes(bins)),
        table_offset(head_offset + head_bytes),
        cells_offset(round_up(table_offset + int64_t{sizeof(int32_t)} * entries, kCellAlignment)),
        cell_bytes(cell_bytes) {}

  [[nodiscard]] constexpr int64_t bytes(int64_t rows) const {
    return cells_offset + rows * cell_bytes;
  }
  template <class T>
  [[nodiscard]] FERRY_HOST_DEVICE T* head(std::byte* box) const {
    return reinterpret_cast<T*>(box + head_offset);
  }
  [[nodiscard]] FERRY_HOST_DEVICE int32_t* table(std::byte* box) const {
    return reinterpret_cast<int32_t*>(box + table_offset);
  }
};

// What one neighbour has told this rank in one buffer. The proxy writes it, and kernels read it.
// Kernels write the one for the rank itself. The epochs mean what those of a Mailbox do, but
// `filled` and `drained` are by stage of the ring.
struct alignas(128) NetMailbox {
  uint64_t posted;
  uint64_t credit;
  struct Chunk {
    uint64_t epoch;
    int64_t bytes;
  } filled[kMaxChunks];
  uint64_t drained[kMaxChunks];
  int64_t post_bytes;  // This goes the other way: the length of this rank's post to the neighbour.
};

struct alignas(128) HaltNotice {
  uint64_t halted;    // The last generation in which the neighbour halted.
  Fault halt_reason;  // Why it did.
};

// What one rank tells another, apart from any payload.
struct Message {
  enum Kind : uint32_t {
    kPost,       // The payload starts with a NetPost. `offset` is as `epoch` of a kCredit, or 0.
    kChunk,      // The payload belongs at `offset` of the box.
    kRows,       // A chunk that is the rest of a small combine's message, after its post.
    kDrained,    //
    kCredit,     //
    kHalted,     // The payload is a Fault. The proxy sends this and the later kinds by itself.
    kErrorText,  // The payload is an ErrorText.
    kBarrier,    // The payload is the sender's entry in a recovery.
    kSleepStep,  // `epoch` is a SleepStep.
    kHeartbeat,  // `epoch` names the sender's last call.
    kLost,       // `epoch` is the rank that was lost.
    kMasks,    // The payload is the sender's MaskView, without the records that it has no rank for.
    kHello,    // `epoch` is 1 if the sender's inbox is on the GPU. The payload is its key.
    kWelcome,  //
    kBye,      //
    kFarewell  //
  };
  Kind kind;
  uint16_t buffer;
  uint16_t stage;
  uint64_t epoch;
  int64_t offset;

  // A large batch's chunks are fetched, since a rendezvous costs nothing while others are moving.
  [[nodiscard]] constexpr bool may_be_put() const { return kind == kPost || kind == kRows; }
};

// A kernel's request that the proxy send a message. A post and a credit go to every neighbour.
struct alignas(64) ProxyCommand {
  Message message;
  int64_t bytes;
  int32_t neighbour;
  // For a post: the doorbell to ring once every neighbour's post has come, or -1.
  int32_t doorbell;
  uint64_t generation;  //
  uint64_t term;        // The rank's own, as in MaskRecord.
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
  std::byte* own_boxes;
  int64_t box_bytes;
  int64_t region_bytes;  // A relay's share has this much for each wave's small batch.
  int32_t node;
  int32_t nodes;
  int32_t waves;
  int32_t most_waves;  // Of any node.
  int32_t most_peers;

  [[nodiscard]] constexpr int neighbours() const { return proxy_memory.neighbours; }
  [[nodiscard]] constexpr int self() const { return neighbours(); }
  // `boxes` is the inbox or the outbox. One neighbour's boxes lie together.
  [[nodiscard]] constexpr std::byte* box(std::byte* boxes, int buffer, int neighbour) const {
    if (neighbour == self()) return own_boxes + buffer * box_bytes;
    return boxes + (neighbour * proxy_memory.buffers + buffer) * box_bytes;
  }
};

// A rank's tokens are cut into *tiles*. A tile makes one chunk for each node, of just the rows that
// go there. The cut follows from the shape and the settings, so a rank can send before it has any
// header.
struct Tiles {
  int32_t largest;  // The most tokens in a tile.
  int32_t stages;   // The stages in a ring, at least 2.
  int64_t stage_bytes;

  // A short batch is cut finer than it must be, so that more CTAs share it.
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

// The same in a small combine, where the list is a table in the relay's share with a place for
// every term that there could be. Only the entries in use are written.
struct alignas(16) TermEntry {
  uint64_t tag;  // Marks the entry as this operation's, and names the peer.
  int32_t row;   // The row of the peer's input, or ~cell if the peer has put it in its own share.
  float weight;

  // The group's identity is random, so that no bytes of an earlier operation's pass for a tag.
  static constexpr uint64_t first_tag(uint64_t identity, uint64_t sequence) {
    return identity + sequence * kMaxPeers;
  }
};

}  // namespace ferry
