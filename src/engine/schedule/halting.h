// The slow paths of the protocol: waiting, giving up, and finding whom to blame.
#pragma once

#include "engine/calls.h"

namespace ferry {

template <class Team>
FERRY_SHARED_COLD void halt(const Team team, const Context& context, const Fault& fault) {
  Progress& progress = reinterpret_cast<Control*>(context.segment[context.rank])->state.progress;
  // The first reason stands. Only the last team reads it, having acquired this one's work.
  if (!team.claim(progress.halted, progress.generation)) return;
  progress.fault = fault;
  if (fault.op == 0) progress.fault.op = context.op;
}

// The slow side of a wait. Returns whether `epoch` reached `value`, and halts this rank if not.
template <class Team>
FERRY_SHARED_COLD bool keep_waiting(const Team team, const Context& context, uint64_t& epoch,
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

}  // namespace ferry
