// What the protocol of operation.h gains when the group spans nodes:
//
//   begin     also waits for every neighbour's credit
//   post      also sends the header and counts to every neighbour, after any early chunks
//   agree     first gives the peers the headers and counts of the ranks that this one carries
//   finish    also gives every neighbour credit
//
// In `agree` every peer waits for every other's `relayed`, which makes it a barrier of the node,
// and a rank runs one launch at a time. So past it no other operation is using any peer's window,
// and the rounds take the whole of it.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Cta>
class InternodeOperation : public Operation<Cta> {
  using Base = Operation<Cta>;

  static constexpr FirstWarp kHeaderWarps{14};  // Give the peers the carried ranks' headers.
  static constexpr FirstWarp kCreditWarps{14};  // Send the neighbours their credit.

 public:
  using Base::context;
  using Base::cta;
  using Base::sequence;

  FERRY_DEVICE_FN InternodeOperation(Cta& cta, const Context& context, OperationScratch& scratch,
                                     Header* headers)
      : Base(cta, context, scratch, headers),
        net(context.net),
        map(BumpAllocator(cta.scratch()), context) {
    this->everyone = all_headers(context.peer);
    const RelayMap& whole = *net.map;
    // There are at least as many relay indices as ranks.
    cta.for_each_sync(net.waves * context.peers, [&](int i) {
      map.source[i] = whole.source[i];
      if (i < context.ranks) map.node[i] = whole.node[i];
      if (i < context.ranks) map.relay_index[i] = whole.relay_index[i];
      if (i < net.nodes) map.relay[i] = whole.relay[i];
      if (i < net.waves) map.carried[i] = whole.carried[i];
    });
  }

  const NetMemory& net;
  const MapScratch map;

  [[nodiscard]] FERRY_DEVICE_FN NetHandle<Cta> network() const {
    return {cta, context, this->buffer()};
  }
  // The rank that a peer carries in a wave, or -1.
  [[nodiscard]] FERRY_DEVICE_FN int source(int wave, int peer) const {
    return map.source[wave * context.peers + peer];
  }
  [[nodiscard]] FERRY_DEVICE_FN int tokens_of(int rank) const {
    return rank < 0 ? 0 : map.tokens[rank];
  }
  // In a peer's mailbox: every rank's counts for this node's bins.
  [[nodiscard]] FERRY_DEVICE_FN int32_t* node_counts(int peer) const {
    return reinterpret_cast<int32_t*>(all_headers(peer) + context.ranks);
  }

  // Acquires signal >= value from neighbour_of(i), for each i < n for which that is not negative.
  template <class NeighbourOf>
  FERRY_DEVICE_FN bool wait_for(int n, NeighbourOf neighbour_of, NetSignal signal, uint64_t value,
                                TimeoutTier tier) const {
    return this->record_ok(cta.all_of_sync(n, [&](int i) {
      const int neighbour = neighbour_of(i);
      if (neighbour < 0) return true;
      const int who = neighbour == net.self() ? context.peer : Awaited::neighbour(neighbour);
      return !this->halted() && network().wait(neighbour, signal, value, [&](uint64_t& epoch) {
        return keep_waiting(cta, context, epoch, value, who, tier);
      });
    }));
  }

  FERRY_DEVICE_FN bool begin() const {
    const uint64_t earlier = sequence() - std::min<uint64_t>(sequence(), context.buffers);
    return Base::begin() && wait_for_all({NetSignal::kCredit}, earlier);
  }

  // Every CTA calls this, once the header has been written to the peers and the first `bins` counts
  // to the network's own_post.
  FERRY_DEVICE_FN void post(int64_t row_bytes, int bins, bool then_agrees = false) const {
    if (!Base::post(row_bytes, then_agrees) || this->failed()) return;
    copy_header(this->own_mailbox().header[context.peer], network().own_post().header);
    cta.barrier();
    cta.for_each_sync(
        1, [&](int) { network().put_post(sequence(), bins, /*arm_doorbell=*/!then_agrees); });
  }

  // Gives the peers the headers of the ranks that this one carries. The CTA that does so also calls
  // `share_counts`. This waits only for other ranks' send halves.
  template <class ShareCounts>
  FERRY_DEVICE_FN bool relay(ShareCounts share_counts) const {
    if (!this->await_posts()) return false;
    if (cta.index() != 0) return true;
    uint64_t& own = this->own_mailbox().relayed[context.peer];
    if (cta.all_of_sync(1, [&](int) { return cta.acquire(own) >= sequence(); })) return true;

    if (!wait_for_all({NetSignal::kPosted}, sequence())) return false;
    cta.for_each_on(kHeaderWarps, net.waves * kHeaderWords, [&](int i) {
      const int wave = i / kHeaderWords;
      if (map.carried[wave] < 0) return;
      const Header& header = network().post_from(map.carried[wave]).header;
      const int64_t value = reinterpret_cast<const int64_t*>(&header)[i % kHeaderWords];
      const int rank = source(wave, context.peer);
      repeat(context.peers, [&](int p) {
        reinterpret_cast<int64_t*>(all_headers(p) + rank)[i % kHeaderWords] = value;
      });
    });
    share_counts();
    cta.barrier();
    cta.for_each(context.peers, [&](int p) {
      // Pairs with the peer's wait in `agree`, and publishes those headers and counts.
      cta.release(p, this->mailbox(p).relayed[context.peer], sequence());
    });
    return true;
  }

