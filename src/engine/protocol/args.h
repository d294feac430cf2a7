// The arguments of the dispatch, combine and control kernels. All are plain data, passed by value.
#pragma once

#include "core/numerics.h"
#include "core/primitives.h"
#include "engine/protocol/network.h"
#include "engine/protocol/plan.h"
#include "engine/protocol/trace_counters.h"

namespace ferry {

// An operation has phases, and a launch runs one or more of them.
enum Phase : uint32_t {
  // Posts the header, and a small batch's rows. It never needs a peer to have begun the operation.
  kSend = 1,
  kCount = 2,    // Tells the host how many rows are coming.
  kReceive = 4,  // Agrees with the peers, moves the rows, and gives credit.
  kRelease = 8,  // Waits until the peers have finished reading a zero-copy input.
  kHalt = 16,    // Gives up, and tells the peers.
};

// What every launch knows of its rank and its group.
struct Context {
  int32_t op;       // FERRY_OP_*.
  uint32_t phases;  // The Phases that this launch runs.
  // The index into State::tickets of the entry that carries the Sequence to the next phase.
  int32_t ticket;
  uint32_t claim;  // The host's ticket for the operation, which marks that entry as its own.
  int32_t peer;    // This rank's number in its node.
  int32_t peers;
  int32_t rank;  // This rank's number in the group.
  int32_t ranks;
  int32_t buffers;
  bool doorbell;      // The stream waits for the neighbours' posts after the send phase.
  bool masks;         // The communicator has masks.
  bool maskable;      // This call can do without a masked rank.
  uint64_t call;      // Echoed in Report::answered, or 0 if the host is not listening.
  uint64_t identity;  // The group's random id.
  uint64_t timeout_ns;
  Report* report;
  uint64_t* waited;  // Where to add the nanoseconds spent waiting for each rank, or null.
  WindowLayout window;
  int64_t region_bytes;
  std::byte* own_segment;         // segment[peer], which spares a GPU a dependent load.
  std::byte* segment[kMaxPeers];  // Each peer's window segment.
  NetMemory net;
  TraceHandle trace;

  [[nodiscard]] FERRY_HOST_DEVICE Control& control() const {
    return *reinterpret_cast<Control*>(own_segment);
  }
  [[nodiscard]] constexpr bool internode() const { return net.map != nullptr; }
  [[nodiscard]] constexpr bool traced() const { return trace.counters != nullptr; }
  [[nodiscard]] constexpr int rank_of(int p) const { return internode() ? net.map->source[p] : p; }
};

// The caller's top-k ids and weights. Either may be missing.
struct Routing {
  const std::byte* ids;
  int64_t ids_pitch;
  const std::byte* weights;
  int64_t weights_pitch;
  bool wide_ids;  // Whether the ids are int64 and not int32.

  [[nodiscard]] FERRY_HOST_DEVICE int64_t id(int token, int slot) const {
    const std::byte* row = ids + token * ids_pitch;
    return wide_ids ? reinterpret_cast<const int64_t*>(row)[slot]
                    : reinterpret_cast<const int32_t*>(row)[slot];
  }
  [[nodiscard]] FERRY_HOST_DEVICE float weight(int token, int slot) const {
    if (weights == nullptr) return 1.0F;
    return reinterpret_cast<const float*>(weights + token * weights_pitch)[slot];
  }
};

// A combine may be given a token's ids in another order than its dispatch was. This finds the slot
// of `dispatched` that has the expert which `given` has in `slot`, or -1 if there is none. Where a
// token repeats an expert, the slots that have moved are paired in order.
FERRY_DEVICE_FN int find_moved(const Routing& given, int token, int slot, const int16_t* dispatched,
                               int topk) {
  const int64_t id = given.id(token, slot);
  int earlier = 0;
  for (int k = 0; k < slot; ++k) earlier += given.id(token, k) == id && dispatched[k] != id ? 1 : 0;
  for (int k = 0; k < topk; ++k) {
    if (dispatched[k] == id && given.id(token, k) != id && earlier-- == 0) return k;
  }
  return -1;
}

struct DispatchCall {
  Header header;
  Plan plan;
  bool reuses_plan;  // The plan is that of an earlier dispatch, so nothing is planned.
  bool verify;
  uint8_t scale_layout;  // FERRY_SCALES_*.
  bool no_drops;         // A slot whose expert has no copy is a fault, and is not dropped.
  bool low_latency;      // The host has found that the low-latency schedule may be tried.
  uint8_t missed;  // A bit for each SlowPath that this call is on, if the general schedule runs.
  int32_t quantize;
  int32_t num_experts;
  int32_t local_experts;
  int32_t default_experts_per_rank;  // These two are what holds with no placement table.
  int32_t default_local_experts;
  int32_t alignment;
  int32_t x_row_bytes;  // Of a row of x, before any quantisation.
  RowFormat format;
  Region x;
  Routing routing;
  const uint8_t* to_ranks;  // With Rules::by_mask: the mask [tokens][ranks].
  int64_t to_ranks_pitch;
  const int32_t* counts;  // With Rules::by_mask: the caller's count for each expert.
  Tiles tiles;            // Used only between nodes.
  int32_t* overflow;      // If given, an overflow of any capacity sets this, and is no fault.

