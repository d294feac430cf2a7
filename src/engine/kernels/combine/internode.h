// Combine between nodes. Each tile goes through three steps, and different tiles' steps overlap:
//
//   1. list    each rank tells the owner's relay on its node which rows it has for the tile, and
//              pushes those that the relay cannot read in place
//   2. relay   the relay adds them up, or under `exact` lines them up, and sends them as one chunk
//   3. add     the owner adds the chunks from all nodes. On its own node, it is its own relay.
//
// Steps 1 and 2 are the two halves of a round (sync/rounds.h, sync/items.h), and step 3 follows
// half a ring of chunks behind. All of a CTA's warps work on each step in turn.
//
// These normally run in the receive phase. But if all batches are small and a node's ranks reach
// their send phases together, they do steps 1 and 2 there, and the network works between the two
// halves. The sums are the same either way.
#pragma once

#include "engine/kernels/combine/reduce.h"
#include "engine/kernels/sync/chunks.h"
#include "engine/kernels/sync/items.h"

namespace ferry {

template <class Cta>
class InternodeCombine : CombineBase {
  static constexpr FirstWarp kSizeCheckWarps{14};  // Check the size of each node's chunk.

 public:
  FERRY_DEVICE_FN InternodeCombine(Cta& cta, const Context& context, const CombineCall& call)
      : CombineBase(context, call, cta.scratch() + map_bytes(context), context.peers, 0),
        returns_(
            *reinterpret_cast<ReturnScratch*>(cta.scratch() + map_bytes(context) + scratch_.bytes)),
        chunk_(returns_.chunk),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  // A launch has either the send phase or the receive phase. They share this function, so that the
  // rounds are compiled only once:
  //
  //   phase     the node relays early   this launch's rounds   the tiles added after them
  //   send      yes                     list and relay         none
  //   send      no                      none                   none
  //   receive   yes                     none                   all
  //   receive   no                      list, relay and add    the last Tiles::lead()
  FERRY_DEVICE_FN void run() const {
    const bool sending = op_.has(kSend);
    const bool fine = sending ? send() : op_.agree([] {});
    const bool relayed = fine && !sending && op_.peers_relay_early();
    const int longest = fine ? read_batch_sizes() : 0;
    const bool relays =
        sending ? fine && early(longest) && op_.vote_to_relay_early(whole()) : !relayed;

    // The tiles that no round adds: the last few, or all of them if this launch has no rounds.
    Span late{0, sending ? 0 : call_.tiles.count(longest)};
    int channels = cta_.count();
    if (relays && longest > 0) {
      const Items items(context_, call_.tiles, longest, token_bytes(), cta_.index());
      if (!items.idle()) relay_all(items, /*adding=*/!sending);
      late.begin = std::max(late.count - call_.tiles.lead(), 0);
      late.count -= late.begin;
      channels = items.rounds.channels;
    }
    for (int i = cta_.index(); i < late.count && cta_.index() < channels; i += channels) {
      add(late.begin + i);
    }

    if (sending) return op_.post(call_.row_bytes, 0);
    if (!op_.last_to_receive(call_.row_bytes, op_.has(kRelease))) return;
    if (!op_.succeeded()) fill_with_nan(cta_, call_);
    op_.finish();
    if (op_.has(kRelease)) op_.wait_for_readers();
    op_.answer();
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Chunks<Cta> chunks() const {
    return {op_, plan_, call_.tiles, chunk_};
  }
  [[nodiscard]] FERRY_DEVICE_FN bool whole() const { return call_.header.alone != 0; }
  [[nodiscard]] FERRY_DEVICE_FN bool early(int longest) const {
    return longest > 0 && longest <= op_.net.small_batch &&
           call_.tiles.count(longest) <= call_.tiles.stages;
  }

  // A stage of a relay's window is RowListEntry [peers][tile][returns], and then each token's
  // cells.
  [[nodiscard]] FERRY_DEVICE_FN int64_t token_bytes() const {
    return row_list_bytes(context_.peers, call_.returns_of_rank()) + call_.cells * call_.cell();
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* cells_in(std::byte* stage, int tile) const {
    return stage + tile * row_list_bytes(context_.peers, call_.returns_of_rank());
  }

  // Returns whether the plan can be used.
  [[nodiscard]] FERRY_DEVICE_FN bool send() const {
    const int64_t plan_id = plan_.head().id;
    if (!op_.begin()) return false;
    if (cta_.index() == cta_.count() - 1) write_combine_header(op_, call_, plan_id);
    return plan_id != 0;
  }

  // Returns the group's longest batch.
  [[nodiscard]] FERRY_DEVICE_FN int read_batch_sizes() const {
    int32_t& longest = op_.scratch.summary.longest_large;
    cta_.for_each_sync(plan_.ranks, [&](int rank) {
      op_.map.tokens[rank] = plan_.sources()[rank].tokens;
      cta_.max(&longest, op_.map.tokens[rank]);
    });
    return longest;
  }

  FERRY_DEVICE_FN void relay_all(const Items& items, bool adding) const {
    cta_.for_each_sync(context_.peers, [&](int p) {
      fixed_.inputs[p] = find_input(op_, call_, p, op_.headers[p].zero_copy, op_.state().heap[p]);
    });

    run_rounds(
        op_, items.rounds,
        [&](int round) {
          find_arrivals(items, round);
          const int tile = items.rounds.tile;
          const int wave = items.at(round).wave;
          push_to_cells(
              op_, call_, scratch_, {0, tile * context_.peers},
              [&](int position, int index) { return listed_entry(wave, position, index, tile); });
        },
        [&](int round) {
          const Items::Item item = items.at(round);
          relay(item, op_.window(me_) + items.rounds.offset(items.channel, round),
                items.rounds.tile);
          const int behind = item.tile - call_.tiles.lead();
          if (adding && item.wave == 0 && behind >= 0) add(behind);
        });
  }

  // ---- List ----

  // Finds the arrivals that may be in this round's tile: a token has at most one, so they are among
  // as many as the tile has tokens. The search is a long chain of loads, so it is done for many
  // rounds at once.
  FERRY_DEVICE_FN void find_arrivals(const Items& items, int round) const {
    const int peers = context_.peers;
    const int batch = small_quotient(ReturnScratch::kSearches, peers);
    const auto due = [&](int in_round, int p) {
      const Items::Item item = items.at(in_round);
      return call_.tiles.span(op_.tokens_of(op_.source(item.wave, p)), item.tile);
    };
    if (round % batch == 0) {
      cta_.for_each_sync(std::min(batch, items.rounds.count - round) * peers, [&](int i) {
        const int later = round + small_quotient(i, peers);
        const Span tokens = due(later, i % peers);
        returns_.arrivals[i] = {0, 0};
        if (tokens.count == 0) return;
        const int rank = op_.source(items.at(later).wave, i % peers);
        const int first = plan_.first_arrival_from(rank, tokens.begin);
        const int end = plan_.sources()[rank + 1].first_arrival;
        returns_.arrivals[i] = {first, std::min(end - first, tokens.count)};
      });
    }
    cta_.for_each_sync(peers, [&](int p) {
      fixed_.owners[p].cells = op_.window(p) + items.rounds.offset(items.channel, round);
      fixed_.owners[p].due = due(round, p);
      op_.scratch.spans[p] = returns_.arrivals[round % batch * peers + p];
    });
  }

  // Writes the relay's RowListEntry for one of an arrival's rows, and returns what to push for it.
  // Every entry of the stage is written, so none is left from an earlier round.
  FERRY_DEVICE_FN TaggedEntry listed_entry(int wave, int position, int index, int tile) const {
    const Interleaved item(op_.scratch.spans, context_.peers, position);
    const CombineScratch::Owner& owner = fixed_.owners[item.peer];
    RowListEntry listed{-1, 0, -1, 1.0F};
    TaggedEntry entry{{}, index, nullptr};
    if (item.index >= 0) {
      const Arrival arrival = plan_.arrivals()[item.index];
      const LocalSlot local_slot = plan_.local_slots(item.index)[index];
      const int token = arrival.token - owner.due.begin;
      // Unless the sum is grouped, each row goes alone and as it is: its owner weights it.
      const float weight = call_.grouped && call_.weighted ? local_slot.weight : 1.0F;
      const int slot = call_.grouped && plan_.rules.by_last_slot ? arrival.last : local_slot.slot;
      const bool readable = item.peer == me_ || call_.header.zero_copy.offset >= 0;
      if (token < 0 || token >= owner.due.count || index >= arrival.local_slots) {
        // It belongs to a later tile, or is no row.
      } else if (readable && (!call_.grouped || arrival.local_slots == 1)) {
        listed = {token, slot, local_slot.row, weight};
      } else {
        listed = {token, slot, -1, 1.0F};
        entry.term = {call_.x.data + local_slot.row * call_.x.pitch, weight, Term::kOuter};
        entry.to = cell_of(call_, cells_in(owner.cells, tile), token, me_, slot);
        entry.tag = call_.tag(context_.rank, op_.source(wave, item.peer), arrival.token, slot);
        const bool crosses = item.peer != me_ && index < call_.returns_of_rank();
        if (crosses) cta_.add(&op_.scratch.moved[0][item.peer], 1);
      }
    }
    if (index < call_.returns_of_rank()) {
      const int at = (me_ * tile + item.offset) * call_.returns_of_rank() + index;
      reinterpret_cast<RowListEntry*>(owner.cells)[at] = listed;
    }
    return entry;
  }

  // ---- Relay ----

  FERRY_DEVICE_FN void relay(Items::Item item, std::byte* stage, int tile) const {
    const int owner = op_.source(item.wave, me_);
    const Span tokens = call_.tiles.span(op_.tokens_of(owner), item.tile);
    const auto carried = [&](int) { return op_.map.carried[item.wave]; };
    if (tokens.count == 0 || !chunks().await_room(item.tile, 1, carried)) return;

    const int jobs = tokens.count * call_.returns();
    const bool by_slot = plan_.rules.by_last_slot;
    const int fanin = !call_.grouped ? 1 : by_slot ? plan_.topk : context_.peers;
    cta_.for_each_sync(jobs * fanin, [&](int i) {
      fixed_.terms[i].row = nullptr;
      if (i < jobs) chunk_.keys[i] = -1;
      if (i == 0) chunk_.rows[0] = 0;
    });
    cta_.for_each_sync(context_.peers * tile * call_.returns_of_rank(), [&](int i) {
      const RowListEntry listed = reinterpret_cast<const RowListEntry*>(stage)[i];
      if (listed.token < 0) return;
      const int p = quotient(i, tile * call_.returns_of_rank());
      const Term term = term_of(listed, p, cells_in(stage, tile), tokens.count);
      if (term.row == nullptr) return;
      const int job = call_.grouped ? listed.token : listed.token * plan_.topk + listed.slot;
      const int at = call_.grouped ? job * fanin + (by_slot ? listed.slot : p) : job;
      fixed_.terms[at] = term;
      if (call_.verify) {
        scratch_.tags[at] = call_.tag(listed.row < 0 ? op_.source(0, p) : -1, owner,
                                      tokens.begin + listed.token, listed.slot);
      }
      cta_.max(&chunk_.keys[job], 0);
    });
    cta_.stable_rank(chunk_.keys, jobs, chunk_.rows, 1, chunk_.numbers);
    std::byte* chunk = chunks().outgoing(carried(0), item.tile);
    cta_.for_each_sync(jobs, [&](int job) {
      fixed_.to[job] = chunk_.keys[job] < 0 ? nullptr : chunk + chunk_.numbers[job] * call_.cell();
    });
    const GatherJobs sums{fixed_.terms,    fixed_.to,          jobs, fanin, call_.dtype,
                          call_.row_bytes, /*streaming=*/false};
    if (call_.verify) check_terms(op_, sums, scratch_.tags);
    cta_.gather(sums);
    if (call_.verify) {
      cta_.for_each_sync(jobs, [&](int job) {
        scratch_.tags[job] = call_.tag(context_.rank, owner, tokens.begin + job / call_.returns(),
                                       job % call_.returns());
      });
      checksum_results(op_, sums, scratch_.tags);
    }
    // Once the chunk has left, it is too late to find that a peer has overwritten its zero-copy
    // input.
    if (op_.scratch.summary.any_zero_copy_peer != 0) op_.check_zero_copy_peers();
    const int64_t bytes = chunk_.rows[0] * call_.cell();
    cta_.complete_writes();
    if (op_.ok()) chunks().send(item.tile, 1, carried, [&](int) { return bytes; });
  }

  FERRY_DEVICE_FN Term term_of(const RowListEntry& listed, int p, std::byte* cells,
                               int tokens) const {
    const auto [input, rows] = fixed_.inputs[p];
    if (listed.token >= tokens || listed.slot < 0 || listed.slot >= plan_.topk) {
      op_.blame(p, listed.token, tokens);
    } else if (listed.row < 0) {
      return {cell_of(call_, cells, listed.token, p, listed.slot), 1.0F, Term::kOuter};
    } else if (input.data == nullptr || listed.row >= rows) {
      // Rows of no bytes have no address.
      if (call_.row_bytes > 0) op_.blame(p, listed.row, rows);
      return {call_.row_bytes > 0 ? nullptr : cells, 1.0F, Term::kOuter};
    } else {
      if (p != me_) cta_.add(&op_.scratch.moved[1][p], 1);
      // A weighted row is that rank's whole partial sum, and is rounded as one. With a weight of 1,
      // rounding would change nothing.
      return {input.data + listed.row * input.pitch, listed.weight,
              listed.weight == 1.0F ? Term::kOuter : Term::kClose};
    }
    return {};
  }

  // ---- Add ----

  FERRY_DEVICE_FN void add(int tile) const {
    const Span tokens = call_.tiles.span(plan_.tokens, tile);
    const int nodes = op_.net.nodes;
    const auto relay_on = [&](int node) { return op_.map.relay[node]; };
    if (tokens.count == 0) return;
    chunks().number(tokens, /*every_slot=*/!call_.grouped);
    if (!chunks().await_chunks(tile, nodes, relay_on)) return;

    cta_.for_each_on(kSizeCheckWarps, nodes, [&](int node) {
      const int64_t bytes = chunks().incoming_bytes(relay_on(node), tile);
      const int64_t expected = chunk_.rows[node] * call_.cell();
      if (bytes == expected) return;
      op_.fail({Fault::kOutOfBounds, op_.net.map->neighbour[relay_on(node)], {bytes, expected}});
    });
    add_to_output(op_, call_, scratch_, tokens, [&](int token, int slot) {
      return added_entry(tile, token, (token - tokens.begin) * plan_.topk, slot);
    });
    cta_.complete_writes();
    chunks().drain(tile, plan_.tokens, nodes, relay_on);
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

  // The term for one of a token's slots, which start at index `first` of the tile's.
  FERRY_DEVICE_FN TaggedEntry added_entry(int tile, int token, int first, int slot) const {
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
    entry.term = {
        chunks().incoming(op_.map.relay[node], tile) + chunk_.numbers[first + slot] * call_.cell(),
        call_.weighted && !call_.grouped ? route.weight : 1.0F, Term::kOuter};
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

  ReturnScratch& returns_;
  ChunkScratch& chunk_;
  InternodeOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
