// The memory through which the ranks of one node talk. network.h has what goes between nodes.
//
// Each rank has one window segment, which all its peers map:
//
//   Control | a mailbox for each buffer | the window: a share for each buffer | the staging area
//   mailbox = Mailbox | counts [peers][kMaxBins] | Header [ranks] | node counts [ranks][node bins]
//
// A *rank* is numbered in its group, and a *peer* in its node. On one node the two are the same,
// and the last two parts of a mailbox are unused.
//
// There is one buffer more than there may be operations in flight, and operation n uses buffer n %
// buffers. A peer's entry of an array is written by that peer alone, and a rank's by its relay.
// Every flag is an *epoch*: it only rises, and nothing ever clears it.
//
// Small batches lie in the shares. Large ones go through the staging area in rounds, which need all
// the peers in one operation's receive phase at once. So one such area serves all the buffers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/protocol/route.h"
#include "engine/protocol/state.h"

namespace ferry {

// Raise this with any change to what ranks write to each other. Ranks of different versions refuse
// to form a group.
inline constexpr uint32_t kProtocolVersion = 12;

inline constexpr int64_t kCellAlignment = 128;

// Where a dispatch's output lies. It follows the header, because the counts may decide it.
struct OutputAddress {
  HeapRows data;
  int64_t scales_offset;
};

// What a rank's peers tell it in one buffer. Each comment says what it means for entry [p] to have
// reached the value n.
struct Mailbox {
  uint64_t posted[kMaxPeers];  // p's header, counts and small batch for operation n are here.
  // p is in the receive phase of operation n, so no earlier one is using a staging area on its
  // behalf. In a dispatch, its output_address is here.
  uint64_t entered[kMaxPeers];
  // p has finished operation n, so this buffer of p's may be used for n + buffers.
  uint64_t credit[kMaxPeers];
  uint64_t relayed[kMaxPeers];  // p has relayed the posts of the ranks that it carries.
  // The rank's own CTAs raise this, in a small combine between nodes. 2n: its post for operation n
  // has left without the carried ranks' rows. 2n + 1: those have left too.
  uint64_t returned;
  uint64_t neighbours_posted;  // The rank's first CTA has seen every neighbour's post for n.
  // These two hold a round_epoch. Where `close_rounds` follows, `filled` goes one past the last
  // round.
  uint64_t filled[kMaxChannels][kMaxPeers];   // That channel of p has produced the round.
  uint64_t drained[kMaxChannels][kMaxPeers];  // That channel of p has consumed the round.
  Header header[kMaxPeers];
  OutputAddress output_address[kMaxPeers];
};

// An epoch for each round of each operation, which rises with both.
constexpr uint64_t round_epoch(uint64_t sequence, int round) {
  return sequence * (kMaxTokens + 1) + round + 1;
}

struct Control {
  alignas(128) std::byte wait_queue[128];  // Where the CPU back end's threads sleep.
  alignas(128) State state;
  alignas(128) uint64_t halted[kMaxPeers];  // The last generation in which each peer halted.
  Fault halt_reason[kMaxPeers];             // Why it did.
  alignas(128) MaskGate gate;
};

struct WindowLayout {
  int32_t mailbox_stride;
  int32_t headers_offset;  // Where a mailbox's Header [ranks] begins.
  int64_t shares_offset;
  int64_t share_bytes;
  int64_t staging_offset;
  int64_t staging_bytes;

  static constexpr WindowLayout of(int ranks, int buffers, int64_t window_bytes,
                                   int64_t staging_bytes) {
    const int peers = ranks < kMaxPeers ? ranks : kMaxPeers;
    const size_t headers = sizeof(Mailbox) + sizeof(int32_t) * kMaxBins * peers;
    const size_t bytes =
        headers + sizeof(Header) * ranks + sizeof(int32_t) * (kMaxPhysicalExperts + ranks) * peers;
    WindowLayout layout{static_cast<int32_t>(round_up(static_cast<int64_t>(bytes), kCellAlignment)),
                        static_cast<int32_t>(headers), 0,
                        window_bytes / buffers / kCellAlignment * kCellAlignment};
    layout.shares_offset = layout.mailbox_offset(buffers);
    layout.staging_offset = layout.shares_offset + buffers * layout.share_bytes;
    layout.staging_bytes = staging_bytes / kCellAlignment * kCellAlignment;
    return layout;
  }
  [[nodiscard]] constexpr int32_t mailbox_offset(int buffer) const {
    return static_cast<int32_t>(sizeof(Control)) + buffer * mailbox_stride;
  }
  [[nodiscard]] constexpr int64_t segment_bytes() const { return staging_offset + staging_bytes; }
  // In a small dispatch, each source has a region of this size in every rank's share.
  [[nodiscard]] constexpr int64_t region_bytes(int ranks) const {
    return share_bytes / ranks / kCellAlignment * kCellAlignment;
  }
};

// Rounds of a large batch rotate through this many stages, so that a channel may run a round ahead.
inline constexpr int kStages = 3;
// Rounds that produce and consume at the same time consume two rounds behind, and need one more.
inline constexpr int kOverlappedStages = kStages + 1;

// A *cell* is the room for one row in a window. The row's scales follow it there.
constexpr int64_t scales_in_cell(int64_t row_bytes) { return round_up(row_bytes, 16); }
constexpr int64_t cell_bytes(int64_t row_bytes, int64_t scale_bytes) {
  const int64_t bytes = scales_in_cell(row_bytes) + scale_bytes;
  return bytes > 0 ? round_up(bytes, kCellAlignment) : kCellAlignment;
}
// A dispatched token takes its routes and one cell. A checksum takes the room of one more route.
constexpr int64_t routes_bytes(int64_t tokens, int topk) {
  return round_up(tokens * topk * int64_t{sizeof(PackedRoute)}, kCellAlignment);
}

}  // namespace ferry