  // The outputs are known only in the receive phase.
  OutputAddress output_address;
  std::byte* out_data;
  std::byte* out_scales;
  int32_t* out_counts;
  float* out_weights;
  std::byte* out_ids;

  // The most CTAs worth giving to the planning of a small batch.
  [[nodiscard]] constexpr int small_planners() const { return plan.tokens * plan.topk / 128 + 1; }
  // How many of `ctas` plan a small batch. The others push its rows, and a lone CTA does both.
  [[nodiscard]] constexpr int planners_among(int ctas) const {
    return std::clamp(plan.tokens < ctas ? ctas - plan.tokens : ctas / 16, 1, small_planners());
  }

  [[nodiscard]] constexpr int64_t cell() const {
    return cell_bytes(format.bytes, format.total_bytes() - format.bytes);
  }
  [[nodiscard]] constexpr int64_t routes_bytes(int64_t tokens) const {
    return ferry::routes_bytes(tokens, plan.topk + (verify ? 1 : 0));
  }
  [[nodiscard]] constexpr ChunkRecord record() const { return ChunkRecord::of(format, plan.topk); }

  [[nodiscard]] constexpr MessageLayout message(int64_t tokens) const {
    return {plan.bins(), int64_t{sizeof(PackedRoute)} * tokens * plan.topk,
            tokens * (verify ? 3 : 1), cell()};
  }
  // Between nodes: whether a batch fits both a message and its relay's region.
  [[nodiscard]] constexpr bool fits_message(const NetMemory& net, int64_t tokens) const {
    return routes_bytes(tokens) + tokens * cell() <= net.region_bytes &&
           message(tokens).bytes(tokens) <= net.box_bytes;
  }

  // Rows in a window's cells or in a chunk, each followed by its scales.
  [[nodiscard]] constexpr Region packed_rows(std::byte* data, int64_t pitch, int rows) const {
    return {data, pitch, data + scales_in_cell(format.bytes), pitch, format.scale_bytes, 0,
            0,    rows};
  }
  [[nodiscard]] constexpr bool swizzles() const { return scale_layout == FERRY_SCALES_SWIZZLED; }
  // Where the rows of an output lie, on this rank or another.
  [[nodiscard]] constexpr Region output(std::byte* data, std::byte* scales, int64_t rows,
                                        int64_t capacity) const {
    const int64_t size = format.scale_bytes;
    Region region{
        data, format.bytes, scales, format.scales * size, size, 0, 0, static_cast<int32_t>(rows)};
    const bool masked = plan.layout == FERRY_LAYOUT_MASKED;
    if (swizzles()) [[unlikely]] {
      region.swizzle(masked ? capacity : rows, format.scales);
    } else if (scale_layout == FERRY_SCALES_COLUMN_MAJOR) {
      region.scale_pitch = size;
      region.scale_step = round_up(masked ? capacity : rows, 4) * size;
      region.block_rows = masked ? static_cast<int32_t>(capacity) : 0;
      region.block_pitch = format.scales * region.scale_step;
    }
    return region;
  }
};

// `grouped` and `nested` say where the partial sums of a `fast` or rank-layout combine are made.
// Normally the experts' ranks and the relays make them (grouped). Between nodes, if Rules::block is
// not the nodes, the owner does (nested). Under `exact` there are none, and both are false.
struct CombineCall {
  Header header;
  Plan plan;
  bool grouped;   // One row comes back for a token from each rank, and not one for each slot.
  bool nested;    // Between nodes: all rows come back, and the owner adds them up in groups.
  bool weighted;  // Whether the rows are weighted, which they never are in the rank layout.
  bool amended;   // The caller has passed ids or weights, which override the plan's.
  bool verify;
  bool low_latency;  // The host has found that the low-latency schedule may be tried.
  // Small batches' rows all leave x in the send phase, even those that could be read in place.
  bool reads_early;
  uint8_t missed;  // As in DispatchCall.
  // Between nodes, in place of a snapshot, each half of a combine may launch the receive phase. The
  // send half's runs only if the rows must go in rounds, and the other only if that has not run.
  enum Receives : uint8_t { kAlways, kIfInRounds, kUnlessReceived } receives;
  // The launch before is a layer's GEMM. That writes only x, and lets this launch start only once
  // the rank's earlier operations have ended.
  bool follows_gemm;
  int32_t dtype;
  int32_t row_bytes;
  int32_t columns;  // Of `extra`. They follow a row in its cell, as a dispatched row's scales do.
  int32_t cells;    // How many cells a token takes in its owner's window.
  // An owner with no more tokens than this is sent its rows in the send phase.
  int32_t small_tokens;
  int32_t biases;
  struct Rows {
    std::byte* data;
    int64_t pitch;
  };
  Rows x;
  Rows bias[2];
  Rows out;
  Rows extra;
  Rows extra_out;
  // Where the send phase copies the rows that the receive phase may read, if the caller may change
  // x in between. The receive phase is then given this as its x.
  Rows snapshot;
  Routing routing;
  Tiles tiles;  // Used only between nodes.

