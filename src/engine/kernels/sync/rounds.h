// Carries a batch of any size through a window of bounded size.
//
// Each rank's tokens are cut into one run for each *channel*, and each run into tiles. A channel is
// one CTA. It works only with the same channel of its peers, so no barrier spans a rank's CTAs. In
// round r every rank produces tile r into the next stage of the channel's ring, and consumes an
// earlier tile.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// One channel's rounds. Every rank derives the same from the headers.
struct Rounds {
  int channels;
  int tile;  // The most tokens in a tile.
  int count;
  int skipped = 0;  // How many tokens short of that the first tile is.
  int stages = kStages;
  int64_t stage_bytes;

  struct Limits {
    int64_t staging_bytes;  // It holds at least kOverlappedStages tokens: the host has checked.
    int64_t token_bytes;
    int channels;
    int tile;
  };

  Rounds() = default;
  // Each channel's first tile has another length. Otherwise all the channels would use the link in
  // the same part of every round, and leave it idle in the rest.
  FERRY_DEVICE_FN Rounds(const Limits& limits, int most_tokens, int channel)
      : stages(kOverlappedStages) {
    const int64_t room = limits.staging_bytes / (stages * limits.token_bytes);
    channels = static_cast<int>(std::min<int64_t>(limits.channels, room));
    const int run = ceil_div(most_tokens, channels);
    count = ceil_div(run, static_cast<int>(std::min<int64_t>(limits.tile, room / channels)));
    tile = ceil_div(run, count);
    stage_bytes = tile * limits.token_bytes;
    if (count == 1) return;
    skipped = quotient(tile * channel, channels);
    count = ceil_div(run + skipped, tile);
  }

  // The channel's tile in a round, for a rank that has `tokens` in all.
  [[nodiscard]] FERRY_DEVICE_FN Span span(int tokens, int channel, int round) const {
    const Span run = split(tokens, channels, channel);
    const int done = std::clamp(round * tile - skipped, 0, run.count);
    return {run.begin + done, std::min(run.count, (round + 1) * tile - skipped) - done};
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t offset(int channel, int round) const {
    return (int64_t{channel} * stages + round - quotient(round, stages) * stages) * stage_bytes;
  }
};

// Runs this CTA's channel through its rounds: tile r is produced, and then tile r - 1 consumed.
// `announce` may send further signals for what a round has produced, next to those to the peers.
template <class Cta, class Produce, class Announce, class Consume>
FERRY_DEVICE_FN void run_rounds(const Operation<Cta>& op, const Rounds& rounds, Produce produce,
                                Announce announce, Consume consume) {
  const int channel = op.cta.index();
  const int me = op.context.peer;
  const auto epoch = [&](int round) { return round_epoch(op.sequence(), round); };
  for (int round = 0; round <= rounds.count; ++round) {
    if (round < rounds.count) {
      // Every peer must have read what the stage last held.
      if (round >= kStages && !op.wait(op.own_mailbox().drained[channel], epoch(round - kStages)))
        return;
      produce(round);
      // One fence serves both for what this round produced and for what the one before consumed. It
      // must follow the completion of the writes: a bulk copy that has read its source may not have
      // written yet.
      op.cta.complete_writes();
      if (!op.ok()) return;
      announce(round);
      op.cta.for_each(op.context.peers, [&](int p) {
        op.cta.fence();
        // `filled` pairs with the peer's wait before `consume`, and publishes the tile. `drained`
        // pairs with its wait before `produce`, and orders this rank's reads before the stage's
        // reuse.
        op.cta.store_relaxed(p, op.mailbox(p).filled[channel][me], epoch(round));
        if (round >= 2)
          op.cta.store_relaxed(p, op.mailbox(p).drained[channel][me], epoch(round - 2));
      });
    }
    if (round >= 1) {
      if (!op.wait(op.own_mailbox().filled[channel], epoch(round - 1))) return;
      consume(round - 1);
    }
  }
}

template <class Cta, class Produce, class Consume>
FERRY_DEVICE_FN void run_rounds(const Operation<Cta>& op, const Rounds& rounds, Produce produce,
                                Consume consume) {
  run_rounds(op, rounds, produce, [](int /*round*/) {}, consume);
}

// Like run_rounds, but round r produces tile r and consumes tile r - 2 at the same time, so that
// the link and the SM's own memory work together. step(r, signal) does both, where there is such a
// tile. It must call signal(p) for each peer, at best on threads that hold up no barrier: that
// waits for a fence behind the writes of the round before.
template <class Cta, class Step>
FERRY_DEVICE_FN void run_overlapped_rounds(const Operation<Cta>& op, const Rounds& rounds,
                                           Step step) {
  const int channel = op.cta.index();
  const int me = op.context.peer;
  // No epoch is needed of a round before the first.
  const auto epoch = [&](int round) { return round < 0 ? 0 : round_epoch(op.sequence(), round); };
  for (int round = 0; round < rounds.count + 2; ++round) {
    Mailbox& own = op.own_mailbox();
    if (!op.wait_for_both(own.filled[channel], epoch(round - 2), own.drained[channel],
                          round < rounds.count ? epoch(round - kOverlappedStages) : 0)) {
      return;
    }
    step(round, [&](int p) {
      if (round == 0 || round > rounds.count) return;
      // These pair with the peer's wait above. `filled` publishes the tile that the round before
      // produced, and `drained` orders that round's reads before its stage's reuse.
      op.cta.fence();
      op.cta.store_relaxed(p, op.mailbox(p).filled[channel][me], epoch(round - 1));
      if (round >= 3) op.cta.store_relaxed(p, op.mailbox(p).drained[channel][me], epoch(round - 3));
    });
    op.cta.complete_writes();
    if (!op.ok()) return;
  }
}

// Ends rounds whose `consume` writes to peers, by waiting until all the peers' writes have landed
// here.
template <class Cta>
FERRY_DEVICE_FN void close_rounds(const Operation<Cta>& op, const Rounds& rounds) {
  const int channel = op.cta.index();
  const uint64_t epoch = round_epoch(op.sequence(), rounds.count);
  op.cta.complete_writes();
  if (!op.ok()) return;
  op.cta.for_each(op.context.peers, [&](int p) {
    // Pairs with the peer's wait just below, and publishes the rows of every round.
    op.cta.release(p, op.mailbox(p).filled[channel][op.context.peer], epoch);
  });
  op.wait(op.own_mailbox().filled[channel], epoch);
}

// Lets one list cover a span of items for each peer, by taking the peers in turn, which also keeps
// every link busy. Positions up to `ranks` x the longest span cover all the items, and those past
// the end of a shorter span stand for nothing.
struct Interleaved {
  int peer;
  int offset;  // The position within the peer's span.
  int index;   // The item, or -1 past the span's end.

  FERRY_DEVICE_FN Interleaved(const Span* spans, int ranks, int position)
      : offset(quotient(position, ranks)) {
    peer = position - offset * ranks;
    index = offset < spans[peer].count ? spans[peer].begin + offset : -1;
  }
};

}  // namespace ferry
