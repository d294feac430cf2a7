// The protocol that every operation follows, whatever rows it moves:
//
//   begin     take the next turn, and wait for every peer's credit for its slot
//   post      after writing the header (and perhaps rows) to every peer, release `posted`
//   agree     acquire every peer's `posted`, and reach the same verdict on the headers as they do
//   finish    release `credit`: this rank has read the last of its slot and of its peers' memory
//
// A rank that cannot go on halts. It tells its peers, so that none waits for it in vain, and does
// nothing more until the hosts start a new generation.
#pragma once

#include "engine/kernels/sync/halting.h"
#include "engine/protocol/scratch.h"

namespace ferry {

// How far the express schedule has taken an operation.
enum class Stage { kUntouched, kTurnRead, kPosted, kDone };

template <class Team>
class Operation {
 public:
  FERRY_SHARED Operation(Team& team, const Context& context, OperationScratch& scratch,
                         Header* headers, Stage stage = Stage::kUntouched)
      : Operation(team, context, scratch, headers, Unread{}) {
    if (stage != Stage::kUntouched) {
      turn_ = scratch.turn;
      return;
    }
    turn_ = stored_turn();
    // The barrier of the first wait covers this.
    team.beside(1, context.peers, [&](int p) { set_up(p, turn_); });
  }

  Team& team;
  const Context& context;
  OperationScratch& scratch;
  Header* headers;         // By peer, once `agree` has returned,
  const Header* everyone;  // and by rank.

  [[nodiscard]] FERRY_SHARED bool has(Step step) const { return (context.steps & step) != 0; }
  [[nodiscard]] FERRY_SHARED uint64_t sequence() const { return turn_.sequence; }
  [[nodiscard]] FERRY_SHARED State& state() const { return context.control().state; }
  [[nodiscard]] FERRY_SHARED Mailbox& mailbox(int peer) const { return mailbox(peer, turn_.slot); }
  [[nodiscard]] FERRY_SHARED Mailbox& inbox() const { return inbox(turn_.slot); }
  [[nodiscard]] FERRY_SHARED int32_t* counts(int peer, int source) const {
    return reinterpret_cast<int32_t*>(&mailbox(peer) + 1) + ptrdiff_t{source} * kMaxBins;
  }
  [[nodiscard]] FERRY_SHARED const int32_t* own_counts() const {
    return reinterpret_cast<const int32_t*>(&inbox() + 1);
  }
  [[nodiscard]] FERRY_SHARED std::byte* whole_window(int peer) const {
    return context.segment[peer] + context.window.shares_offset;
  }
  // This operation's share of a rank's window.
  [[nodiscard]] FERRY_SHARED std::byte* window(int peer) const {
    return whole_window(peer) + turn_.slot * context.window.share_bytes;
  }
  [[nodiscard]] FERRY_SHARED std::byte* own_window() const {
    return context.own_segment + context.window.shares_offset +
           turn_.slot * context.window.share_bytes;
  }
  // The part of such a share that `source` may write in a small dispatch.
  [[nodiscard]] FERRY_SHARED std::byte* region(std::byte* share, int source) const {
    return share + source * context.region_bytes;
  }

  // Any one thread may call this, after the first wait.
  FERRY_SHARED void fail(const Fault& fault) const {
    halt(team, context, fault);
    team.raise(&scratch.summary.failed);
  }

  // Blames a peer for an index or a size.
  FERRY_SHARED void blame(int peer, int64_t value, int64_t limit) const {
    fail({Fault::kOutOfBounds, context.rank_of(peer), {value, limit}});
  }
  // Nothing that this team has produced may be signalled unless this holds.
  FERRY_SHARED bool sound() const {
    return note(team.all(1, [&](int) { return !failed_ && scratch.summary.failed == 0; }));
  }

  // Acquires epochs[p] >= value for each p < n. False if this rank has halted, then or before.
  FERRY_SHARED bool wait(uint64_t* epochs, int n, uint64_t value, bool own_teams = false) const {
    return note(team.all(n, [&](int p) {
      const bool live = !halted();
      return await(team.acquire(epochs[p]), live, epochs[p], value, own_teams ? context.peer : p);
    }));
  }
  FERRY_SHARED bool wait(uint64_t* epochs, uint64_t value) const {
    return wait(epochs, context.peers, value);
  }

