// What the protocol of operation.h gains when the group spans nodes:
//
//   begin     also waits for every neighbour's credit
//   post      also sends every neighbour the header and counts, and in a small batch its rows
//   agree     first gives the peers the headers and counts of the ranks that this one carries
//   finish    also gives every neighbour credit, which normally goes with the next post
//
// In `agree` every peer waits for every other's `relayed`, which makes it a barrier of the node,
// and a rank runs one launch at a time. So past it no other operation is using a staging area.
//
// The neighbours' signals are in the host's memory. Reads of it queue up, and every fence of the
// GPU waits behind them. So only the first CTA polls for the posts, and it also fetches the next
// operation's credits meanwhile.
#pragma once

#include "engine/kernels/sync/operation.h"

namespace ferry {

template <class Cta>
class InternodeOperation : public Operation<Cta> {
  using Base = Operation<Cta>;

  static constexpr FirstWarp kHeaderWarps{14};     // Give the peers the carried ranks' headers.
  static constexpr FirstWarp kCreditWarps{14};     // Send the neighbours their credit.
  static constexpr FirstWarp kNetWarps{8};         // Wait for the neighbours, or size their posts.
  static constexpr FirstWarp kLookAheadWarps{12};  // Fetch the next operation's credits.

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
  // The tokens of that rank which go in rounds.
  [[nodiscard]] FERRY_DEVICE_FN int tokens_of(int rank) const {
    return rank < 0 ? 0 : std::max(map.tokens[rank], 0);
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
      return neighbour < 0 || await_neighbour(neighbour, signal, value, tier);
    }));
  }

  FERRY_DEVICE_FN bool begin() const {
    return with_peers([](Mailbox& mailbox) { return mailbox.credit; }, context.buffers,
                      net.neighbours(),
                      [&](int neighbour) {
                        return this->state().credited[sequence() % 2][neighbour] == sequence() ||
                               await_neighbour(neighbour, {NetSignal::kCredit},
                                               credit_needed_by(sequence()), TimeoutTier::kDirect);
                      });
  }
  // These wait only for other ranks' send halves. Every CTA of the launch calls them.
  using Base::await_posts;
  FERRY_DEVICE_FN bool await_all_posts() const {
    if (!this->holds_ticket()) return false;
    uint64_t& seen = this->own_mailbox().neighbours_posted;
    const bool polls = cta.index() == 0;
    cta.for_each_on(kLookAheadWarps, polls ? net.neighbours() : 0,
                    [&](int neighbour) { look_ahead(neighbour); });
    // The first CTA gives up sooner, and knows whom to blame. Another may have had nothing to send,
    // and be waiting for its own rank's post while the first still waits for a credit.
    const TimeoutTier usual = this->timeout_tier_;
    if (!polls) this->timeout_tier_ = TimeoutTier::kOneStep;
    const bool posted = with_peers(
        [](Mailbox& mailbox) { return mailbox.posted; }, 0, polls ? net.neighbours() : 1,
        [&](int neighbour) {
          if (polls)
            return await_neighbour(neighbour, {NetSignal::kPosted}, sequence(),
                                   TimeoutTier::kDirect);
          return cta.acquire(seen) >= sequence() ||
                 keep_waiting(cta, context, seen, sequence(), context.peer, TimeoutTier::kOneStep);
        });
    this->timeout_tier_ = usual;
    // Pairs with the other CTAs' acquire above, and passes on the posts that this one has acquired.
    cta.for_each_on(kNetWarps, polls && posted ? 1 : 0,
                    [&](int) { cta.release_to_ctas(seen, sequence()); });
    return posted;
  }

  // The last CTA to arrive calls this, even if it has failed. A post has `bins` counts, and
  // message_bytes(neighbour, rows) bytes in all, given how many rows the CTAs have put in it.
  template <class MessageBytes>
  FERRY_DEVICE_FN void post_to_neighbours(int bins, bool has_rows,
                                          MessageBytes message_bytes) const {
    const auto* header =
        reinterpret_cast<const int64_t*>(&this->own_mailbox().header[context.peer]);
    const int boxes = this->failed() ? 0 : net.neighbours() + 1;
    cta.for_each(boxes * kHeaderWords, [&](int i) {
      NetPost& post = network().post_to(i / kHeaderWords);
      reinterpret_cast<int64_t*>(&post.header)[i % kHeaderWords] = header[i % kHeaderWords];
      if (i % kHeaderWords == 0) post.has_rows = has_rows ? 1 : 0;
    });
    take_rows([&](int neighbour, int64_t rows) {
      const int64_t bytes = std::max(message_bytes(neighbour, rows), NetPost::bytes(bins));
      network().set_post_bytes(neighbour, bytes);
      network().trace_rows(neighbour, bytes - NetPost::bytes(bins));
    });
    cta.barrier();
    cta.for_each_on(kNetWarps, this->failed() ? 0 : 1, [&](int) {
      uint64_t& owed = this->state().progress.net_credit_owed;
      network().put_post(sequence(), owed);
      owed = 0;
    });
  }
  // Calls use(neighbour, the rows in its message) unless this rank has failed, and zeroes the
  // counts.
  template <class Use>
  FERRY_DEVICE_FN void take_rows(Use use) const {
    cta.for_each_on(kNetWarps, net.neighbours() + 1, [&](int neighbour) {
      uint64_t& rows = this->state().tallies.message_rows[neighbour];
      if (neighbour != net.self() && !this->failed()) use(neighbour, static_cast<int64_t>(rows));
      rows = 0;
    });
  }
  // Any thread may take the next cell of a neighbour's message.
  [[nodiscard]] FERRY_DEVICE_FN int take_cell(int neighbour) const {
    return static_cast<int>(cta.accumulate(this->state().tallies.message_rows[neighbour], 1));
  }

  // These end the send phase. Every CTA calls one. The last leaves the neighbours to its caller.
  template <class MessageBytes>
  FERRY_DEVICE_FN void post(int64_t row_bytes, int bins, MessageBytes message_bytes,
                            bool then_agrees = false) const {
    if (!this->last_to_send(row_bytes, then_agrees)) return;
    // Each ends in a fence, and in this order the two are on their way together.
    post_to_neighbours(bins, false, message_bytes);
    this->release_post(/*enters=*/false);
  }
  FERRY_DEVICE_FN void post_header(int64_t row_bytes, bool then_agrees = false) const {
    post(row_bytes, 0, [](int /*neighbour*/, int64_t /*rows*/) { return int64_t{0}; }, then_agrees);
  }
  FERRY_DEVICE_FN bool post_to_peers(int64_t row_bytes) const {
    return Base::post(row_bytes, /*then_agrees=*/true);
  }

  // Whether the wait for the posts has passed over this neighbour, whose box then holds junk.
  [[nodiscard]] FERRY_DEVICE_FN bool passed_over(int neighbour) const {
    if (!has_masks(cta, context) || neighbour == net.self()) [[likely]]
      return false;
    return cta.load_relaxed(this->state().masks.barred[net.map->neighbour[neighbour]]) != 0 &&
           !network().wait(neighbour, {NetSignal::kPosted}, sequence(),
                           [](uint64_t& /*epoch*/) { return false; });
  }
  [[nodiscard]] FERRY_DEVICE_FN const Header& header_from(int neighbour) const {
    return passed_over(neighbour) ? this->own_mailbox().header[kNeighboursStandIn]
                                  : network().post_from(neighbour).header;
  }
  // The header of the rank that this one carries in a wave.
  [[nodiscard]] FERRY_DEVICE_FN const Header& header_of(int wave) const {
    return header_from(map.carried[wave]);
  }
  // Whether a header describes the same operation as this rank's, with no fault. One thread may
  // ask that of each word. This rank's own header must have been posted.
  [[nodiscard]] FERRY_DEVICE_FN bool word_agrees(const Header& header, int word) const {
    const Header& own = this->own_mailbox().header[context.peer];
    return Base::word_matches(word, reinterpret_cast<const int64_t*>(&header)[word],
                              reinterpret_cast<const int64_t*>(&own)[word]);
  }
  // Whether the peers' headers do. This fills `headers` too.
  FERRY_DEVICE_FN bool peers_match() const {
    return this->headers_match(this->own_mailbox().header, context.peers, this->headers);
  }

  // The two steps of relaying, after await_all_posts. First one CTA gives the peers the headers of
  // the ranks that this one carries.
  FERRY_DEVICE_FN void share_headers() const {
    cta.for_each_on(kHeaderWarps, net.waves * kHeaderWords, [&](int i) {
      const int wave = i / kHeaderWords;
      if (map.carried[wave] < 0) return;
      const Header& header = header_of(wave);
      const int64_t value = reinterpret_cast<const int64_t*>(&header)[i % kHeaderWords];
      const int rank = source(wave, context.peer);
      repeat(context.peers, [&](int p) {
        reinterpret_cast<int64_t*>(all_headers(p) + rank)[i % kHeaderWords] = value;
      });
    });
  }
  FERRY_DEVICE_FN void release_relayed() const {
    cta.for_each(context.peers, [&](int p) {
      // Pairs with the peer's wait in `await_relays`, and publishes all that was relayed.
      cta.release(p, this->mailbox(p).relayed[context.peer], sequence());
    });
  }
  // For an operation that has only headers to relay. It returns false if this rank has halted.
  FERRY_DEVICE_FN bool relay() const {
    if (!await_all_posts()) return false;
    if (cta.index() != 0) return true;
    share_headers();
    cta.barrier();
    release_relayed();
    return true;
  }

  // Waits until every peer has relayed, and returns whether the operation can go ahead.
  FERRY_DEVICE_FN bool await_relays() const {
    this->timeout_tier_ = TimeoutTier::kOneStep;
    if (this->failed() || !this->wait(this->own_mailbox().relayed, sequence())) return false;
    this->timeout_tier_ = TimeoutTier::kThreeSteps;
    cta.for_each_on(kHeaderWarps, context.peers, [&](int p) {
      this->headers[p] = this->own_mailbox().header[p];
      this->note_channels(this->headers[p]);
    });
    return this->accept_or_reject(this->headers_match(this->everyone, context.ranks, nullptr));
  }
  FERRY_DEVICE_FN bool agree() const { return relay() && await_relays(); }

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

  // Whether an earlier launch has finished this operation. If so, no CTA of this one changes that.
  [[nodiscard]] FERRY_DEVICE_FN bool received_already() const {
    return cta.all_of_sync(
        1, [&](int) { return this->sequence_.claim == ~context.claim && !this->halted(); });
  }

  // `awaited` is for the peers. No neighbour ever waits for the credit of the operation just
  // before.
  FERRY_DEVICE_FN void finish(bool awaited = true) const {
    Base::finish(awaited);
    if (this->failed()) return;
    cta.for_each_on(kCreditWarps, 1, [&](int) {
      if (!this->credit_can_wait()) return network().give_credit(sequence());
      this->state().progress.net_credit_owed = sequence();
    });
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Header* all_headers(int peer) const {
    return reinterpret_cast<Header*>(reinterpret_cast<std::byte*>(&this->mailbox(peer)) +
                                     context.window.headers_offset);
  }
  [[nodiscard]] FERRY_DEVICE_FN bool await_neighbour(int neighbour, NetSignal signal,
                                                     uint64_t value, TimeoutTier tier) const {
    const int who = neighbour == net.self() ? context.peer : Awaited::neighbour(neighbour);
    const bool live = !this->halted();
    return network().wait(neighbour, signal, value, [&](uint64_t& epoch) {
      return live && keep_waiting(cta, context, epoch, value, who, tier);
    }) && live;
  }
  // Waits for an epoch of every peer to reach the operation `earlier` before this one, and at the
  // same time calls await(0) ... await(n - 1).
  template <class Epochs, class Await>
  FERRY_DEVICE_FN bool with_peers(Epochs epochs_in, uint64_t earlier, int n, Await await) const {
    bool fine = true;
    cta.for_each(context.buffers * context.peers, [&](int i) {
      fine = this->await_in_buffer(i, this->sequence_, epochs_in, earlier) && fine;
    });
    cta.for_each_on(kNetWarps, n, [&](int i) { fine = await(i) && fine; });
    return this->record_ok(cta.sync_and(fine));
  }

  [[nodiscard]] FERRY_DEVICE_FN uint64_t credit_needed_by(uint64_t operation) const {
    return operation - std::min<uint64_t>(operation, context.buffers);
  }
  // Only a later launch reads what this stores, so the acquire here orders that launch's writes
  // too.
  FERRY_DEVICE_FN void look_ahead(int neighbour) const {
    const Sequence next = this->has(kSend)
                              ? Sequence{sequence() + 1, (this->buffer() + 1) % context.buffers}
                              : this->state().progress.next;
    const bool free = NetHandle<Cta>(cta, context, next.buffer)
                          .wait(neighbour, {NetSignal::kCredit}, credit_needed_by(next.number),
                                [](uint64_t& /*epoch*/) { return false; });
    if (free) this->state().credited[next.number % 2][neighbour] = next.number;
  }
};

}  // namespace ferry
