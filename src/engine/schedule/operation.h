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

#include "engine/calls.h"
#include "engine/scratch.h"

namespace ferry {

template <class Team>
FERRY_SHARED_COLD void halt(const Team& team, const Context& context, const Fault& fault) {
  Progress& progress = reinterpret_cast<Control*>(context.segment[context.rank])->state.progress;
  // The first reason stands. Only the last team reads it, having acquired this one's work.
  if (!team.claim(progress.halted, progress.generation)) return;
  progress.fault = fault;
  if (fault.op == 0) progress.fault.op = context.op;
}

// The slow side of a wait. Returns whether `epoch` reached `value`, and halts this rank if not.
template <class Team>
FERRY_SHARED_COLD bool keep_waiting(const Team& team, const Context& context, uint64_t& epoch,
                                    uint64_t value, int peer) {
  Control& control = *reinterpret_cast<Control*>(context.segment[context.rank]);
  Progress& progress = control.state.progress;
  uint64_t deadline = 0;
  for (typename Team::Waiter waiter(team);;) {
    const bool overdue = waiter.pause();
    // Read before the epoch: a peer releases all that it ever will before it says that it halted.
    const bool peer_halted = overdue && team.acquire(control.halted[peer]) >= progress.generation;
    if (team.acquire(epoch) >= value) return true;
    if (!overdue) continue;
    if (team.load_relaxed(progress.halted) == progress.generation) return false;
    if (deadline == 0) deadline = team.now() + context.timeout_ns;
    if (peer_halted) {
      halt(team, context, control.last_words[peer]);
    } else if (team.load_relaxed(context.report->abort) == progress.generation) {
      halt(team, context, {Fault::kInterrupted, context.rank, {}});
    } else if (team.now() > deadline) {
      halt(team, context, {Fault::kLate, peer, {context.rank}});
    } else {
      continue;
    }
    return false;
  }
}

// Blames the first rank that differs from the commonest value of a field, if one does.
FERRY_SHARED Fault find_mismatch(const Header* headers, int ranks, int field) {
  int usual = 0;
  for (int p = 0, most = 0; p < ranks; ++p) {
    int alike = 0;
    for (int q = 0; q < ranks; ++q) {
      alike += headers[q].shape.field[field] == headers[p].shape.field[field] ? 1 : 0;
    }
    if (alike > most) {
      most = alike;
      usual = p;
    }
  }
  const int64_t expected = headers[usual].shape.field[field];
  for (int p = 0; p < ranks; ++p) {
    const int64_t value = headers[p].shape.field[field];
    if (value != expected) return {Fault::kMismatch, p, {field, value, usual, expected}};
  }
  return {};
}

// A function of the headers alone, so every team of every rank finds the same fault.
template <class Team>
FERRY_SHARED_COLD void find_fault(const Header* headers, int ranks, Fault& fault) {
  fault = find_mismatch(headers, ranks, Shape::kOp);
  for (int p = 0; p < ranks && fault.code == Fault::kNone; ++p) {
    fault = headers[p].fault;
    if (headers[p].tokens < 0 || headers[p].tokens > kMaxTokens) {
      fault = {Fault::kOutOfBounds, p, {headers[p].tokens, kMaxTokens}};
    }
  }
  for (int field = 0; field < Shape::kFields && fault.code == Fault::kNone; ++field) {
    fault = find_mismatch(headers, ranks, field);
  }
}

template <class Team>
class Operation {
 public:
  FERRY_SHARED Operation(Team& team, const Context& context, OperationScratch& scratch,
                         Header* headers)
      : team(team), context(context), scratch(scratch), headers(headers) {
    const State& own = state();
    turn_ = has(kSend) ? own.progress.next : own.tickets[context.ticket];
    generation_ = own.progress.generation;
    // The barrier of the first wait covers these.
    team.spread(context.ranks, [&](int p) {
      scratch.moved[0][p] = scratch.moved[1][p] = 0;
      if (p == 0) scratch.verdict.code = Fault::kNone;
    });
  }

  Team& team;
  const Context& context;
  OperationScratch& scratch;
  Header* headers;  // Every rank's, once `agree` has returned.

