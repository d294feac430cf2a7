// Carries a batch of any size through a bounded window.
//
// Each rank's tokens are cut into one run for each lane, and each run into tiles. Lane i of a rank
// works with lane i of its peers alone, so no barrier spans a rank's teams. In round r every rank
// produces tile r into stage r % kStages, then consumes tile r - 1.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// Every rank derives the same Rounds from the headers.
struct Rounds {
  int lanes;
  int tile;  // Tokens.
  int count;
  int64_t stage_bytes;

  Rounds() = default;
  // `ring_bytes` holds at least kStages tokens: the host has checked.
  FERRY_SHARED Rounds(int64_t ring_bytes, int64_t token_bytes, int most_lanes, int largest_tile,
                      int most_tokens) {
    const int64_t room = ring_bytes / (kStages * token_bytes);
    lanes = static_cast<int>(std::min<int64_t>(most_lanes, room));
    const int run = ceil_div(most_tokens, lanes);
    count = ceil_div(run, static_cast<int>(std::min<int64_t>(largest_tile, room / lanes)));
    tile = ceil_div(run, count);
    stage_bytes = tile * token_bytes;
  }

  // The tokens of a rank that has `tokens` in all.
  [[nodiscard]] FERRY_SHARED Span span(int tokens, int lane, int round) const {
    const Span run = share(tokens, lanes, lane);
    const int done = std::min(run.count, round * tile);
    return {run.begin + done, std::min(tile, run.count - done)};
  }
  [[nodiscard]] FERRY_SHARED int64_t offset(int lane, int round) const {
    return (int64_t{lane} * kStages + round % kStages) * stage_bytes;
  }
};

// `announce` may give signals of its own for what a round has produced, beside those to the peers.
template <class Team, class Produce, class Announce, class Consume>
FERRY_SHARED void run_rounds(const Operation<Team>& op, const Rounds& rounds, Produce produce,
                             Announce announce, Consume consume) {
  const int lane = op.team.index();
  const int me = op.context.peer;
  const auto epoch = [&](int round) { return round_epoch(op.sequence(), round); };
  for (int round = 0; round <= rounds.count; ++round) {
    if (round < rounds.count) {
      // The stage's last contents must have been read by everyone.
      if (round >= kStages && !op.wait(op.inbox().drained[lane], epoch(round - kStages))) return;
      produce(round);
      // One fence serves for what this round produced and for what the one before consumed. It
      // comes only once the writes are complete: that their source has been read is not enough.
      op.team.complete();
      if (!op.sound()) return;
      announce(round);
      op.team.spread(op.context.peers, [&](int p) {
        op.team.fence();
        op.team.store_relaxed(p, op.mailbox(p).filled[lane][me], epoch(round));
        if (round >= 2) op.team.store_relaxed(p, op.mailbox(p).drained[lane][me], epoch(round - 2));
      });
    }
    if (round >= 1) {
      if (!op.wait(op.inbox().filled[lane], epoch(round - 1))) return;
      consume(round - 1);
    }
  }
}

template <class Team, class Produce, class Consume>
FERRY_SHARED void run_rounds(const Operation<Team>& op, const Rounds& rounds, Produce produce,
                             Consume consume) {
  run_rounds(op, rounds, produce, [](int /*round*/) {}, consume);
}

// Follows rounds whose `consume` writes to peers. It waits until all their writes are here.
template <class Team>
FERRY_SHARED void close_rounds(const Operation<Team>& op, const Rounds& rounds) {
  const int lane = op.team.index();
  const uint64_t epoch = round_epoch(op.sequence(), rounds.count);
  op.team.complete();
  if (!op.sound()) return;
  op.team.spread(op.context.peers, [&](int p) {
    op.team.release(p, op.mailbox(p).filled[lane][op.context.peer], epoch);
  });
  op.wait(op.inbox().filled[lane], epoch);
}

// One table covers a span for each peer by taking them in turn, which also keeps every link busy.
// So `ranks` x the longest span positions cover them all, and some stand for nothing.
struct Interleaved {
  int peer;
  int offset;  // Within the peer's span.
  int index;   // Negative past its end.

  FERRY_SHARED Interleaved(const Span* spans, int ranks, int position)
      : offset(quotient(position, ranks)) {
    peer = position - offset * ranks;
    index = offset < spans[peer].count ? spans[peer].begin + offset : -1;
  }
};

}  // namespace ferry