  [[nodiscard]] constexpr int64_t cell() const {
    return cell_bytes(row_bytes, int64_t{sizeof(float)} * (columns + (verify ? 1 : 0)));
  }
  // What follows the row in a cell: its extra columns, and then its checksum.
  template <class Byte>
  [[nodiscard]] constexpr Byte* extra_in(Byte* cell) const {
    return cell + scales_in_cell(row_bytes);
  }
  [[nodiscard]] constexpr int cells_among(int peers) const {
    return grouped ? std::min(plan.topk, peers) : plan.topk;
  }
  [[nodiscard]] constexpr Tag tag(int sender, int owner, int token, int slot) const {
    return Tag::of(sender, owner, token, grouped ? 0 : slot);
  }
  // The most rows that one node returns for a token, and the most that one rank does.
  [[nodiscard]] constexpr int returns() const { return grouped ? 1 : plan.topk; }
  [[nodiscard]] constexpr int returns_of_rank() const { return grouped ? 1 : plan.width(); }

  [[nodiscard]] constexpr MessageLayout message(int64_t tokens) const {
    return {0, sizeof(int32_t), tokens * returns(), cell()};
  }

  // The physical id of a term whose expert the token was never dispatched to.
  static constexpr int kNotDispatched = -2;

  // The route of one of a token's terms, with the caller's ids and weights applied. An amended sum
  // is never grouped, so its `order` is free to say in which slot the dispatch had that expert.
  [[nodiscard]] FERRY_DEVICE_FN Route route(int token, int slot) const {
    Route route = plan.routes(token)[slot].unpacked();
    if (!amended) return route;
    const float weight = routing.weight(token, slot);
    int planned = slot;
    if (routing.ids != nullptr) {
      const int64_t id = routing.id(token, slot);
      const int dispatched = plan.experts(token)[slot];
      if (id < 0) {
        route.physical_id = -1;
      } else if (id != dispatched) [[unlikely]] {
        planned = find_moved(routing, token, slot, plan.experts(token), plan.topk);
        if (planned < 0) return {.physical_id = kNotDispatched};
        route = plan.routes(token)[planned].unpacked();
      }
    }
    route.order = planned;
    if (routing.weights != nullptr) route.weight = weight;
    return route;
  }
  // The slot under which that term's row comes back.
  [[nodiscard]] constexpr int planned_slot(const Route& route, int slot) const {
    return amended ? route.order : slot;
  }

  // Whether the rank with this header has to push any rows to their tokens' owners.
  [[nodiscard]] constexpr bool pushes(const Header& of) const {
    return of.zero_copy.offset < 0 || (grouped && plan.width() > 1);
  }
};

// An operation that moves no rows: a check, a refusal, a release or a halt.
struct ControlCall {
  Header header;
};

}  // namespace ferry