  [[nodiscard]] FERRY_SHARED bool has(Step step) const { return (context.steps & step) != 0; }
  [[nodiscard]] FERRY_SHARED uint64_t sequence() const { return turn_.sequence; }
  [[nodiscard]] FERRY_SHARED Control& control(int rank) const {
    return *reinterpret_cast<Control*>(context.segment[rank]);
  }
  [[nodiscard]] FERRY_SHARED State& state() const { return control(context.rank).state; }
  [[nodiscard]] FERRY_SHARED Mailbox& mailbox(int rank) const {
    return *reinterpret_cast<Mailbox*>(slot(rank));
  }
  [[nodiscard]] FERRY_SHARED Mailbox& inbox() const { return mailbox(context.rank); }
  [[nodiscard]] FERRY_SHARED int32_t* counts(int rank, int source) const {
    return reinterpret_cast<int32_t*>(slot(rank) + sizeof(Mailbox)) + int64_t{source} * kMaxBins;
  }
  [[nodiscard]] FERRY_SHARED std::byte* window(int rank) const {
    return slot(rank) + context.window.share_offset;
  }

  // Any one thread may call this.
  FERRY_SHARED void fail(const Fault& fault) const { halt(team, context, fault); }

  // Acquires epochs[p] >= value for each p < n. False if this rank has halted, then or before.
  FERRY_SHARED bool wait(uint64_t* epochs, int n, uint64_t value, bool own_teams = false) const {
    return team.all(n, [&](int p) {
      const bool live = !halted();
      if (team.acquire(epochs[p]) >= value || !live) return live;
      return keep_waiting(team, context, epochs[p], value, own_teams ? context.rank : p);
    });
  }
  FERRY_SHARED bool wait(uint64_t* epochs, uint64_t value) const {
    return wait(epochs, context.ranks, value);
  }

  // Releases this rank's entry of an array of epochs in every mailbox. It must follow a barrier.
  template <class Epochs>
  FERRY_SHARED void signal(Epochs epochs_in, uint64_t value) const {
    team.spread(context.ranks,
                [&](int p) { team.release(p, epochs_in(mailbox(p))[context.rank], value); });
  }

  FERRY_SHARED bool begin() const {
    const auto depth = static_cast<uint64_t>(context.depth);
    return wait(inbox().credit, turn_.sequence > depth ? turn_.sequence - depth : 0);
  }

  // One team calls this. `amend(header)` adds what only the device knows.
  template <class Amend>
  FERRY_SHARED void write_header(const Header& header, Amend amend) const {
    auto* words = reinterpret_cast<int64_t*>(headers);
    team.each(kHeaderWords,
              [&](int i) { words[i] = reinterpret_cast<const int64_t*>(&header)[i]; });
    team.each(1, [&](int) { amend(headers[0]); });
    team.spread(context.ranks * kHeaderWords, [&](int i) {
      Header& copy = mailbox(i / kHeaderWords).header[context.rank];
      reinterpret_cast<int64_t*>(&copy)[i % kHeaderWords] = words[i % kHeaderWords];
    });
  }

  // Every team calls this. It is true in the last, which has acquired the others' writes, so that
  // its release covers them all.
  FERRY_SHARED bool post(int64_t row_bytes) const {
    flush_link_bytes(row_bytes);
    if (!team.last(state().arrived[0])) return false;
    if (!live()) {
      if (!has(kReceive)) announce();  // Otherwise other teams are still at work.
      return true;
    }
    team.spread(context.ranks, [&](int p) {
      if (p == 0) {
        const uint64_t next_slot = turn_.slot + 1;
        state().tickets[context.ticket] = turn_;
        state().progress.next = {turn_.sequence + 1,
                                 next_slot == static_cast<uint64_t>(context.depth) ? 0 : next_slot};
      }
      team.release(p, mailbox(p).posted[context.rank], turn_.sequence);
    });
    return true;
  }

