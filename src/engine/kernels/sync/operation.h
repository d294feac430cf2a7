// The protocol that every operation follows, whatever rows it moves:
//
//   begin     take the next sequence number, and acquire every peer's `credit` for its buffer
//   post      write the header, and perhaps rows, to every peer, and then release `posted`
//   agree     acquire every peer's `posted`, and reach the same verdict on the headers as they do
//   finish    release `credit`: this rank has read the last of its buffer and of its peers' memory
//
// A rank that cannot go on *halts* (halting.h). It tells its peers, so that none waits for it in
// vain, and does nothing more until the hosts start a new generation.
#pragma once

#include "engine/kernels/sync/waiting.h"
#include "engine/protocol/scratch.h"

namespace ferry {

// How far the low-latency schedule has taken an operation when it hands over to the general one.
enum class Handover { kUntouched, kSequenceRead, kPosted, kDone };

template <class Cta>
class Operation {
  static constexpr FirstWarp kSetUpWarps{14};      // Set up the scratch.
  static constexpr FirstWarp kHeaderWarps{12};     // Write the header to every peer.
  static constexpr FirstWarp kProgressWarps{12};   // Update the rank's progress and its ticket.
  static constexpr FirstWarp kByteCountWarps{14};  // Add to the counts of bytes for each link.
  static constexpr FirstWarp kSlowCountWarps{8};   // Count a call that is off a fast path.

 public:
  FERRY_DEVICE_FN Operation(Cta& cta, const Context& context, OperationScratch& scratch,
                            Header* headers, Handover handover = Handover::kUntouched)
      : Operation(cta, context, scratch, headers, Unread{}) {
    if (handover != Handover::kUntouched) {
      sequence_ = scratch.sequence;
      return;
    }
    sequence_ = stored_sequence();
    // The barrier that ends the first wait makes this visible to all threads.
    cta.for_each_on(kSetUpWarps, context.peers, [&](int p) { set_up(p, sequence_); });
  }

  Cta& cta;
  const Context& context;
  OperationScratch& scratch;
  Header* headers;         // The peers' headers, once `agree` has returned.
  const Header* everyone;  // All ranks' headers. On one node, this is `headers`.