  FERRY_SHARED bool begin() const {
    return wait_in_slot([](Mailbox& mailbox) { return mailbox.credit; }, context.slots);
  }

  // What only the device knows of a header.
  struct Stamps {
    int64_t plan;
    int64_t placement;
  };
  // One team calls this, and then `write_fault` if it has one.
  FERRY_SHARED void write_header(const Header& header, Stamps stamps) const {
    team.beside(2, context.peers * kHeaderWords, [&](int i) {
      const int word = i % kHeaderWords;
      int64_t value = reinterpret_cast<const int64_t*>(&header)[word];
      if (word == Shape::kPlan) value = stamps.plan;
      if (word == Shape::kPlacement) value = stamps.placement;
      // A graph may be replayed while an operation that its capture never saw is in flight.
      if (word == word_of(offsetof(Header, alone)) && !scratch.earlier_finished) value = 0;
      reinterpret_cast<int64_t*>(&mailbox(i / kHeaderWords).header[context.peer])[word] = value;
    });
  }
  template <class Find>
  FERRY_SHARED void write_fault(Find find) const {
    team.barrier();
    team.each(context.peers, [&](int p) { mailbox(p).header[context.peer].fault = find(); });
  }

  // Every team calls this. It is true in the last, which has acquired the others' writes, so that
  // its release covers them all.
  FERRY_SHARED bool post(int64_t row_bytes, bool then_agrees = false) const {
    if (!arrive(state().arrived[0], row_bytes, context.steps == kSend && !then_agrees))
      return false;
    if (failed_) {
      if (!has(kReceive)) announce();  // Otherwise other teams are still at work.
      return true;
    }
    team.spread(context.peers, [&](int p) {
      uint64_t& posted = mailbox(p).posted[context.peer];
      uint64_t& credit =
          mailbox(p, (turn_.slot == 0 ? context.slots : turn_.slot) - 1).credit[context.peer];
      team.fence();
      team.store_relaxed(p, posted, turn_.sequence);
      if (scratch.credit_owed) team.store_relaxed(p, credit, turn_.sequence - 1);
    });
    team.beside(2, 1, [&](int) {
      if (!has(kReceive))
        state().tickets[context.ticket] = {turn_.sequence, turn_.slot, context.claim};
      state().progress.credit_owed = 0;
      state().progress.next = {turn_.sequence + 1,
                               turn_.slot + 1 == context.slots ? 0 : turn_.slot + 1};
    });
    return true;
  }

  // Acquires every peer's `posted`. `also` runs beside the reading of their headers, so it must
  // trust nothing that it reads.
  template <class Also>
  FERRY_SHARED bool agree(Also also) const {
    if (!await_posts()) return false;
    also();
    return settle(alike(inbox().header, context.peers, headers));
  }

  // Ends the operation with a fault that every rank finds too. It sticks unless all their hosts
  // are waiting to raise it, and none has halted since it posted.
  template <class Find>
  FERRY_SHARED void reject(Find find) const {
    rejected_ = true;
    note(team.all(1, [&](int) {
      find(scratch.verdict);
      for (int p = 0; p < context.peers; ++p) {
        Control& own = context.control();
        if (team.acquire(own.halted[p]) < generation()) continue;
        // Its giving up is why the ranks are now in different operations.
        fail(scratch.verdict.code == Fault::kOutOfStep ? own.last_words[p] : scratch.verdict);
        return false;
      }
      for (int p = 0; p < context.ranks; ++p) {
        if (everyone[p].host_waits != 0) continue;
        fail(scratch.verdict);
        return false;
      }
      return true;
    }));
  }

  // Every team calls this. It is true in the last, which must then call `finish`.
  FERRY_SHARED bool last_to_receive(int64_t row_bytes, bool may_release) const {
    return arrive(state().arrived[1], row_bytes, !may_release);
  }
  [[nodiscard]] FERRY_SHARED bool failed() const { return failed_; }
  [[nodiscard]] FERRY_SHARED bool succeeded() const { return !failed_ && !rejected_; }

