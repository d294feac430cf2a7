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
// All of that is in the receive phase. If all the batches are small, messages.h takes over instead.
#pragma once

#include "engine/kernels/combine/messages.h"
#include "engine/kernels/sync/items.h"

namespace ferry {

template <class Cta>
class InternodeCombine : CombineBase {
  static constexpr FirstWarp kSizeCheckWarps{14};  // Check the size of each node's chunk.
  static constexpr FirstWarp kPlanWarps{4};        // Read the plan's table of sources.

 public:
  FERRY_DEVICE_FN InternodeCombine(Cta& cta, const Context& context, const CombineCall& call)
      : CombineBase(context, call, cta.scratch() + map_bytes(context), context.peers, 0),
        returns_(
            *reinterpret_cast<ReturnScratch*>(cta.scratch() + map_bytes(context) + scratch_.bytes)),
        chunk_(returns_.chunk),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    // The plan is read during the wait for credit.
    read_plan();
    bool begun = false;
    if (op_.has(kSend)) {
      begun = op_.begin();
      if (begun && cta_.index() == cta_.count() - 1)
        write_combine_header(op_, call_, returns_.plan_id);
    } else {
      cta_.barrier();
    }
    const int longest = returns_.plan_id != 0 ? op_.scratch.summary.longest_large : 0;
    const CombineMessages<Cta> messages(op_, *this, returns_, longest);
    const bool small = longest > 0 && longest <= call_.small_tokens;
    const bool by_messages = small && messages.fit();
    if (small && !by_messages) op_.count_slow(1 << kMissedWindow);
    if (call_.receives == CombineCall::kIfInRounds
            ? by_messages || longest == 0
            : call_.receives == CombineCall::kUnlessReceived && op_.received_already()) {
      if (cta_.index() == 0) op_.answer();
      return;
    }

    if (op_.has(kSend) && by_messages) {
      if (begun) messages.stage();
      op_.post_to_peers(call_.row_bytes);
    } else if (op_.has(kSend)) {
      take_snapshot(cta_, call_);
      op_.post_header(call_.row_bytes);
    }
    const bool agreed = by_messages && messages.run();
    if (!op_.has(kReceive)) return;
    // If the messages show that some ranks differ, all of them come here to find out how.
    if (!agreed && !op_.failed() && op_.agree() && longest > 0) receive_in_rounds(longest);

    if (!op_.last_to_receive(call_.row_bytes, op_.has(kRelease))) return;
    if (!op_.succeeded()) fill_with_nan(cta_, call_);
    op_.finish(/*awaited=*/!agreed || messages.any_zero_copy());
    if (op_.has(kRelease)) op_.wait_for_readers();
    op_.answer();
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Chunks<Cta> chunks() const {
    return {op_, plan_, call_.tiles, chunk_};
  }
  [[nodiscard]] FERRY_DEVICE_FN Returns<Cta> returns() const { return {op_, *this, chunk_}; }

  // A stage of a relay's staging area is RowListEntry [peers][tile][returns], and then each token's
  // cells.
  [[nodiscard]] FERRY_DEVICE_FN int64_t token_bytes() const {
    return row_list_bytes(context_.peers, call_.returns_of_rank()) + call_.cells * call_.cell();
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* cells_in(std::byte* stage, int tile) const {
    return stage + tile * row_list_bytes(context_.peers, call_.returns_of_rank());
  }

  // If the plan's id is 0, the rest is junk.
  FERRY_DEVICE_FN void read_plan() const {
    cta_.for_each_on(kPlanWarps, plan_.ranks + 1, [&](int rank) {
      const Source source = plan_.sources()[rank];
      if (rank == plan_.ranks) {
        returns_.plan_id = plan_.head().id;
        returns_.end = source;
        return;
      }
      op_.map.tokens[rank] = source.tokens;
      returns_.first[rank] = source.first_arrival;
      cta_.max(&op_.scratch.summary.longest_large, source.tokens);
    });
  }

  FERRY_DEVICE_FN void receive_in_rounds(int longest) const {
    const Items items(op_, call_.tiles, longest, token_bytes());
    if (items.idle()) return;
    returns().find_inputs(op_.headers);
    relay_all(items);
    // No round adds the last few tiles.
    const int first = std::max(items.tiles - call_.tiles.lead(), 0);
    for (int tile = first + items.channel; tile < items.tiles; tile += items.rounds.channels)
      add(tile);
  }

  FERRY_DEVICE_FN void relay_all(const Items& items) const {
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
          relay(item, op_.staging(me_) + items.rounds.offset(items.channel, round),
                items.rounds.tile);
          const int behind = item.tile - call_.tiles.lead();
          if (item.wave == 0 && behind >= 0) add(behind);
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
      fixed_.owners[p].cells = op_.staging(p) + items.rounds.offset(items.channel, round);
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
      const auto [slot, weight, in_place] = returns().offer(
          arrival, local_slot, item.peer == me_ || call_.header.zero_copy.offset >= 0);
      if (token < 0 || token >= owner.due.count || index >= arrival.local_slots) {
        // It belongs to a later tile, or is no row.
      } else if (in_place) {
        listed = {token, slot, local_slot.row, weight};
      } else {
        listed = {token, slot, -1, 1.0F};
        entry.term = {call_.x.data + local_slot.row * call_.x.pitch, weight, Term::kOuter};
        entry.input_row = local_slot.row;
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
    const int fanin = returns().fanin();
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
      const int at = listed.token * returns().places() + returns().place(p, listed.slot);
      fixed_.terms[at] = term;
      if (call_.columns > 0) scratch_.input_rows[at] = listed.row;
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
    if (call_.verify) {
      check_terms(op_, call_, sums, scratch_.tags);
      cta_.for_each_sync(jobs, [&](int job) {
        scratch_.tags[job] = call_.tag(context_.rank, owner, tokens.begin + job / call_.returns(),
                                       job % call_.returns());
      });
    }
    gather_to_cells(op_, call_, scratch_, sums, [&] { cta_.gather(sums); });
    // Once the chunk has left, it is too late to find that a peer has overwritten its zero-copy
    // input.
    if (op_.scratch.summary.any_zero_copy_peer != 0) op_.check_zero_copy_peers();
    const int64_t bytes = chunk_.rows[0] * call_.cell();
    cta_.complete_writes();
    if (op_.ok()) chunks().send(item.tile, 1, carried, [&](int) { return bytes; });
  }

  FERRY_DEVICE_FN Term term_of(const RowListEntry& listed, int p, std::byte* cells,
                               int tokens) const {
    if (listed.token >= tokens || listed.slot < 0 || listed.slot >= plan_.topk) {
      op_.blame(p, listed.token, tokens);
      return {};
    }
    if (listed.row >= 0) return returns().in_place(p, listed.row, listed.weight, cells);
    return {cell_of(call_, cells, listed.token, p, listed.slot), 1.0F, Term::kOuter};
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
      const int first = (token - tokens.begin) * plan_.topk;
      return returns().added_entry(token, first, slot, [&](int node, int planned) {
        return chunks().incoming(relay_on(node), tile) +
               chunk_.numbers[first + planned] * call_.cell();
      });
    });
    cta_.complete_writes();
    chunks().drain(tile, plan_.tokens, nodes, relay_on);
  }

  ReturnScratch& returns_;
  ChunkScratch& chunk_;
  InternodeOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
