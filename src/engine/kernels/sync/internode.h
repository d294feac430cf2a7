// What the protocol of ../operation.h gains when the group spans nodes:
//
//   begin     also waits for every neighbour's credit
//   post      also sends the header and counts to every neighbour, after any early chunks
//   agree     first hands the peers the headers and counts of the ranks that this one carries
//   finish    also gives every neighbour credit
//
// Handing over is a barrier of the node, and a rank runs one launch at a time. So past it no other
// operation is using any peer's window, and the rounds take all of it.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Team>
class Across : public Operation<Team> {
  using Base = Operation<Team>;

 public:
  using Base::context;
  using Base::sequence;
  using Base::team;

  FERRY_SHARED Across(Team& team, const Context& context, OperationScratch& scratch,
                      Header* headers)
      : Base(team, context, scratch, headers),
        reach(context.reach),
        map(Carver(team.scratch()), context) {
    this->everyone = all_headers(context.peer);
    const Map& whole = *reach.map;
    team.each(reach.waves * context.peers, [&](int i) {  // There is a seat for every rank.
      map.source[i] = whole.source[i];
      if (i < context.ranks) map.node[i] = whole.node[i];
      if (i < context.ranks) map.seat[i] = whole.seat[i];
      if (i < reach.nodes) map.relay[i] = whole.relay[i];
      if (i < reach.waves) map.carried[i] = whole.carried[i];
    });
  }

  const Reach& reach;
  const MapScratch map;

  [[nodiscard]] FERRY_SHARED Pigeonhole& hole(int neighbour) const {
    return reach.board.hole(this->slot(), neighbour);
  }
  [[nodiscard]] FERRY_SHARED std::byte* ring(std::byte* box, int neighbour) const {
    return reach.ring(box, this->slot(), neighbour);
  }
  // The rank that a peer carries in a wave, or -1.
  [[nodiscard]] FERRY_SHARED int source(int wave, int peer) const {
    return map.source[wave * context.peers + peer];
  }
  [[nodiscard]] FERRY_SHARED int tokens_of(int rank) const {
    return rank < 0 ? 0 : map.tokens[rank];
  }
  // In a peer's mailbox: every rank's counts for this node's bins.
  [[nodiscard]] FERRY_SHARED int32_t* node_counts(int peer) const {
    return reinterpret_cast<int32_t*>(all_headers(peer) + context.ranks);
  }