  // Acquires every peer's `posted`. `also` runs beside the reading of their headers, and must
  // trust nothing that it reads.
  template <class Also>
  FERRY_SHARED bool agree(Also also) const {
    if (!wait(inbox().posted, turn_.sequence)) return false;
    const Header* posted = inbox().header;
    also();
    const bool sound = team.all(context.ranks * kHeaderWords, [&](int i) {
      const int word = i % kHeaderWords;
      const int64_t value = reinterpret_cast<const int64_t*>(posted)[i];
      const int64_t first = reinterpret_cast<const int64_t*>(posted)[word];
      reinterpret_cast<int64_t*>(headers)[i] = value;
      if (word == offsetof(Header, tokens) / sizeof value) return value >= 0 && value <= kMaxTokens;
      if (word == offsetof(Header, fault) / sizeof value) return value == Fault::kNone;
      return word >= Shape::kFields || value == first;
    });
    if (!sound) reject([&](Fault& fault) { find_fault<Team>(headers, context.ranks, fault); });
    return sound;
  }

  // Ends the operation with a fault that every rank finds too. It sticks unless all their hosts
  // are waiting to raise it.
  template <class Find>
  FERRY_SHARED void reject(Find find) const {
    team.each(1, [&](int) {
      find(scratch.verdict);
      for (int p = 0; p < context.ranks; ++p) {
        if (headers[p].host_waits == 0) return fail(scratch.verdict);
      }
    });
  }

  // Every team calls this. True in the last, which must then call `succeeded` and `finish`.
  FERRY_SHARED bool last_to_receive(int64_t row_bytes) const {
    flush_link_bytes(row_bytes);
    return team.last(state().arrived[1]);
  }

  [[nodiscard]] FERRY_SHARED bool succeeded() const {
    return team.all(1, [&](int) { return !halted() && scratch.verdict.code == Fault::kNone; });
  }

  // `fenced` says that each thread p < ranks has just called team.fence().
  FERRY_SHARED void finish(bool fenced = false) const {
    if (!live()) return announce();
    team.spread(context.ranks, [&](int p) {
      if (!fenced) team.fence();
      team.store_relaxed(p, mailbox(p).credit[context.rank], turn_.sequence);
    });
  }

  // Waits until every peer has finished, and so reads this rank's heap no more.
  FERRY_SHARED void release() const {
    if (!wait(inbox().credit, turn_.sequence)) announce();
  }

  // Wakes the host, if it is listening. It must follow a barrier.
  FERRY_SHARED void answer() const {
    if (context.call == 0) return;
    team.each(1, [&](int) {
      context.report->verdict = scratch.verdict;
      team.release(context.rank, context.report->answered, context.call);
    });
  }

  // Tells the peers and the host that this rank has halted. No team moves a row after this.
  FERRY_SHARED void announce() const {
    Progress& progress = state().progress;
    if (team.all(1, [&](int) { return progress.announced == generation_; })) return;
    team.each(context.ranks, [&](int p) {
      control(p).last_words[context.rank] = progress.fault;
      team.release(p, control(p).halted[context.rank], generation_);
      // Later kernels may overwrite an input that this rank lent. This pairs with the fence in
      // Combine::distrust_halted_lenders: a peer that read such bytes also sees the halt.
      team.fence();
    });
    team.each(1, [&](int) {
      progress.announced = generation_;
      context.report->fault = progress.fault;
      team.release(context.rank, context.report->halted, generation_);
    });
  }

  [[nodiscard]] FERRY_SHARED bool has_halted(int peer) const {
    return team.acquire(control(context.rank).halted[peer]) >= generation_;
  }

 private:
  [[nodiscard]] FERRY_SHARED std::byte* slot(int rank) const {
    return context.segment[rank] + WindowLayout::kSlotsOffset +
           static_cast<int64_t>(turn_.slot) * context.window.slot_stride;
  }
  [[nodiscard]] FERRY_SHARED bool halted() const {
    return team.load_relaxed(state().progress.halted) == generation_;
  }
  [[nodiscard]] FERRY_SHARED bool live() const {
    return team.all(1, [&](int) { return !halted(); });
  }

  // Follows the barrier of the last table.
  FERRY_SHARED void flush_link_bytes(int64_t row_bytes) const {
    team.spread(context.ranks, [&](int p) {
      for (int way = 0; way < 2; ++way) {
        int32_t& rows = scratch.moved[way][p];
        if (rows != 0) team.accumulate(state().link_bytes[way][p], rows * row_bytes);
        rows = 0;
      }
    });
  }

  Turn turn_{};
  uint64_t generation_ = 0;
};

}  // namespace ferry
