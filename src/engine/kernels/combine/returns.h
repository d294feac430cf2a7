// What both of the combine's schedules between nodes share: how an expert's rank offers a row to
// the relay, and how a token's owner turns what the relays return into the terms of its sum.
#pragma once

#include "engine/kernels/combine/reduce.h"
#include "engine/kernels/sync/chunks.h"

namespace ferry {

template <class Cta>
class Returns : CombineBase {
 public:
  FERRY_DEVICE_FN Returns(const InternodeOperation<Cta>& op, const CombineBase& base,
                          ChunkScratch& chunk)
      : CombineBase(base), op_(op), chunk_(chunk) {}

  // ---- The experts' side ----

  // One of an arrival's rows, as the relay is to know it.
  struct Offer {
    int slot;
    float weight;
    bool in_place;  // The relay reads the row where it lies and weights it, and not this rank.
  };
  [[nodiscard]] FERRY_DEVICE_FN Offer offer(Arrival arrival, LocalSlot local_slot,
                                            bool readable) const {
    // Unless the sum is grouped, each row goes alone and as it is: its owner weights it.
    return {call_.grouped && plan_.rules.by_last_slot ? arrival.last : local_slot.slot,
            call_.grouped && call_.weighted ? local_slot.weight : 1.0F,
            readable && (!call_.grouped || arrival.local_slots == 1)};
  }

  // ---- The relay's side ----

  // How many places a token has among a relay's terms, and the one that an offer takes.
  [[nodiscard]] FERRY_DEVICE_FN int places() const {
    return by_peer() ? context_.peers : plan_.topk;
  }
  [[nodiscard]] FERRY_DEVICE_FN int place(int peer, int slot) const {
    return by_peer() ? peer : slot;
  }
  [[nodiscard]] FERRY_DEVICE_FN int fanin() const { return call_.grouped ? places() : 1; }

  FERRY_DEVICE_FN void find_inputs(const Header* headers) const {
    constexpr FirstWarp kInputWarps{14};
    op_.cta.for_each_on(kInputWarps, context_.peers, [&](int p) {
      fixed_.inputs[p] = find_input(op_, call_, p, headers[p].zero_copy, op_.state().heap[p]);
    });
  }

  // The term for a row of peer p's input. Rows of no bytes have no address, and get `anywhere`.
  FERRY_DEVICE_FN Term in_place(int p, int row, float weight, const std::byte* anywhere) const {
    const auto [input, rows] = fixed_.inputs[p];
    if (call_.row_bytes == 0) return {anywhere, 1.0F, Term::kOuter};
    if (input.data == nullptr || row >= rows) {
      op_.blame(p, row, rows);
      return {};
    }
    if (p != me_) op_.cta.add(&op_.scratch.moved[1][p], 1);
    // A weighted row is that rank's whole partial sum, and is rounded as one. With a weight of 1,
    // rounding would change nothing.
    return {input.data + row * input.pitch, weight, weight == 1.0F ? Term::kOuter : Term::kClose};
  }

  // ---- The owner's side ----

  // The term for one of a token's slots, which start at index `first` of what Chunks::find_nodes
  // has found. row_at(node, slot) gives the row that a node has returned for the slot.
  template <class RowAt>
  FERRY_DEVICE_FN TaggedEntry added_entry(int token, int first, int slot, RowAt row_at) const {
    TaggedEntry entry{{}, slot, nullptr};
    Route route{};
    if (call_.grouped) {
      entry.position = position_of_node(chunk_.nodes + first, slot);
    } else {
      route = call_.route(token, slot);
      if (call_.nested) entry.position = route.order;
    }
    require_dispatched(op_, call_, route, token, slot);
    if (route.physical_id < 0) return entry;
    slot = call_.planned_slot(route, slot);
    const int node = chunk_.keys[first + slot];
    if (node < 0) return entry;
    entry.term = {row_at(node, slot), call_.weighted && !call_.grouped ? route.weight : 1.0F,
                  Term::kOuter};
    if (call_.nested) {
      entry.term.role = plan_.by_rank()
                            ? role_in_block(plan_, token, plan_.rank_of(route.physical_id))
                            : role_in_rank(route);
    }
    if (call_.verify) {
      entry.tag =
          call_.tag(op_.net.map->neighbour[op_.map.relay[node]], context_.rank, token, slot);
    }
    return entry;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN bool by_peer() const {
    return call_.grouped && !plan_.rules.by_last_slot;
  }

  // The position of a slot's term in a grouped sum. A node's partial sum is the term of the token's
  // first slot there, and its other slots only fill the list.
  [[nodiscard]] FERRY_DEVICE_FN int position_of_node(const int16_t* nodes, int slot) const {
    int order = 0;  // By node, then by slot.
    int first = slot;
    int last = slot;
    for (int k = 0; k < plan_.topk; ++k) {
      order += nodes[k] < nodes[slot] || (nodes[k] == nodes[slot] && k < slot) ? 1 : 0;
      if (nodes[k] != nodes[slot]) continue;
      first = std::min(first, k);
      last = std::max(last, k);
    }
    if (!plan_.rules.by_last_slot) return order;
    // Nodes are to be added in the order of their highest slots, so a node's term trades positions
    // with its last slot.
    if (slot == first) return last;
    return slot == last ? first : slot;
  }

  const InternodeOperation<Cta>& op_;
  ChunkScratch& chunk_;
};

}  // namespace ferry
