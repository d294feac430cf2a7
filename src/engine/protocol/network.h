// What a rank's kernels and its proxy write to each other, when the group spans nodes.
//
// On every other node a rank has a *relay*, which *carries* it: it takes the rank's header, counts
// and rows from the link, and acts for it there. A rank's *neighbours* are its relays and the ranks
// that it carries, and it exchanges messages with no others.
//
// For each slot and neighbour, a rank has a ring of stages in its outbox, and one in its inbox. A
// *chunk* goes from a stage of the one to the same stage of the neighbour's other. Everything else
// is on the board, in pinned host memory.
//
// The proxy shows a neighbour's messages in the order in which they were ordered, each only after
// its payload has landed. So an epoch on the board means what one in a mailbox does.
#pragma once

#include <algorithm>

#include "core/runs.h"
#include "engine/protocol/window.h"

namespace ferry {

inline constexpr int kMaxChunks = 64;  // In a ring.
inline constexpr int kMaxSeats = 4 * kMaxRanks;

// Who is where, as one rank sees it. A node serves the group in *waves*, in each of which a peer
// carries at most one rank. In wave 0 each carries itself. A *seat* is wave x peers + peer.
//
// A rank counts as its own last neighbour, with a ring that never leaves its device.
struct Map {
  int16_t node[kMaxRanks];       // By rank.
  int16_t seat[kMaxRanks];       // By rank.
  int16_t source[kMaxSeats];     // By seat: the rank that is carried there, or -1.
  int16_t neighbour[kMaxRanks];  // Each neighbour's rank.
  int16_t relay[kMaxRanks];      // By node: a neighbour.
  int16_t carried[kMaxRanks];    // By wave: a neighbour, or -1.
};

// What opens an operation, on the link. Only the counts in use are sent.
struct Manifest {
  Header header;
  int32_t counts[kMaxBins];

  static constexpr int64_t bytes(int bins) { return sizeof(Header) + sizeof(int32_t) * bins; }
};

// What one neighbour has said in one slot. The epochs are those of a Mailbox.
struct alignas(128) Pigeonhole {
  uint64_t posted;
  uint64_t credit;
  struct Chunk {
    uint64_t epoch;
    int64_t bytes;
  } filled[kMaxChunks];
  uint64_t drained[kMaxChunks];
  Manifest manifest;
};

struct alignas(128) Notice {
  uint64_t halted;   // g: the neighbour gave up in generation g,
  Fault last_words;  // for this reason.
};

// What one rank tells another, apart from any payload.
struct Message {
  enum Kind : uint32_t {
    kPost,     // With a Manifest.
    kChunk,    // With the bytes at `offset` of the ring.
    kDrained,  //
    kCredit,   //
    kHalted,   // With a Fault. The proxy sends this and the rest by itself.
    kNote,     // With a Note.
    kMeeting,  // With an Attendance.
    kPulse,    // `epoch` is its last call.
    kLost,     // `epoch` is the rank.
    kHello,    // `epoch` is 1 if its inbox is on the GPU.
    kWelcome,  //
    kBye,      //
    kFarewell  //
  };
  Kind kind;
  uint16_t slot;
  uint16_t stage;
  uint64_t epoch;
  int64_t offset;
};

// From a kernel to the proxy. A post and a credit go to every neighbour.
struct alignas(64) Order {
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

// Doorbells | Notice [neighbours] | Pigeonhole [slots][neighbours + 1] | Order [orders]
struct Board {
  std::byte* data;
  int32_t neighbours;
  int32_t slots;

  // Credits bound how far kernels can get without the proxy, so they never wait for room here: a
  // ring's chunks and their acknowledgements, a post and a credit, for each slot and one more.
  [[nodiscard]] constexpr int orders() const {
    return (slots + 1) * (2 * kMaxChunks * neighbours + 2);
  }
  [[nodiscard]] constexpr int64_t holes_offset() const {
    return sizeof(Doorbells) + sizeof(Notice) * neighbours;
  }
  [[nodiscard]] constexpr int64_t orders_offset() const {
    return holes_offset() + int64_t{sizeof(Pigeonhole)} * slots * (neighbours + 1);
  }
  [[nodiscard]] constexpr int64_t bytes() const {
    return round_up(orders_offset() + int64_t{sizeof(Order)} * orders(), 4096);
  }

