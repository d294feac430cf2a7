// The slow paths of the protocol: waiting, giving up, and finding whom to blame.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

template <class Team>
FERRY_SHARED_COLD void halt(const Team team, const Context& context, const Fault& fault) {
  Progress& progress = context.control().state.progress;
  // The first reason stands. Only the last team reads it, having acquired this one's work.
  if (!team.claim(progress.halted, progress.generation)) return;
  progress.fault = fault;
  if (fault.op == 0) progress.fault.op = context.op;
}

// Tells the peers, the host and the proxy that this rank has halted. No team moves a row after
// this.
template <class Team>
FERRY_SHARED_COLD void announce_halt(const Team team, const Context& context) {
  Progress& progress = context.control().state.progress;
  if (team.all(1, [&](int) { return progress.announced == progress.generation; })) return;
  team.each(context.peers, [&](int p) {
    Control& control = *reinterpret_cast<Control*>(context.segment[p]);
    control.last_words[context.peer] = progress.fault;
    team.release(p, control.halted[context.peer], progress.generation);
    // Later kernels may overwrite an input that this rank lent. This pairs with the fence in
    // distrust_halted_lenders: a peer that read such bytes also sees the halt.
    team.fence();
  });
  team.each(1, [&](int) {
    progress.announced = progress.generation;
    context.report->fault = progress.fault;
    team.release(context.peer, context.report->halted, progress.generation);
    team.nudge();
  });
}

// Across nodes, a rank may be waiting for one that is itself waiting. Each step further from the
// cause of a delay is given longer, so that the first to give up is one that knows the culprit.
enum class Patience : uint8_t { kDirect, kOneStep, kTwoSteps, kThreeSteps };

FERRY_SHARED uint64_t nanoseconds(Patience patience, uint64_t timeout) {
  return timeout + static_cast<int>(patience) * (timeout / 4 + 500'000'000);
}

// What a wait knows of the rank that it waits for. Neighbours are numbered after the peers.
struct Awaited {
  int rank;
  uint64_t* halted;
  const Fault* last_words;

  static constexpr int neighbour(int index) { return kMaxPeers + index; }

  static FERRY_SHARED Awaited of(const Context& context, int who) {
    if (who < kMaxPeers) {
      Control& control = context.control();
      return {context.rank_of(who), &control.halted[who], &control.last_words[who]};
    }
    Notice& notice = context.reach.board.notice(who - kMaxPeers);
    return {context.reach.map->neighbour[who - kMaxPeers], &notice.halted, &notice.last_words};
  }
};

template <class Team>
FERRY_SHARED bool spin_until(const Team team, const Context& context, uint64_t& epoch,
                             uint64_t value, int who, Patience patience) {
  Progress& progress = context.control().state.progress;
  uint64_t deadline = 0;
  for (typename Team::Waiter waiter(team);;) {
    if (!waiter.pause()) {
      if (team.acquire(epoch) >= value) return true;
      continue;
    }
    // Read before the epoch: a rank releases all that it ever will before it says that it halted.
    const Awaited other = Awaited::of(context, who);
    const auto lost = static_cast<int64_t>(team.acquire(context.report->lost));
    const bool halted = team.acquire(*other.halted) >= progress.generation;
    if (team.acquire(epoch) >= value) return true;
    if (team.load_relaxed(progress.halted) == progress.generation) return false;
    if (deadline == 0) deadline = team.now() + nanoseconds(patience, context.timeout_ns);
    // Once a rank is lost, others close or give up because of it.
    if (lost != 0) {
      halt(team, context, {Fault::kLost, lost - 1});
    } else if (halted) {
      halt(team, context, *other.last_words);
    } else if (team.load_relaxed(context.report->abort) == progress.generation) {
      halt(team, context, {Fault::kInterrupted, context.rank, {}});
    } else if (team.now() > deadline) {
      halt(team, context, {Fault::kLate, other.rank, {context.rank}});
    } else {
      continue;
    }
    return false;
  }
}

// The slow side of a wait. Returns whether `epoch` reached `value`, and halts this rank if not.
template <class Team>
FERRY_SHARED_COLD bool keep_waiting(const Team team, const Context& context, uint64_t& epoch,
                                    uint64_t value, int who, Patience patience) {
  // The teams wait for much the same, so the first keeps the account. But any one may be the team
  // that awaits the counts.
  const bool accounts = team.index() == 0 || (context.steps & kCount) != 0;
  const bool timed =
      (context.waited != nullptr || context.traced()) && accounts && who != context.peer;
  const uint64_t start = timed ? team.now() : 0;
  const bool reached = spin_until(team, context, epoch, value, who, patience);
  if (!timed) return reached;
  const uint64_t elapsed = team.now() - start;
  const int rank = Awaited::of(context, who).rank;
  if (context.waited != nullptr) team.accumulate(context.waited[rank], elapsed);
  if (context.traced()) team.accumulate(context.probe.ledger->waited[rank], elapsed);
  return reached;
}

// Blames the first rank that differs from the commonest value of a field, if one does.
FERRY_SHARED Fault find_mismatch(const Header* headers, int ranks, int field) {
  int usual = 0;
  for (int p = 0, most = 0; p < ranks && 2 * most < ranks; ++p) {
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
FERRY_SHARED_COLD void find_fault(const Team team, const Context& context, const Header* headers,
                                  uint64_t sequence, Fault& fault) {
  const int ranks = context.ranks;
  fault = find_mismatch(headers, ranks, Shape::kOp);
  if (fault.code != Fault::kNone) {
    const auto [field, op, other, expected] = fault.value;
    fault = {Fault::kOutOfStep, fault.rank, {op, other, expected, static_cast<int64_t>(sequence)}};
    State& state = context.control().state;
    if (!team.claim(state.tabled, sequence)) return;
    for (int p = 0; p < ranks; ++p) {
      context.report->ops[p] = static_cast<uint8_t>(headers[p].shape.field[Shape::kOp]);
    }
    team.release(context.peer, context.report->tabled, sequence);
  }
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

}  // namespace ferry
