// Combine between nodes when all the batches are small, by the low-latency schedule: one hop within
// the node, and one message to each neighbour. Every rank chooses it from the same plan.
//
//   stage    Each rank puts its rows, or their partial sums, in its own share, unless they can be
//            read in place. It enters each in a table of the token's relay, and posts to its peers.
//   relay    The relay adds up its node's rows for each token, or under `exact` lines them up, in a
//            message to the token's owner.
//   add      The owner adds the rows of all the nodes' messages. On its own node it is its own
//            relay.
//
// A send phase must not depend on a peer's, so it waits only briefly for the peers' posts. If they
// come, the rows leave with this rank's post. If not, the post leaves alone, and the receive phase
// relays the rows as a second message.
//
// No rank needs all the headers. A relay says whether its node's ranks agree, and an owner compares
// every neighbour's header with its own. It hears from every node, so if any two ranks differ, all
// ranks find that something does.
#pragma once

#include "engine/kernels/combine/returns.h"

namespace ferry {

template <class Cta>
class CombineMessages : CombineBase {
  // How long a send half, and a whole call, wait for the peers' posts.
  static constexpr uint64_t kHalfNs = 100'000;
  static constexpr uint64_t kWholeNs = 10'000'000;

 public:
  // `longest` is the most tokens that any rank has.
  FERRY_DEVICE_FN CombineMessages(const InternodeOperation<Cta>& op, const CombineBase& base,
                                  ReturnScratch& returns, int longest)
      : CombineBase(base), op_(op), cta_(op.cta), returns_(returns), longest_(longest) {}

  // Whether every rank's share and every message has room. All ranks give the same answer.
  [[nodiscard]] FERRY_DEVICE_FN bool fit() const {
    if (returns_.end.tokens == PeakLoad::kUnknown) return false;
    const PeakLoad peak = PeakLoad::unpacked(returns_.end.tokens);
    const int64_t staged =
        call_.grouped ? std::min<int64_t>(peak.rows, int64_t{plan_.ranks} * longest_) : peak.rows;
    return table_bytes() + staged * call_.cell() <= context_.window.share_bytes &&
           call_.message(longest_).bytes(call_.grouped ? longest_ : peak.on_a_node) <=
               op_.net.box_bytes;
  }

  // The CTAs share this rank's arrivals.
  FERRY_DEVICE_FN void stage() const {
    const int arrivals = std::clamp(returns_.end.first_arrival, 0, plan_.arrival_room);
    push_to_cells</*kForLatency=*/true>(
        op_, call_, scratch_, split(arrivals, cta_.count(), cta_.index()),
        [&](int arrival, int index) { return staged_entry(arrival, index); });
  }

  // The rest of the launch, after any post to the peers. In a receive phase it returns whether the
  // sums have been written. If not, either this rank has halted or some ranks differ.
  FERRY_DEVICE_FN bool run() const {
    // The two tries share a loop, so that the relay is compiled only once.
    for (bool early = op_.has(kSend);; early = false) {
      if (early ? peers_come() : rows_are_due()) relay(early);
      if (early) meet_early();
      if (!early || !op_.has(kReceive)) break;
    }
    return op_.has(kReceive) && !op_.failed() && add();
  }