  // Acquires epoch_in(hole(neighbour_of(i))) >= value for each i < n that has a neighbour.
  template <class NeighbourOf, class EpochIn>
  FERRY_SHARED bool wait_for(int n, NeighbourOf neighbour_of, EpochIn epoch_in, uint64_t value,
                             Patience patience) const {
    return this->note(team.all(n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour < 0) return true;
      uint64_t& epoch = epoch_in(hole(neighbour));
      const int who = neighbour == reach.self() ? context.peer : Awaited::neighbour(neighbour);
      return !this->halted() && (team.acquire(epoch) >= value ||
                                 keep_waiting(team, context, epoch, value, who, patience));
    }));
  }

  // One thread calls this. Like a release, it covers all that precedes the last barrier.
  FERRY_SHARED void order(Message message, int neighbour, int64_t bytes, int doorbell = -1) const {
    const uint64_t number = team.accumulate(this->state().orders, 1) + 1;
    Order& order = reach.board.order(number);
    message.slot = static_cast<uint16_t>(this->slot());
    order.message = message;
    order.bytes = bytes;
    order.neighbour = neighbour;
    order.doorbell = doorbell;
    order.generation = this->generation();
    team.release(context.peer, order.number, number);
    team.nudge();
    if (context.traced() && message.kind == Message::kChunk) {
      team.accumulate(context.probe.ledger->sent[neighbour], bytes);
    }
  }

  FERRY_SHARED bool begin() const {
    const uint64_t earlier = sequence() - std::min<uint64_t>(sequence(), context.slots);
    return Base::begin() &&
           wait_for_all([](Pigeonhole& hole) -> uint64_t& { return hole.credit; }, earlier);
  }

  // Every team calls this. The manifest's `bins` counts are in place, and so is the peers' header.
  FERRY_SHARED void post(int64_t row_bytes, int bins, bool then_agrees = false) const {
    if (!Base::post(row_bytes, then_agrees) || this->failed()) return;
    copy_header(this->inbox().header[context.peer], hole(reach.self()).manifest.header);
    team.barrier();
    team.each(1, [&](int) {
      // The stream waits here, with no kernel running, for all that the network brings unasked.
      uint64_t& silent = reach.board.doorbells().silent[context.ticket];
      if (!then_agrees) team.store_relaxed(context.peer, silent, sequence() << 1 | 1);
      order({Message::kPost, 0, 0, sequence(), 0}, 0, Manifest::bytes(bins),
            then_agrees ? -1 : context.ticket);
    });
  }

  // Waits for no rank's receive half. `hand_over_counts` is for the team that hands over.
  template <class HandOver>
  FERRY_SHARED bool relay(HandOver hand_over_counts) const {
    if (!this->await_posts()) return false;
    if (team.index() != 0) return true;
    uint64_t& own = this->inbox().relayed[context.peer];
    if (team.all(1, [&](int) { return team.acquire(own) >= sequence(); })) return true;

    if (!wait_for_all([](Pigeonhole& hole) -> uint64_t& { return hole.posted; }, sequence())) {
      return false;
    }
    team.beside(1, reach.waves * kHeaderWords, [&](int i) {
      const int wave = i / kHeaderWords;
      if (map.carried[wave] < 0) return;
      const Header& header = hole(map.carried[wave]).manifest.header;
      const int64_t value = reinterpret_cast<const int64_t*>(&header)[i % kHeaderWords];
      const int rank = source(wave, context.peer);
      repeat(context.peers, [&](int p) {
        reinterpret_cast<int64_t*>(all_headers(p) + rank)[i % kHeaderWords] = value;
      });
    });
    hand_over_counts();
    team.barrier();
    team.spread(context.peers, [&](int p) {
      team.release(p, this->mailbox(p).relayed[context.peer], sequence());
    });
    return true;
  }

  template <class HandOver>
  FERRY_SHARED bool agree(HandOver hand_over_counts) const {
    if (!relay(hand_over_counts)) return false;
    this->patience_ = Patience::kOneStep;
    if (!this->wait(this->inbox().relayed, sequence())) return false;
    this->patience_ = Patience::kThreeSteps;
    peers_alike();
    return this->settle(this->alike(this->everyone, context.ranks, nullptr));
  }

  // Of all the peers, and of the first so many neighbours. To miss them is no fault.
  [[nodiscard]] FERRY_SHARED bool posts_come_within(uint64_t nanoseconds, int neighbours) const {
    const uint64_t until = team.now() + nanoseconds;
    return team.all(context.peers + neighbours, [&](int i) {
      uint64_t& posted = i < neighbours ? hole(i).posted : this->inbox().posted[i - neighbours];
      for (typename Team::Waiter waiter(team); team.acquire(posted) < sequence();) {
        const uint64_t now = team.now();
        if (now >= until) return false;
        waiter.pause(until - now);
      }
      return true;
    });
  }

  // Whether all the peers are in their send halves together, and so can go through rounds there.
  // A rank votes yes only if it has seen all arrive, so it waits for their votes only briefly.
  [[nodiscard]] FERRY_SHARED bool gather_peers(bool whole_call) const {
    const uint64_t no = 2 * sequence();
    if (team.index() == team.count() - 1) {  // It wrote the header.
      team.barrier();
      team.spread(context.peers, [&](int p) {
        team.release(p, this->mailbox(p).posted[context.peer], sequence());
      });
      const bool here = posts_come_within(whole_call ? kWholeNs : kHalfNs, 0);
      const uint64_t vote = here && peers_alike() ? no + 1 : no;
      team.spread(context.peers,
                  [&](int p) { team.release(p, this->mailbox(p).voted[context.peer], vote); });
    }
    this->patience_ = Patience::kThreeSteps;
    uint64_t* own = &this->inbox().voted[context.peer];
    return this->wait(own, 1, no, /*own_teams=*/true) &&
           team.all(1, [&](int) { return team.acquire(*own) > no; }) &&
           this->wait(this->inbox().voted, no) && peers_gathered() && peers_alike();
  }
  [[nodiscard]] FERRY_SHARED bool peers_gathered() const {
    return team.all(context.peers, [&](int p) {
      return team.acquire(this->inbox().voted[p]) == 2 * sequence() + 1;
    });
  }

  FERRY_SHARED void finish() const {
    Base::finish();
    if (this->failed()) return;
    team.beside(1, 1, [&](int) { order({Message::kCredit, 0, 0, sequence(), 0}, 0, 0); });
  }

 private:
  // How long a send half, and a whole call, wait for their peers to come too.
  static constexpr uint64_t kHalfNs = 100'000;
  static constexpr uint64_t kWholeNs = 10'000'000;

  [[nodiscard]] FERRY_SHARED Header* all_headers(int peer) const {
    return reinterpret_cast<Header*>(reinterpret_cast<std::byte*>(&this->mailbox(peer)) +
                                     context.window.headers_offset);
  }
  FERRY_SHARED void copy_header(const Header& from, Header& to) const {
    team.spread(kHeaderWords, [&](int word) {
      reinterpret_cast<int64_t*>(&to)[word] = reinterpret_cast<const int64_t*>(&from)[word];
    });
  }
  // Fills `headers` too.
  FERRY_SHARED bool peers_alike() const {
    return this->alike(this->inbox().header, context.peers, this->headers);
  }
  template <class EpochIn>
  FERRY_SHARED bool wait_for_all(EpochIn epoch_in, uint64_t value) const {
    return wait_for(
        reach.board.neighbours, [](int i) { return i; }, epoch_in, value, Patience::kDirect);
  }
};

}  // namespace ferry