  template <class ShareCounts>
  FERRY_DEVICE_FN bool agree(ShareCounts share_counts) const {
    if (!relay(share_counts)) return false;
    this->timeout_tier_ = TimeoutTier::kOneStep;
    if (!this->wait(this->own_mailbox().relayed, sequence())) return false;
    this->timeout_tier_ = TimeoutTier::kThreeSteps;
    peers_match();
    return this->accept_or_reject(this->headers_match(this->everyone, context.ranks, nullptr));
  }

  // Whether the posts of all the peers, and of the first so many neighbours, come in this time. To
  // miss them is no fault.
  [[nodiscard]] FERRY_DEVICE_FN bool posts_come_within(uint64_t nanoseconds, int neighbours) const {
    const uint64_t until = cta.now() + nanoseconds;
    const auto spin = [&](uint64_t& posted) {
      for (typename Cta::Waiter waiter(cta); cta.acquire(posted) < sequence();) {
        const uint64_t now = cta.now();
        if (now >= until) return false;
        waiter.pause(until - now);
      }
      return true;
    };
    return cta.all_of_sync(context.peers + neighbours, [&](int i) {
      return i < neighbours ? network().wait(i, {NetSignal::kPosted}, sequence(), spin)
                            : spin(this->own_mailbox().posted[i - neighbours]);
    });
  }

  // Whether all the peers are in a combine's send half together, and so can go through its rounds
  // there. A rank votes yes only if it has seen all of them arrive, so its wait for their votes is
  // brief.
  [[nodiscard]] FERRY_DEVICE_FN bool vote_to_relay_early(bool whole_call) const {
    // A vote is an epoch, so it must rise: `no` says no, and `no + 1` says yes.
    const uint64_t no = 2 * sequence();
    if (cta.index() == cta.count() - 1) {  // This is the CTA that wrote the header.
      cta.barrier();
      cta.for_each(context.peers, [&](int p) {
        // Pairs with the peer's posts_come_within, and publishes the header ahead of `post`.
        cta.release(p, this->mailbox(p).posted[context.peer], sequence());
      });
      const bool here = posts_come_within(whole_call ? kWholeNs : kHalfNs, 0);
      // The vote pairs with the waits below, in every CTA of every peer. It publishes no data of
      // its own, but shows those CTAs that the headers have come.
      const uint64_t vote = here && peers_match() ? no + 1 : no;
      cta.for_each(context.peers,
                   [&](int p) { cta.release(p, this->mailbox(p).voted[context.peer], vote); });
    }
    this->timeout_tier_ = TimeoutTier::kThreeSteps;
    // Every CTA waits for this rank's own vote. Only if that is yes does it wait for the peers',
    // and then load the headers.
    uint64_t* own = &this->own_mailbox().voted[context.peer];
    return this->wait(own, 1, no, /*own_ctas=*/true) &&
           cta.all_of_sync(1, [&](int) { return cta.acquire(*own) > no; }) &&
           this->wait(this->own_mailbox().voted, no) && peers_relay_early() && peers_match();
  }
  // Whether every peer voted yes.
  [[nodiscard]] FERRY_DEVICE_FN bool peers_relay_early() const {
    return cta.all_of_sync(context.peers, [&](int p) {
      return cta.acquire(this->own_mailbox().voted[p]) == 2 * sequence() + 1;
    });
  }

  FERRY_DEVICE_FN void finish() const {
    Base::finish();
    if (this->failed()) return;
    cta.for_each_on(kCreditWarps, 1, [&](int) { network().give_credit(sequence()); });
  }

 private:
  // How long a send half, and a whole call, wait for their peers to come too.
  static constexpr uint64_t kHalfNs = 100'000;
  static constexpr uint64_t kWholeNs = 10'000'000;

  [[nodiscard]] FERRY_DEVICE_FN Header* all_headers(int peer) const {
    return reinterpret_cast<Header*>(reinterpret_cast<std::byte*>(&this->mailbox(peer)) +
                                     context.window.headers_offset);
  }
  FERRY_DEVICE_FN void copy_header(const Header& from, Header& to) const {
    cta.for_each(kHeaderWords, [&](int word) {
      reinterpret_cast<int64_t*>(&to)[word] = reinterpret_cast<const int64_t*>(&from)[word];
    });
  }
  // This fills `headers` too.
  FERRY_DEVICE_FN bool peers_match() const {
    return this->headers_match(this->own_mailbox().header, context.peers, this->headers);
  }
  FERRY_DEVICE_FN bool wait_for_all(NetSignal signal, uint64_t value) const {
    return wait_for(net.neighbours(), [](int i) { return i; }, signal, value, TimeoutTier::kDirect);
  }
};

}  // namespace ferry
