// Carries a batch of any size through a bounded window.
//
// Each rank's tokens are cut into one run for each channel, and each run into tiles. Lane i of a
// rank works with channel i of its peers alone, so no barrier spans a rank's CTAs. In round r every
// rank produces tile r into stage r % kStages, then consumes tile r - 1.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

// Every rank derives the same Rounds from the headers.
struct Rounds {
  int channels;
  int tile;  // Tokens.
  int count;
  int64_t stage_bytes;

  Rounds() = default;
  // `ring_bytes` holds at least kStages tokens: the host has checked.
  FERRY_DEVICE_FN Rounds(int64_t ring_bytes, int64_t token_bytes, int most_channels,
                         int largest_tile, int most_tokens) {
    const int64_t room = ring_bytes / (kStages * token_bytes);
    channels = static_cast<int>(std::min<int64_t>(most_channels, room));
    const int run = ceil_div(most_tokens, channels);
    count = ceil_div(run, static_cast<int>(std::min<int64_t>(largest_tile, room / channels)));
    tile = ceil_div(run, count);
    stage_bytes = tile * token_bytes;
  }

  // The tokens of a rank that has `tokens` in all.
  [[nodiscard]] FERRY_DEVICE_FN Span span(int tokens, int channel, int round) const {
    const Span run = share(tokens, channels, channel);
    const int done = std::min(run.count, round * tile);
    return {run.begin + done, std::min(tile, run.count - done)};
  }
  [[nodiscard]] FERRY_DEVICE_FN int64_t offset(int channel, int round) const {
    return (int64_t{channel} * kStages + round % kStages) * stage_bytes;
  }
};

// `announce` may give signals of its own for what a round has produced, beside those to the peers.
template <class Cta, class Produce, class Announce, class Consume>
FERRY_DEVICE_FN void run_rounds(const Operation<Cta>& op, const Rounds& rounds, Produce produce,
                                Announce announce, Consume consume) {
  const int channel = op.cta.index();
  const int me = op.context.peer;
  const auto epoch = [&](int round) { return round_epoch(op.sequence(), round); };
  for (int round = 0; round <= rounds.count; ++round) {
    if (round < rounds.count) {
      // The stage's last contents must have been read by everyone.
      if (round >= kStages && !op.wait(op.inbox().drained[channel], epoch(round - kStages))) return;
      produce(round);
      // One fence serves for what this round produced and for what the one before consumed. It
      // comes only once the writes are complete: that their source has been read is not enough.
      op.cta.complete_writes();
      if (!op.ok()) return;
      announce(round);
      op.cta.for_each(op.context.peers, [&](int p) {
        op.cta.fence();
        op.cta.store_relaxed(p, op.mailbox(p).filled[channel][me], epoch(round));
        if (round >= 2)
          op.cta.store_relaxed(p, op.mailbox(p).drained[channel][me], epoch(round - 2));
      });
    }
    if (round >= 1) {
      if (!op.wait(op.inbox().filled[channel], epoch(round - 1))) return;
      consume(round - 1);
    }
  }
}

template <class Cta, class Produce, class Consume>
FERRY_DEVICE_FN void run_rounds(const Operation<Cta>& op, const Rounds& rounds, Produce produce,
                                Consume consume) {
  run_rounds(op, rounds, produce, [](int /*round*/) {}, consume);
}

// Follows rounds whose `consume` writes to peers. It waits until all their writes are here.
template <class Cta>
FERRY_DEVICE_FN void close_rounds(const Operation<Cta>& op, const Rounds& rounds) {
  const int channel = op.cta.index();
  const uint64_t epoch = round_epoch(op.sequence(), rounds.count);
  op.cta.complete_writes();
  if (!op.ok()) return;
  op.cta.for_each(op.context.peers, [&](int p) {
    op.cta.release(p, op.mailbox(p).filled[channel][op.context.peer], epoch);
  });
  op.wait(op.inbox().filled[channel], epoch);
}

// One table covers a span for each peer by taking them in turn, which also keeps every link busy.
// So `ranks` x the longest span positions cover them all, and some stand for nothing.
struct Interleaved {
  int peer;
  int offset;  // Within the peer's span.
  int index;   // Negative past its end.

  FERRY_DEVICE_FN Interleaved(const Span* spans, int ranks, int position)
      : offset(quotient(position, ranks)) {
    peer = position - offset * ranks;
    index = offset < spans[peer].count ? spans[peer].begin + offset : -1;
  }
};

}  // namespace ferry