  [[nodiscard]] FERRY_DEVICE_FN bool has(Phase phase) const {
    return (context.phases & phase) != 0;
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t sequence() const { return sequence_.number; }
  [[nodiscard]] FERRY_DEVICE_FN State& state() const { return context.control().state; }
  [[nodiscard]] FERRY_DEVICE_FN Mailbox& mailbox(int peer) const {
    return mailbox(peer, sequence_.buffer);
  }
  [[nodiscard]] FERRY_DEVICE_FN Mailbox& own_mailbox() const {
    return own_mailbox(sequence_.buffer);
  }
  [[nodiscard]] FERRY_DEVICE_FN int32_t* counts(int peer, int source) const {
    return reinterpret_cast<int32_t*>(&mailbox(peer) + 1) + ptrdiff_t{source} * kMaxBins;
  }
  [[nodiscard]] FERRY_DEVICE_FN const int32_t* own_counts() const {
    return reinterpret_cast<const int32_t*>(&own_mailbox() + 1);
  }
  // A rank's staging area. No rank may write to one until `await_entered` has returned.
  [[nodiscard]] FERRY_DEVICE_FN std::byte* staging(int peer) const {
    return context.segment[peer] + context.window.staging_offset;
  }
  // This operation's share of a rank's window.
  [[nodiscard]] FERRY_DEVICE_FN std::byte* share_of(int peer) const {
    return context.segment[peer] + context.window.shares_offset +
           sequence_.buffer * context.window.share_bytes;
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* own_share() const {
    return context.own_segment + context.window.shares_offset +
           sequence_.buffer * context.window.share_bytes;
  }
  // The part of a share that `source` may write in a small dispatch.
  [[nodiscard]] FERRY_DEVICE_FN std::byte* small_area(std::byte* share, int source) const {
    return share + source * context.region_bytes;
  }

  // Halts this rank. Any one thread may call this, after the first wait.
  FERRY_DEVICE_FN void fail(const Fault& fault) const {
    halt(cta, context, fault);
    cta.set_flag(&scratch.summary.failed);
  }

  // Halts this rank because a peer has sent an index or a size that is out of bounds.
  FERRY_DEVICE_FN void blame(int peer, int64_t value, int64_t limit) const {
    fail({Fault::kOutOfBounds, context.rank_of(peer), {value, limit}});
  }
  // Whether no thread of this CTA has failed. Nothing that it has produced may be signalled unless
  // this holds. Syncs.
  FERRY_DEVICE_FN bool ok() const {
    return record_ok(
        cta.all_of_sync(1, [&](int) { return !failed_ && scratch.summary.failed == 0; }));
  }

  // Acquires epochs[p] >= value for each p < n. Returns false if this rank has halted, then or
  // before. With `own_ctas`, the epochs are raised by this rank's other CTAs, and not by peers.
  FERRY_DEVICE_FN bool wait(uint64_t* epochs, int n, uint64_t value, bool own_ctas = false) const {
    return record_ok(cta.all_of_sync(n, [&](int p) {
      const bool live = !halted();
      return await(cta.acquire(epochs[p]), live, epochs[p], value, own_ctas ? context.peer : p);
    }));
  }
  FERRY_DEVICE_FN bool wait(uint64_t* epochs, uint64_t value) const {
    return wait(epochs, context.peers, value);
  }

  // Two waits for every peer, in one trip to memory.
  FERRY_DEVICE_FN bool wait_for_both(uint64_t* first, uint64_t first_value, uint64_t* second,
                                     uint64_t second_value) const {
    return record_ok(cta.all_of_sync(2 * context.peers, [&](int i) {
      uint64_t* const epochs = i % 2 == 0 ? first : second;
      uint64_t& epoch = epochs[i / 2];
      const bool live = !halted();
      return await(cta.acquire(epoch), live, epoch, i % 2 == 0 ? first_value : second_value, i / 2);
    }));
  }

  // Acquires the credits that `finish` or `post` released for the last operation in this buffer,
  // after which this rank may write to that buffer on every peer.
  FERRY_DEVICE_FN bool begin() const {
    return wait_in_buffer([](Mailbox& mailbox) { return mailbox.credit; }, context.buffers);
  }

  // The fields of a header that only the device knows.
  struct DeviceFields {
    int64_t plan;
    int64_t placement;
  };
  // Writes this rank's header into every peer's mailbox. One CTA calls this, and then `write_fault`
  // if it has found a fault.
  FERRY_DEVICE_FN void write_header(const Header& header, DeviceFields fields) const {
    cta.for_each_on(kHeaderWarps, context.peers * kHeaderWords, [&](int i) {
      const int word = i % kHeaderWords;
      int64_t value = reinterpret_cast<const int64_t*>(&header)[word];
      if (word == Shape::kPlan) value = fields.plan;
      if (word == Shape::kPlacement) value = fields.placement;
      reinterpret_cast<int64_t*>(&mailbox(i / kHeaderWords).header[context.peer])[word] = value;
    });
  }
  template <class Find>
  FERRY_DEVICE_FN void write_fault(Find find) const {
    cta.barrier();
    cta.for_each_sync(context.peers,
                      [&](int p) { mailbox(p).header[context.peer].fault = find(); });
  }

  // Counts this CTA in at a Meeting. Returns true in the last, which has acquired the others'
  // writes, and learns whether any has failed. `ending` says that no CTA waits for a peer after it.
  FERRY_DEVICE_FN bool arrive(Meeting meeting, int64_t row_bytes, bool ending) const {
    fenced_ = false;
    cta.complete_writes();
    if (ending) cta.pdl_trigger();
    // A CTA with nothing to wait for learns only here that it was stopped at the gate (masking.h).
    const GridArrival arrival = cta.arrive_last(state().tallies.arrived[meeting], [&] {
      return failed_ || scratch.summary.failed != 0 || (has_masks(cta, context) && halted());
    });
    cta.for_each_on(kByteCountWarps, context.peers, [&](int p) {
      for (int direction = 0; direction < 2; ++direction) {
        int32_t& rows = scratch.moved[direction][p];
        if (rows != 0) cta.accumulate(state().link_bytes[direction][p], rows * row_bytes);
        rows = 0;
      }
    });
    record_ok(!arrival.flagged);
    return arrival.last;
  }

  // Ends the send phase. Every CTA calls this, and it returns true in the last to arrive, which has
  // acquired the others' writes, so that its release covers them all. With `enters`, that also does
  // the work of `enter`.
  FERRY_DEVICE_FN bool post(int64_t row_bytes, bool then_agrees = false,
                            bool enters = false) const {
    if (!last_to_send(row_bytes, then_agrees)) return false;
    release_post(enters);
    return true;
  }
  // The two steps of `post`.
  FERRY_DEVICE_FN bool last_to_send(int64_t row_bytes, bool then_agrees) const {
    return arrive(kSent, row_bytes, context.phases == kSend && !then_agrees);
  }
  FERRY_DEVICE_FN void release_post(bool enters) const {
    if (failed_) {
      if (!has(kReceive)) announce();  // Otherwise `finish` does, once no CTA is at work.
      return;
    }
    cta.for_each(context.peers, [&](int p) {
      uint64_t& posted = mailbox(p).posted[context.peer];
      uint64_t& credit =
          mailbox(p, (sequence_.buffer == 0 ? context.buffers : sequence_.buffer) - 1)
              .credit[context.peer];
      context.ranks > 1 ? cta.fence() : cta.fence_for_ctas();
      // Pairs with the peer's `await_posts`, and publishes the header, counts and small batch.
      cta.store_relaxed(p, posted, sequence_.number);
      if (enters) cta.store_relaxed(p, mailbox(p).entered[context.peer], sequence_.number);
      // The credit that `finish` put off. It pairs with the peer's `begin`.
      if (scratch.credit_owed) cta.store_relaxed(p, credit, sequence_.number - 1);
    });
    cta.for_each_on(kProgressWarps, 1, [&](int) {
      if (!has(kReceive))
        state().tickets[context.ticket] = {sequence_.number, sequence_.buffer, context.claim};
      state().progress.credit_owed = 0;
      state().progress.next = {sequence_.number + 1,
                               sequence_.buffer + 1 == context.buffers ? 0 : sequence_.buffer + 1};
    });
  }

  // Acquires every peer's `posted`, and returns whether the operation can go ahead. `also` runs at
  // the same time as the headers are compared, so it must trust nothing that it reads.
  template <class Also>
  FERRY_DEVICE_FN bool agree(Also also) const {
    if (!await_posts()) return false;
    also();
    return accept_or_reject(headers_match(own_mailbox().header, context.peers, headers));
  }

  // Whether the post can say that this rank is in the receive phase, which saves a fence. It cannot
  // if a CTA on the low-latency schedule may be the one that posts.
  template <class Call>
  [[nodiscard]] FERRY_DEVICE_FN bool enters_with_post(const Call& call) const {
    return has(kSend) && has(kReceive) && !call.low_latency;
  }
  // Tells the peers that this rank is in the receive phase. One CTA calls this, and first(p) may
  // write to p's mailbox.
  template <class First>
  FERRY_DEVICE_FN void enter(First first) const {
    cta.for_each(context.peers, [&](int p) {
      first(p);
      // Pairs with the peer's `await_entered`. A rank runs one launch at a time, so this orders all
      // of its earlier operations' accesses to the staging areas before the peer's writes to them.
      cta.release(p, mailbox(p).entered[context.peer], sequence_.number);
    });
  }
  [[nodiscard]] FERRY_DEVICE_FN bool await_entered() const {
    return wait(own_mailbox().entered, sequence_.number);
  }

  // Takes a peer's offer of channels into the summary. The header need not have been checked.
  FERRY_DEVICE_FN void note_channels(const Header& header) const {
    const auto offered = static_cast<int>(std::clamp<int64_t>(header.channels, 1, kMaxChannels));
    cta.max(&scratch.summary.spare_channels, kMaxChannels - offered);
  }

  // Counts this operation once on each SlowPath that has its bit in `paths`, however many CTAs and
  // launches call this.
  FERRY_DEVICE_FN void count_slow(unsigned paths) const {
    cta.for_each_on(kSlowCountWarps, paths != 0 ? kSlowPaths : 0, [&](int path) {
      if ((paths >> path & 1) == 0) return;
      if (!cta.claim(state().last_slow[sequence_.buffer][path], sequence_.number)) return;
      cta.store_unordered(context.report->slow_calls[path],
                          cta.accumulate(state().slow_calls[path], 1) + 1);
    });
  }

  // Ends the operation with a fault that every other rank finds too. The group can carry on only if
  // all the hosts are waiting to raise it, and no rank has halted since it posted. Otherwise this
  // rank halts. No host raises kOverflowed, so the group always carries on after that.
  template <class Find>
  FERRY_DEVICE_FN void reject(Find find) const {
    rejected_ = true;
    record_ok(cta.all_of_sync(1, [&](int) {
      find(scratch.verdict);
      if (scratch.verdict.code == Fault::kOverflowed) return true;
      for (int p = 0; p < context.peers; ++p) {
        Control& own = context.control();
        if (cta.acquire(own.halted[p]) < generation()) continue;
        if (cta.load_relaxed(state().masks.barred[context.rank_of(p)]) != 0) continue;
        // If the ranks are in different operations, that peer's halt is the cause.
        fail(scratch.verdict.code == Fault::kOutOfStep ? own.halt_reason[p] : scratch.verdict);
        return false;
      }
      for (int p = 0; p < context.ranks; ++p) {
        if (everyone[p].host_waits != 0) continue;
        fail(scratch.verdict);
        return false;
      }
      return true;
    }));
  }

  // Ends the receive phase. Every CTA calls this, and it returns true in the last to arrive, which
  // must then call `finish`. `may_release` says that the launch may still wait for peers after
  // that.
  FERRY_DEVICE_FN bool last_to_receive(int64_t row_bytes, bool may_release) const {
    return arrive(kReceived, row_bytes, !may_release);
  }
  [[nodiscard]] FERRY_DEVICE_FN bool failed() const { return failed_; }
  [[nodiscard]] FERRY_DEVICE_FN bool succeeded() const { return !failed_ && !rejected_; }

  // A peer whose input this rank has read in place may have timed out, stopped waiting for this
  // rank, and overwritten that input. It announces its halt before it can do so, and this fence
  // pairs with the one in announce_halt. So a look after the last read settles whether the rows
  // were good.
  FERRY_DEVICE_FN void check_zero_copy_peers() const {
    Control& own = context.control();
    fenced_ = true;
    record_ok(cta.all_of_sync(context.peers, [&](int p) {
      const uint64_t current = generation();
      const bool zero_copy = headers[p].zero_copy.offset >= 0;
      cta.fence();
      if (!zero_copy || cta.acquire(own.halted[p]) < current) return true;
      fail(own.halt_reason[p]);
      return false;
    }));
  }

  // Gives every peer credit. A fence at system scope is a large part of a small batch's time, so
  // unless the credit is `awaited` by a peer, it goes with the next operation's post. That is safe
  // because there is one buffer more than there are operations in flight: a peer has seen that post
  // before it needs this buffer again.
  FERRY_DEVICE_FN void finish(bool awaited = true) const {
    if (failed_) return announce();
    const bool later = !awaited && credit_can_wait();
    cta.for_each(later ? 0 : context.peers, [&](int p) {
      if (!fenced_) cta.fence();
      // Pairs with the peer's `begin` and `wait_for_readers`. It orders this rank's reads of the
      // buffer, and of a zero-copy input, before the peer's next writes to them.
      cta.store_relaxed(p, mailbox(p).credit[context.peer], sequence_.number);
    });
    cta.for_each_on(kProgressWarps, 1, [&](int) {
      cta.accumulate(state().progress.finished, 1);
      if (!has(kSend)) state().tickets[context.ticket].claim = ~context.claim;
      if (later) state().progress.credit_owed = 1;
    });
  }

  // Acquires every peer's credit for this operation, after which none touches this rank's memory.
  FERRY_DEVICE_FN void wait_for_readers() const {
    const bool lost = context.phases == kRelease && sequence_.claim != ~context.claim;
    if (!(lost ? lose_ticket() : wait(own_mailbox().credit, sequence_.number))) announce();
  }

  // Whether the send phase before this launch was this operation's. Halts this rank if not.
  FERRY_DEVICE_FN bool holds_ticket() const {
    if (!has(kSend) && sequence_.claim != context.claim) [[unlikely]]
      return lose_ticket();
    return true;
  }

  // Wakes the host, if it is listening.
  FERRY_DEVICE_FN void answer() const {
    if (context.call == 0) return;
    cta.barrier();
    cta.for_each_sync(1, [&](int) {
      context.report->verdict = scratch.verdict;
      // Pairs with the host's load in ops/sequencer.cpp, and publishes the verdict and the counts.
      cta.release(context.peer, context.report->answered, context.call);
    });
  }

  FERRY_DEVICE_FN void announce() const { announce_halt(cta, context); }

 protected:
  struct Unread {};
  FERRY_DEVICE_FN Operation(Cta& cta, const Context& context, OperationScratch& scratch,
                            Header* headers, Unread /*sequence*/)
      : cta(cta), context(context), scratch(scratch), headers(headers), everyone(headers) {}

  [[nodiscard]] FERRY_DEVICE_FN Sequence stored_sequence() const {
    return *(has(kSend) ? &state().progress.next : &state().tickets[context.ticket]);
  }
  // Sets up peer p's part of the scratch. The thread that has peer 0 does the rest too.
  FERRY_DEVICE_FN void set_up(int p, const Sequence& sequence) const {
    scratch.moved[0][p] = scratch.moved[1][p] = 0;
    if (p != 0) return;
    const Progress& own = state().progress;
    const uint64_t finished = own.finished;
    const uint64_t next = own.next.number;
    scratch.credit_owed = own.credit_owed != 0;
    scratch.verdict.code = Fault::kNone;
    scratch.summary = {};
    scratch.earlier_finished = finished + 1 == sequence.number;
    scratch.later_begun = !has(kSend) && next != sequence.number + 1;
  }

  // Thread i of buffers x peers waits for one peer's epoch to reach the operation `earlier` before
  // this one. The threads load the epochs of every buffer and ignore all but one buffer's, so that
  // these loads need not wait for the load of the sequence number.
  template <class Epochs>
  FERRY_DEVICE_FN bool await_in_buffer(int i, const Sequence& sequence, Epochs epochs_in,
                                       uint64_t earlier, bool wanted = true) const {
    const int in = small_quotient(i, context.peers);
    const int p = i - in * context.peers;
    uint64_t& epoch = epochs_in(own_mailbox(in))[p];
    const uint64_t current = generation();
    const uint64_t halted_in = cta.load_relaxed(state().progress.halted);
    const uint64_t seen = cta.acquire(epoch);
    const uint64_t value = sequence.number > earlier ? sequence.number - earlier : 0;
    return wanted && (in != sequence.buffer || await(seen, halted_in != current, epoch, value, p));
  }

  FERRY_DEVICE_FN bool await_posts() const {
    return holds_ticket() && wait_in_buffer([](Mailbox& mailbox) { return mailbox.posted; }, 0);
  }

  // Whether these headers describe one operation, with no fault. Copies them to `copy`, if given.
  FERRY_DEVICE_FN bool headers_match(const Header* posted, int count, Header* copy) const {
    const auto* words = reinterpret_cast<const int64_t*>(posted);
    return cta.all_of_sync(count * kHeaderWords, [&](int i) {
      const int word = i % kHeaderWords;
      const int64_t value = words[i];
      const int64_t first = words[word];
      if (copy != nullptr) reinterpret_cast<int64_t*>(copy)[i] = value;
      return word_matches(word, value, first);
    });
  }
  static constexpr bool word_matches(int word, int64_t value, int64_t others) {
    if (word == word_of(offsetof(Header, tokens))) return value >= 0 && value <= kMaxTokens;
    if (word == word_of(offsetof(Header, fault))) return value == Fault::kNone;
    return word >= Shape::kFields || value == others;
  }
  FERRY_DEVICE_FN bool accept_or_reject(bool agreed) const {
    if (!agreed)
      reject([&](Fault& fault) { find_fault(cta, context, everyone, sequence_.number, fault); });
    return agreed;
  }

  [[nodiscard]] FERRY_DEVICE_FN bool credit_can_wait() const {
    return !rejected_ && scratch.earlier_finished && !scratch.later_begun;
  }
  [[nodiscard]] FERRY_DEVICE_FN int buffer() const { return sequence_.buffer; }

  [[nodiscard]] FERRY_DEVICE_FN Mailbox& mailbox(int peer, int buffer) const {
    return *reinterpret_cast<Mailbox*>(context.segment[peer] +
                                       context.window.mailbox_offset(buffer));
  }
  [[nodiscard]] FERRY_DEVICE_FN Mailbox& own_mailbox(int buffer) const {
    return *reinterpret_cast<Mailbox*>(context.own_segment + context.window.mailbox_offset(buffer));
  }
  [[nodiscard]] FERRY_DEVICE_FN uint64_t generation() const { return state().progress.generation; }
  [[nodiscard]] FERRY_DEVICE_FN bool halted() const {
    return cta.load_relaxed(state().progress.halted) == generation();
  }
  FERRY_DEVICE_FN bool record_ok(bool fine) const {
    failed_ = failed_ || !fine;
    return fine;
  }
  FERRY_DEVICE_FN bool await(uint64_t seen, bool live, uint64_t& epoch, uint64_t value,
                             int peer) const {
    return live && (seen >= value || keep_waiting(cta, context, epoch, value, peer, timeout_tier_));
  }

  static constexpr int word_of(size_t offset) { return static_cast<int>(offset / sizeof(int64_t)); }

  mutable Sequence sequence_{};
  mutable TimeoutTier timeout_tier_ = TimeoutTier::kDirect;

 private:
  // The ticket is not this operation's: graphs that hold single halves were replayed out of order,
  // or the send phase had halted.
  FERRY_DEVICE_FN bool lose_ticket() const {
    cta.for_each_sync(1, [&](int) { halt(cta, context, {Fault::kLostTicket, context.rank}); });
    return record_ok(false);
  }

  template <class Epochs>
  FERRY_DEVICE_FN bool wait_in_buffer(Epochs epochs_in, uint64_t earlier) const {
    return record_ok(cta.all_of_sync(context.buffers * context.peers, [&](int i) {
      return await_in_buffer(i, sequence_, epochs_in, earlier);
    }));
  }

  // These are equal in all of a CTA's threads.
  mutable bool failed_ = false;    // This rank has halted.
  mutable bool rejected_ = false;  // The ranks have found a fault together.
  mutable bool fenced_ = false;    // Each thread p < ranks has fenced since the last read of a row.
};

}  // namespace ferry