  // A lender that timed out did not wait for this rank, and may have reused its input since. It
  // says that it has halted before it does, so looking after the last read settles the matter.
  FERRY_SHARED void distrust_halted_lenders() const {
    Control& own = context.control();
    fenced_ = true;
    note(team.all(context.peers, [&](int p) {
      const uint64_t current = generation();
      const bool lent = headers[p].lent.offset >= 0;
      team.fence();
      if (!lent || team.acquire(own.halted[p]) < current) return true;
      fail(own.last_words[p]);
      return false;
    }));
  }

  // A fence at system scope is a large part of a small batch's time. So unless a peer `awaits` the
  // credit, it goes with the next operation's post. There is one slot more than there are
  // operations in flight, so a peer has seen that post before it needs this slot again.
  FERRY_SHARED void finish(bool awaited = true) const {
    if (failed_) return announce();
    const bool later = !awaited && !rejected_ && scratch.earlier_finished && !scratch.later_begun;
    team.spread(later ? 0 : context.peers, [&](int p) {
      if (!fenced_) team.fence();
      team.store_relaxed(p, mailbox(p).credit[context.peer], turn_.sequence);
    });
    team.beside(2, 1, [&](int) {
      team.accumulate(state().progress.finished, 1);
      if (!has(kSend)) state().tickets[context.ticket].claim = ~context.claim;
      if (later) state().progress.credit_owed = 1;
    });
  }

  // Waits until every peer has finished, and so touches this rank's memory no more.
  FERRY_SHARED void release() const {
    const bool lost = context.steps == kRelease && turn_.claim != ~context.claim;
    if (!(lost ? lose_ticket() : wait(inbox().credit, turn_.sequence))) announce();
  }

  // Wakes the host, if it is listening.
  FERRY_SHARED void answer() const {
    if (context.call == 0) return;
    team.barrier();
    team.each(1, [&](int) {
      context.report->verdict = scratch.verdict;
      team.release(context.peer, context.report->answered, context.call);
    });
  }

  FERRY_SHARED void announce() const { announce_halt(team, context); }

 protected:
  struct Unread {};
  FERRY_SHARED Operation(Team& team, const Context& context, OperationScratch& scratch,
                         Header* headers, Unread /*turn*/)
      : team(team), context(context), scratch(scratch), headers(headers), everyone(headers) {}

  [[nodiscard]] FERRY_SHARED Turn stored_turn() const {
    return *(has(kSend) ? &state().progress.next : &state().tickets[context.ticket]);
  }
  // Peer p's part of the scratch.
  FERRY_SHARED void set_up(int p, const Turn& turn) const {
    scratch.moved[0][p] = scratch.moved[1][p] = 0;
    if (p != 0) return;
    const Progress& own = state().progress;
    const uint64_t finished = own.finished;
    const uint64_t next = own.next.sequence;
    scratch.credit_owed = own.credit_owed != 0;
    scratch.verdict.code = Fault::kNone;
    scratch.summary = {};
    scratch.earlier_finished = finished + 1 == turn.sequence;
    scratch.later_begun = !has(kSend) && next != turn.sequence + 1;
  }

  // Waits for the epoch of `earlier` operations ago, as one of slots x peers threads. They read
  // those of every slot, which spares waiting for the turn to be read first.
  template <class Epochs>
  FERRY_SHARED bool await_in_slot(int i, const Turn& turn, Epochs epochs_in, uint64_t earlier,
                                  bool wanted = true) const {
    const int in = small_quotient(i, context.peers);
    const int p = i - in * context.peers;
    uint64_t& epoch = epochs_in(inbox(in))[p];
    const uint64_t current = generation();
    const uint64_t halted_in = team.load_relaxed(state().progress.halted);
    const uint64_t seen = team.acquire(epoch);
    const uint64_t value = turn.sequence > earlier ? turn.sequence - earlier : 0;
    return wanted && (in != turn.slot || await(seen, halted_in != current, epoch, value, p));
  }

