// Carries a batch of any size through a bounded window.
//
// Each rank's tokens are cut into one run for each lane, and each run into tiles. Lane i of a rank
// works with lane i of its peers alone, so no barrier spans a rank's teams. In round r every rank
// produces tile r into stage r % kStages, then consumes tile r - 1.
#pragma once

#include <algorithm>

#include "engine/schedule/operation.h"

namespace ferry {

// Every rank derives the same Rounds from the headers.
struct Rounds {
  int lanes;
  int tile;  // Tokens.
  int count;
  int64_t stage_bytes;

  // `ring_bytes` holds at least kStages tokens: the host has checked.
  FERRY_SHARED Rounds(int64_t ring_bytes, int64_t token_bytes, int most_lanes, int largest_tile,
                      int most_tokens) {
    const int64_t room = ring_bytes / (kStages * token_bytes);
    lanes = static_cast<int>(std::min<int64_t>(most_lanes, room));
    tile = static_cast<int>(std::min<int64_t>(largest_tile, room / lanes));
    count = ceil_div(ceil_div(most_tokens, lanes), tile);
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

// `produce(round)` and `consume(round)` each end in a barrier.
template <class Team, class Produce, class Consume>
FERRY_SHARED void run_rounds(const Operation<Team>& op, const Rounds& rounds, Produce produce,
                             Consume consume) {
  const int lane = op.team.index();
  const auto epoch = [&](int round) { return round_epoch(op.sequence(), round); };
  for (int round = 0; round <= rounds.count; ++round) {
    if (round < rounds.count) {
      // The stage's last contents must have been read by everyone.
      if (round >= kStages && !op.wait(op.inbox().drained[lane], epoch(round - kStages))) return;
      produce(round);
    }
    // One release serves for what this round produced and for what the one before consumed. It
    // comes only once the writes are complete: that their source has been read is not enough.
    op.team.complete();
    op.team.spread(op.context.ranks, [&](int p) {
      if (round == rounds.count) return;
      Mailbox& mailbox = op.mailbox(p);
      op.team.fence();
      op.team.store_relaxed(p, mailbox.filled[lane][op.context.rank], epoch(round));
      if (round >= 2) {
        op.team.store_relaxed(p, mailbox.drained[lane][op.context.rank], epoch(round - 2));
      }
    });
    if (round >= 1) {
      if (!op.wait(op.inbox().filled[lane], epoch(round - 1))) return;
      consume(round - 1);
    }
  }
}

// Lays the peers' spans end to end, so that one table can cover them all.
template <class Team>
class Spans {
 public:
  struct Item {
    int peer;
    int offset;  // Within the peer's span.
    int index;
  };

  template <class SpanOf>
  FERRY_SHARED Spans(const Operation<Team>& op, SpanOf span_of) : spans_(op.scratch.spans) {
    op.team.each(op.context.ranks, [&](int p) { op.scratch.spans[p] = span_of(p); });
    for (int p = 0; p < op.context.ranks; ++p) total_ += spans_[p].count;
    op.team.each(0, [](int) {});  // Nobody rewrites the spans before everybody has added them up.
  }

  [[nodiscard]] FERRY_SHARED int total() const { return total_; }
  [[nodiscard]] FERRY_SHARED Item operator[](int position) const {
    int peer = 0;
    for (; position >= spans_[peer].count; ++peer) position -= spans_[peer].count;
    return {peer, position, spans_[peer].begin + position};
  }

 private:
  const Span* spans_;
  int total_ = 0;
};

// Calls body(span) on consecutive pieces of `whole` that have at most `most` items.
template <class Body>
FERRY_SHARED void in_pieces(Span whole, int most, Body body) {
  for (int done = 0; done < whole.count; done += most) {
    body(Span{whole.begin + done, std::min(most, whole.count - done)});
  }
}

}  // namespace ferry