  // Whether any rank of this node waits for this one's credit. `run` has returned true.
  [[nodiscard]] FERRY_DEVICE_FN bool any_zero_copy() const {
    return !cta_.all_of_sync(
        context_.peers, [&](int p) { return op_.own_mailbox().header[p].zero_copy.offset < 0; });
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Returns<Cta> returns() const {
    return {op_, *this, returns_.chunk};
  }
  [[nodiscard]] FERRY_DEVICE_FN Tallies& tallies() const { return op_.state().tallies; }

  // A share is TermEntry [waves][longest][places], and then this rank's cells.
  [[nodiscard]] FERRY_DEVICE_FN int64_t table_bytes() const {
    return round_up(int64_t{sizeof(TermEntry)} * op_.net.most_waves * longest_ *
                        std::max(plan_.topk, op_.net.most_peers),
                    kCellAlignment);
  }
  // Null for a cell past the share's end.
  [[nodiscard]] FERRY_DEVICE_FN std::byte* staged_cell(int peer, int cell) const {
    const int64_t offset = table_bytes() + cell * call_.cell();
    if (offset + call_.cell() <= context_.window.share_bytes) [[likely]]
      return op_.share_of(peer) + offset;
    op_.blame(peer, offset, context_.window.share_bytes);
    return nullptr;
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t first_tag() const {
    return TermEntry::first_tag(context_.identity, op_.sequence());
  }

  // ---- Stage ----

  [[nodiscard]] FERRY_DEVICE_FN int owner_of(int arrival) const {
    int low = 0;
    for (int high = plan_.ranks - 1; low < high;) {
      const int middle = (low + high + 1) / 2;
      returns_.first[middle] <= arrival ? low = middle : high = middle - 1;
    }
    return low;
  }

  FERRY_DEVICE_FN TaggedEntry staged_entry(int position, int index) const {
    const Arrival arrival = plan_.arrivals()[position];
    const LocalSlot local_slot = plan_.local_slots(position)[index];
    const int owner = owner_of(position);
    const int relay_index = op_.map.relay_index[owner];
    const int wave = small_quotient(relay_index, context_.peers);
    const int relay = relay_index - wave * context_.peers;
    TaggedEntry entry{{}, index, nullptr};
    if (index >= arrival.local_slots) return entry;

    const bool readable =
        !call_.reads_early && (relay == me_ || call_.header.zero_copy.offset >= 0);
    const auto [slot, weight, in_place] = returns().offer(arrival, local_slot, readable);
    TermEntry listed{first_tag() + me_, local_slot.row, weight};
    if (!in_place) {
      const int cell =
          call_.grouped ? position : static_cast<int>(cta_.accumulate(tallies().staged_rows, 1));
      listed.row = ~cell;
      entry.term = {call_.x.data + local_slot.row * call_.x.pitch, weight, Term::kOuter};
      entry.to = staged_cell(me_, cell);
      entry.tag = call_.tag(context_.rank, owner, arrival.token, slot);
      entry.input_row = local_slot.row;
    }
    if (index < call_.returns_of_rank()) {
      const int at =
          (wave * longest_ + arrival.token) * returns().places() + returns().place(me_, slot);
      reinterpret_cast<TermEntry*>(op_.share_of(relay))[at] = listed;
    }
    return entry;
  }

  // ---- Relay ----

  // Each CTA finds this out for itself. If any gives up, the receive phase does it all again.
  [[nodiscard]] FERRY_DEVICE_FN bool peers_come() const {
    const bool come =
        op_.wait(&op_.own_mailbox().posted[me_], 1, op_.sequence(), /*own_ctas=*/true) &&
        op_.posts_come_within(op_.has(kReceive) ? kWholeNs : kHalfNs, 0);
    if (!come) give_up();
    return come;
  }
  FERRY_DEVICE_FN void give_up() const {
    cta_.for_each(1, [&](int) { cta_.accumulate(tallies().gave_up, 1); });
  }

  // Whether the rows are still to be relayed, and can be. All CTAs find the same unless this rank
  // halts, since `returned` rises again only once they have all relayed.
  [[nodiscard]] FERRY_DEVICE_FN bool rows_are_due() const {
    uint64_t& returned = op_.own_mailbox().returned;
    const uint64_t posted = 2 * op_.sequence();
    return op_.holds_ticket() && op_.wait(&returned, 1, posted, /*own_ctas=*/true) &&
           cta_.all_of_sync(1, [&](int) { return cta_.acquire(returned) == posted; }) &&
           op_.await_posts();
  }

  FERRY_DEVICE_FN void relay(bool early) const {
    returns().find_inputs(op_.own_mailbox().header);
    const bool agreed = op_.peers_match();
    if (agreed) {
      const int jobs = op_.net.waves * longest_ * call_.returns();
      in_pieces(split(jobs, cta_.count(), cta_.index()),
                small_quotient(kTableEntries, returns().fanin()),
                [&](Span piece) { gather(piece); });
      // Once a message has left, it is too late to find that a peer has overwritten its input.
      if (op_.scratch.summary.any_zero_copy_peer != 0) op_.check_zero_copy_peers();
    }
    if (!early) return meet_late(agreed);
    if (!agreed) give_up();
  }

  FERRY_DEVICE_FN void gather(Span jobs) const {
    const int fanin = returns().fanin();
    const auto* table = reinterpret_cast<const TermEntry*>(op_.own_share()) + jobs.begin * fanin;
    cta_.for_each_loaded_sync(
        jobs.count * fanin, [&](int i) { return table[i]; },
        [&](int i, const TermEntry& listed) {
          fixed_.terms[i] = term_of(listed);
          if (call_.columns > 0) scratch_.input_rows[i] = listed.row;
          if (!call_.verify || fixed_.terms[i].row == nullptr) [[likely]]
            return;
          const auto peer = static_cast<int>(listed.tag - first_tag());
          scratch_.tags[i] =
              tag_of(jobs.begin + i / fanin, listed.row < 0 ? op_.source(0, peer) : -1);
        });
    cta_.for_each_sync(jobs.count, [&](int job) {
      bool any = false;
      for (int k = 0; k < fanin; ++k) any = any || fixed_.terms[job * fanin + k].row != nullptr;
      fixed_.to[job] = cell_for(jobs.begin + job, any);
    });
    const GatherJobs sums{fixed_.terms, fixed_.to,       jobs.count,         fanin,
                          call_.dtype,  call_.row_bytes, /*streaming=*/false};
    if (call_.verify) [[unlikely]] {
      check_terms(op_, call_, sums, scratch_.tags);
      cta_.for_each_sync(jobs.count, [&](int job) {
        scratch_.tags[job] = tag_of(jobs.begin + job, context_.rank);
      });
    }
    gather_to_cells(op_, call_, scratch_, sums,
                    [&] { add_up</*kForLatency=*/true>(op_, call_, sums); });
  }

  [[nodiscard]] FERRY_DEVICE_FN Tag tag_of(int job, int sender) const {
    const int position = job / call_.returns();
    return call_.tag(sender, op_.source(position / longest_, me_), position % longest_,
                     job % call_.returns());
  }

  [[nodiscard]] FERRY_DEVICE_FN Term term_of(const TermEntry& listed) const {
    if (!below(listed.tag - first_tag(), context_.peers)) return {};
    const auto p = static_cast<int>(listed.tag - first_tag());
    if (listed.row >= 0) return returns().in_place(p, listed.row, listed.weight, op_.own_share());
    if (p != me_) cta_.add(&op_.scratch.moved[1][p], 1);
    return {staged_cell(p, ~listed.row), 1.0F, Term::kOuter};
  }

  // Enters a job in its message's table, and returns its cell there if it has `any` terms.
  FERRY_DEVICE_FN std::byte* cell_for(int job, bool any) const {
    const int each = longest_ * call_.returns();
    const int wave = quotient(job, each);
    const int entry = job - wave * each;
    const int tokens = op_.tokens_of(op_.source(wave, me_));
    if (entry >= tokens * call_.returns()) return nullptr;
    const int neighbour = op_.map.carried[wave];
    const MessageLayout message = call_.message(tokens);
    std::byte* box = op_.network().outbox(neighbour);
    const int cell = any ? op_.take_cell(neighbour) : -1;
    message.table(box)[entry] = cell;
    if (!any) return nullptr;
    if (message.bytes(cell + 1) <= op_.net.box_bytes) [[likely]]
      return box + message.bytes(cell);
    op_.blame(me_, message.bytes(cell + 1), op_.net.box_bytes);
    return nullptr;
  }

  // The length of the message to a neighbour, if this rank carries that one, or else 0.
  [[nodiscard]] FERRY_DEVICE_FN int64_t message_bytes(int neighbour, int64_t rows) const {
    const int rank = op_.net.map->neighbour[neighbour];
    const int relay_index = op_.map.relay_index[rank];
    const bool carried = relay_index % context_.peers == me_;
    return carried ? call_.message(op_.tokens_of(rank)).bytes(rows) : 0;
  }

  FERRY_DEVICE_FN void meet_early() const {
    if (!op_.arrive(kReturned, call_.row_bytes, /*ending=*/!op_.has(kReceive))) return;
    const bool whole = cta_.all_of_sync(1, [&](int) {
      const bool all = tallies().gave_up == 0;
      tallies().gave_up = tallies().staged_rows = 0;
      return all;
    });
    op_.post_to_neighbours(0, whole, [&](int neighbour, int64_t rows) {
      return whole ? message_bytes(neighbour, rows) : 0;
    });
    if (op_.failed() && !op_.has(kReceive)) op_.announce();
    raise_returned(whole);
  }

  FERRY_DEVICE_FN void meet_late(bool agreed) const {
    if (!op_.arrive(kReturned, call_.row_bytes, /*ending=*/false)) return;
    const MessageLayout head = call_.message(0);
    cta_.for_each_sync(op_.failed() ? 0 : op_.net.neighbours() + 1, [&](int neighbour) {
      *head.head<int32_t>(op_.network().outbox(neighbour)) = agreed ? 1 : 0;
    });
    op_.take_rows([&](int neighbour, int64_t rows) {
      const int64_t bytes = message_bytes(neighbour, rows) - head.head_offset;
      if (bytes <= 0) return;
      op_.network().put_rows(neighbour, head.head_offset, bytes, round_epoch(op_.sequence(), 0));
      op_.network().trace_rows(neighbour, bytes);
    });
    cta_.barrier();
    raise_returned(true);
  }

  // Pairs with the waits of this rank's other CTAs. It publishes the message to itself, and orders
  // the zeroing of the tallies before a second try.
  FERRY_DEVICE_FN void raise_returned(bool with_rows) const {
    constexpr FirstWarp kRaiseWarps{12};  // Beside the thread that tells the proxy.
    cta_.for_each_on(kRaiseWarps, op_.failed() ? 0 : 1, [&](int) {
      cta_.release_to_ctas(op_.own_mailbox().returned, 2 * op_.sequence() + (with_rows ? 1 : 0));
    });
  }

  // ---- Add ----

  FERRY_DEVICE_FN bool add() const {
    const Chunks<Cta> chunks(op_, plan_, call_.tiles, returns_.chunk);
    const Span own = split(plan_.tokens, cta_.count(), cta_.index());
    const int most = small_quotient(kPlanSlots, plan_.topk);
    // The first tokens' routes are read while the messages are on their way.
    for (int done = 0; done == 0 || done < own.count; done += most) {
      const Span tokens{own.begin + done, std::min(most, own.count - done)};
      chunks.find_nodes(tokens, /*every_slot=*/!call_.grouped);
      if (done == 0 && !await_messages()) return false;
      add_to_output</*kForLatency=*/true>(op_, call_, scratch_, tokens, [&](int token, int slot) {
        return returns().added_entry(
            token, (token - tokens.begin) * plan_.topk, slot,
            [&](int node, int planned) { return row_from(node, token, planned); });
      });
    }
    return true;
  }

  // Returns whether all the rows have come, from ranks that all agree.
  [[nodiscard]] FERRY_DEVICE_FN bool await_messages() const {
    if (!op_.wait(&op_.own_mailbox().returned, 1, 2 * op_.sequence() + 1, /*own_ctas=*/true) ||
        !op_.await_all_posts()) {
      return false;
    }
    const auto has_rows = [&](int node) {
      const int relay = op_.map.relay[node];
      return op_.network().post_from(relay).has_rows != 0 || op_.passed_over(relay);
    };
    const auto agrees = [&](int i) {
      return op_.word_agrees(op_.header_from(i / kHeaderWords), i % kHeaderWords);
    };
    // In the ordinary case, one trip to memory shows both.
    const int words = op_.net.neighbours() * kHeaderWords;
    if (cta_.all_of_sync(words + op_.net.nodes, [&](int i) {
          return i < words ? agrees(i) : has_rows(i - words);
        })) [[likely]] {
      return true;
    }
    // With masks no relay has a peer to wait for. So a neighbour that agrees and has sent no rows
    // is on the general schedule, because its plan and this one differ in a masked rank's tokens.
    if (has_masks(cta_, context_) && cta_.all_of_sync(words, agrees)) {
      cta_.for_each_sync(1, [&](int) { op_.fail({Fault::kMasked, -1}); });
      return op_.ok();
    }
    const auto late = [&](int node) {
      return node != op_.net.node && !has_rows(node) ? op_.map.relay[node] : -1;
    };
    return cta_.all_of_sync(words, agrees) &&
           op_.wait_for(op_.net.nodes, late, {NetSignal::kFilled, 0},
                        round_epoch(op_.sequence(), 0), TimeoutTier::kTwoSteps) &&
           cta_.all_of_sync(op_.net.nodes, [&](int node) {
             std::byte* box = op_.network().inbox(op_.map.relay[node]);
             return has_rows(node) || *call_.message(0).template head<int32_t>(box) != 0;
           });
  }

  FERRY_DEVICE_FN const std::byte* row_from(int node, int token, int slot) const {
    const MessageLayout message = call_.message(plan_.tokens);
    const int relay = op_.map.relay[node];
    if (op_.passed_over(relay)) return nullptr;
    std::byte* box = op_.network().inbox(relay);
    const int64_t cell = message.table(box)[call_.grouped ? token : token * plan_.topk + slot];
    if (cell >= 0 && message.bytes(cell + 1) <= op_.net.box_bytes) [[likely]]
      return box + message.bytes(cell);
    const int culprit = relay == op_.net.self() ? context_.rank : op_.net.map->neighbour[relay];
    op_.fail({Fault::kOutOfBounds, culprit, {cell, op_.net.box_bytes / call_.cell()}});
    return nullptr;
  }

  const InternodeOperation<Cta>& op_;
  Cta& cta_;
  ReturnScratch& returns_;
  int longest_;
};

}  // namespace ferry
