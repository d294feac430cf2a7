// Deals an internode operation's work to a node's channels. An *item* is one tile of one wave
// (protocol/network.h), and takes one round.
//
// This cannot deadlock. Every channel takes its items in the order of their tiles. An item waits
// only for the same channel of its peers, and for work that belongs to items of earlier tiles, on
// any node, because Tiles::lead is neither 0 nor the whole ring. So the earliest unfinished item
// can always go on.
#pragma once

#include "engine/kernels/sync/rounds.h"

namespace ferry {

struct Items {
  struct Item {
    int tile;
    int wave;
  };

  int tiles;  // How many tiles the group's longest batch has.
  int waves;
  int channel;
  Rounds rounds;  // This channel's rounds.

  // `longest` is at least 1, and the staging area holds kStages tokens: the host has checked.
  template <class Cta>
  FERRY_DEVICE_FN Items(const Operation<Cta>& op, const Tiles& cut, int longest,
                        int64_t token_bytes)
      : tiles(cut.count(longest)), waves(op.context.net.waves), channel(op.cta.index()) {
    rounds.tile = cut.longest(longest);
    rounds.stage_bytes = rounds.tile * token_bytes;
    const int64_t room = op.context.window.staging_bytes / (kStages * rounds.stage_bytes);
    rounds.channels = static_cast<int>(std::min<int64_t>(op.scratch.summary.channels(), room));
    rounds.count = ceil_div(std::max(tiles * waves - channel, 0), rounds.channels);
  }

  [[nodiscard]] FERRY_DEVICE_FN bool idle() const { return channel >= rounds.channels; }

  // A channel's wave changes from round to round, since wave 0 has the most to do.
  [[nodiscard]] FERRY_DEVICE_FN Item at(int round) const {
    const int index = round * rounds.channels + channel;
    const int tile = quotient(index, waves);
    return {tile, (index + quotient(tile * waves, rounds.channels)) % waves};
  }
};

}  // namespace ferry
