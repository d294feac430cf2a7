// Deals out a node's work to its lanes. An *item* is one tile of one wave, and takes one round.
//
// Every lane takes its items in the order of their tiles. An item waits only for the same lane of
// its peers, and for work that belongs to items of earlier tiles, on any node: Tiles::lead is
// neither 0 nor the whole ring. So the earliest unfinished item can always go on.
#pragma once

#include "engine/kernels/sync/rounds.h"

namespace ferry {

struct Items {
  struct Item {
    int tile;
    int wave;
  };

  int tiles;  // Of the group's longest batch.
  int waves;
  int lane;
  Rounds rounds;  // Of this lane.

  // `longest` is at least 1, and the window holds kStages tokens: the host has checked.
  FERRY_SHARED Items(const Context& context, const Tiles& cut, int longest, int64_t token_bytes,
                     int lane)
      : tiles(cut.count(longest)), waves(context.reach.waves), lane(lane) {
    rounds.tile = cut.longest(longest);
    rounds.stage_bytes = rounds.tile * token_bytes;
    const int64_t room =
        context.window.share_bytes * context.slots / (kStages * rounds.stage_bytes);
    const bool small = longest <= context.reach.small_batch;
    rounds.lanes = static_cast<int>(
        std::min<int64_t>(small ? context.reach.small_lanes : context.lanes, room));
    rounds.count = ceil_div(std::max(tiles * waves - lane, 0), rounds.lanes);
  }

  [[nodiscard]] FERRY_SHARED bool idle() const { return lane >= rounds.lanes; }

  // The waves turn from round to round, since wave 0 has the most to do.
  [[nodiscard]] FERRY_SHARED Item at(int round) const {
    const int index = round * rounds.lanes + lane;
    const int tile = quotient(index, waves);
    return {tile, (index + quotient(tile * waves, rounds.lanes)) % waves};
  }
};

}  // namespace ferry