  [[nodiscard]] FERRY_ANYWHERE Doorbells& doorbells() const {
    return *reinterpret_cast<Doorbells*>(data);
  }
  [[nodiscard]] FERRY_ANYWHERE Notice& notice(int neighbour) const {
    return reinterpret_cast<Notice*>(data + sizeof(Doorbells))[neighbour];
  }
  [[nodiscard]] FERRY_ANYWHERE Pigeonhole& hole(int slot, int neighbour) const {
    return reinterpret_cast<Pigeonhole*>(data +
                                         holes_offset())[slot * (neighbours + 1) + neighbour];
  }
  [[nodiscard]] FERRY_ANYWHERE Order& order(uint64_t number) const {
    return reinterpret_cast<Order*>(data + orders_offset())[number % orders()];
  }
};

// How a rank gets beyond its node. All zero on one node.
struct Reach {
  const Map* map;
  Board board;
  std::byte* inbox;
  std::byte* outbox;
  std::byte* own_rings;
  int64_t ring_bytes;
  int32_t node;
  int32_t nodes;
  int32_t waves;
  int32_t small_batch;
  int32_t small_lanes;  // That every rank has, if all batches are small.

  [[nodiscard]] constexpr int self() const { return board.neighbours; }
  [[nodiscard]] constexpr std::byte* ring(std::byte* box, int slot, int neighbour) const {
    if (neighbour == self()) return own_rings + slot * ring_bytes;
    return box + (slot * board.neighbours + neighbour) * ring_bytes;
  }
};

// A rank's tokens are cut into tiles. A tile makes one chunk for each node, of just the rows that
// concern it. The cut follows from the shape and the settings, so no header is needed to know it.
struct Tiles {
  int32_t largest;  // In tokens.
  int32_t stages;   // In a ring. At least 2.
  int64_t stage_bytes;

  // A small batch is cut finer than it must be, so that more teams share it.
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
  [[nodiscard]] FERRY_ANYWHERE Span span(int tokens, int tile) const {
    const int tiles = count(tokens);
    return tile < tiles ? share(tokens, tiles, tile) : Span{tokens, 0};
  }
  // How many tiles a sender runs ahead of its receiver. The rest of the ring waits for credit.
  [[nodiscard]] constexpr int lead() const { return stages / 2; }
};

// A dispatched token, in a chunk: row | scales | PackedRoute [topk] | Label
struct Record {
  struct alignas(16) Label {
    int32_t token;  // In its tile.
    uint32_t seal;
    uint32_t routes_seal;
  };
  int64_t routes_offset;
  int64_t label_offset;
  int64_t bytes;

  static constexpr Record of(const RowFormat& format, int topk) {
    const int64_t routes =
        round_up(scales_in_cell(format.bytes) + format.total_bytes() - format.bytes, 16);
    const int64_t label = routes + int64_t{sizeof(PackedRoute)} * topk;
    return {routes, label, round_up(label + sizeof(Label), kCellAlignment)};
  }
  [[nodiscard]] FERRY_ANYWHERE PackedRoute* routes(std::byte* chunk, int row) const {
    return reinterpret_cast<PackedRoute*>(chunk + row * bytes + routes_offset);
  }
  [[nodiscard]] FERRY_ANYWHERE Label& label(std::byte* chunk, int row) const {
    return *reinterpret_cast<Label*>(chunk + row * bytes + label_offset);
  }
};

// In a combine, tells a relay of one row that a peer has for a token of the rank that it carries.
struct alignas(16) Piece {
  int32_t token;  // In its tile, or -1 for no row.
  int32_t slot;
  int32_t row;  // Of the peer's input, or -1 if it is in the token's cell.
  float weight;
};
constexpr int64_t pieces_bytes(int peers, int returns) {
  return round_up(int64_t{sizeof(Piece)} * peers * returns, kCellAlignment);
}

}  // namespace ferry