  FERRY_SHARED bool await_posts() const {
    if (!has(kSend) && turn_.claim != context.claim) [[unlikely]]
      return lose_ticket();
    return wait_in_slot([](Mailbox& mailbox) { return mailbox.posted; }, 0);
  }

  // Whether these headers describe one operation, with no fault. Copies them to `copy`, if given.
  FERRY_SHARED bool alike(const Header* posted, int count, Header* copy) const {
    const auto* words = reinterpret_cast<const int64_t*>(posted);
    return team.all(count * kHeaderWords, [&](int i) {
      const int word = i % kHeaderWords;
      const int64_t value = words[i];
      const int64_t first = words[word];
      if (copy != nullptr) reinterpret_cast<int64_t*>(copy)[i] = value;
      if (word == word_of(offsetof(Header, tokens))) return value >= 0 && value <= kMaxTokens;
      if (word == word_of(offsetof(Header, fault))) return value == Fault::kNone;
      return word >= Shape::kFields || value == first;
    });
  }
  FERRY_SHARED bool settle(bool agreed) const {
    if (!agreed)
      reject([&](Fault& fault) { find_fault(team, context, everyone, turn_.sequence, fault); });
    return agreed;
  }

  [[nodiscard]] FERRY_SHARED int slot() const { return turn_.slot; }

  [[nodiscard]] FERRY_SHARED Mailbox& mailbox(int peer, int slot) const {
    return *reinterpret_cast<Mailbox*>(context.segment[peer] + context.window.mailbox_offset(slot));
  }
  [[nodiscard]] FERRY_SHARED Mailbox& inbox(int slot) const {
    return *reinterpret_cast<Mailbox*>(context.own_segment + context.window.mailbox_offset(slot));
  }
  [[nodiscard]] FERRY_SHARED uint64_t generation() const { return state().progress.generation; }
  [[nodiscard]] FERRY_SHARED bool halted() const {
    return team.load_relaxed(state().progress.halted) == generation();
  }
  FERRY_SHARED bool note(bool fine) const {
    failed_ = failed_ || !fine;
    return fine;
  }
  FERRY_SHARED bool await(uint64_t seen, bool live, uint64_t& epoch, uint64_t value,
                          int peer) const {
    return live && (seen >= value || keep_waiting(team, context, epoch, value, peer, patience_));
  }

  static constexpr int word_of(size_t offset) { return static_cast<int>(offset / sizeof(int64_t)); }

  mutable Turn turn_{};
  mutable Patience patience_ = Patience::kDirect;

 private:
  // Graphs that hold single halves were replayed out of order, or the send step had halted.
  FERRY_SHARED bool lose_ticket() const {
    team.each(1, [&](int) { halt(team, context, {Fault::kLostTicket, context.rank}); });
    return note(false);
  }

  template <class Epochs>
  FERRY_SHARED bool wait_in_slot(Epochs epochs_in, uint64_t earlier) const {
    return note(team.all(context.slots * context.peers,
                         [&](int i) { return await_in_slot(i, turn_, epochs_in, earlier); }));
  }

  // The last team learns whether any has failed.
  FERRY_SHARED bool arrive(uint32_t& counter, int64_t row_bytes, bool ending) const {
    fenced_ = false;
    team.complete();
    if (ending) team.near_end();
    const Meeting meeting =
        team.meet(counter, [&] { return failed_ || scratch.summary.failed != 0; });
    team.beside(1, context.peers, [&](int p) {
      for (int way = 0; way < 2; ++way) {
        int32_t& rows = scratch.moved[way][p];
        if (rows != 0) team.accumulate(state().link_bytes[way][p], rows * row_bytes);
        rows = 0;
      }
    });
    note(!meeting.flagged);
    return meeting.last;
  }

  // Alike in all of a team's threads.
  mutable bool failed_ = false;    // This rank has halted.
  mutable bool rejected_ = false;  // The ranks have found a fault together.
  mutable bool fenced_ = false;    // Each thread p < ranks has fenced since the last read of a row.
};

}  // namespace ferry
