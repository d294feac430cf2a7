// Combine of small batches on one node, by the low-latency schedule. A CTA loads its part of the
// plan during a wait, so that only the rows and the peers' headers remain to be read after it.
//
// Send phase:
//   1. The arrival warps load this CTA's arrivals and prefetch their rows, while warps 12 to 15
//      load the sequence number and acquire the credits.
//   2. The arrival warps list the pushes, and the highest CTA writes the header.
//   3. All warps push the rows, or under `fast` their partial sums. The last CTA to arrive posts.
// Receive phase:
//   4. The route warps load this CTA's tokens' routes, while the wait warps acquire the posts.
//   5. The route warps prefetch the pushed rows, while other warps read the headers.
//   6. The route warps list the terms.
//   7. All warps add them up, and the last CTA to arrive gives credit.
//
// A CTA that has more rows or terms than threads goes on to the rest after step 3 or step 7.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Cta>
class LowLatencyCombine : CombineBase {
  static constexpr FirstWarp kOwnerWarps{9};    // Read each owner's entry of the plan.
  static constexpr FirstWarp kArrivalWarps{0};  // Send: load the arrivals, and list their pushes.
  static constexpr FirstWarp kRouteWarps{10};   // Receive: load the routes, and list their terms.
  static constexpr FirstWarp kInputWarps{14};   // Receive: find each peer's input from its header.

 public:
  FERRY_DEVICE_FN LowLatencyCombine(Cta& cta, const Context& context, const CombineCall& call)
      : CombineBase(context, call, cta.scratch(), call.plan.ranks, call.plan.bins()),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  [[nodiscard]] FERRY_DEVICE_FN Handover run() const {
    if (!call_.low_latency) return Handover::kUntouched;
    if (op_.has(kSend)) {
      if (!send()) return hand_over(/*posted=*/false);
      op_.post(call_.row_bytes);
      if (!op_.has(kReceive)) return Handover::kDone;
    }
    if (!receive()) return hand_over(/*posted=*/true);
    terms().finish();
    return Handover::kDone;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN Terms<Cta> terms() const { return {op_, *this}; }

  // After a GEMM, only what reads x or offers it to a peer waits for the launch before.
  FERRY_DEVICE_FN void await_input() const {
    if (call_.follows_gemm) cta_.pdl_wait();
  }
  [[nodiscard]] FERRY_DEVICE_FN Handover hand_over(bool posted) const {
    await_input();
    return op_.hand_over(posted);
  }

  // This must come before any access to memory.
  FERRY_DEVICE_FN void start() const {
    if (!call_.follows_gemm) cta_.pdl_wait();
    cta_.for_each_on(kOwnerWarps, plan_.ranks, [&](int p) { terms().read_owner(p, nullptr); });
  }

  // ---- The send phase ----

  // The CTAs take the arrivals in turn, and a thread takes one of an arrival's rows.
  struct PushedRow {
    int index;  // The arrival's index in the plan.
    Arrival arrival;
    LocalSlot local_slot;
  };
  [[nodiscard]] FERRY_DEVICE_FN int jobs_for(int arrivals) const {
    return small_quotient(arrivals + cta_.count() - 1, cta_.count());
  }
  [[nodiscard]] FERRY_DEVICE_FN PushedRow load_pushed_row(int first_job, int i) const {
    const int job = small_quotient(i, plan_.width());
    const int index_on_rank = i - job * plan_.width();
    // Rows that go separately spread more evenly if an arrival's go to different CTAs.
    const int skew =
        call_.grouped ? 0 : index_on_rank * small_quotient(cta_.count(), plan_.width());
    const int dealt = cta_.index() + skew;
    const int index =
        (first_job + job) * cta_.count() + (dealt < cta_.count() ? dealt : dealt - cta_.count());
    if (index >= plan_.arrival_room) return {index, {}, {}};
    const PushedRow row{index, plan_.arrivals()[index], plan_.local_slots(index)[index_on_rank]};
    const Source* sources = plan_.sources();
    const bool own =
        all_true(index >= sources[me_].first_arrival, index < sources[me_ + 1].first_arrival);
    const bool exists = all_true(plan_.head().id != 0, index < sources[plan_.ranks].first_arrival,
                                 index_on_rank < row.arrival.local_slots);
    if (all_true(exists, !own, call_.header.zero_copy.offset < 0))
      cta_.prefetch(call_.x.data + row.local_slot.row * call_.x.pitch, call_.row_bytes);
    return row;
  }

  // Otherwise the rows go as they are.
  [[nodiscard]] FERRY_DEVICE_FN bool pushes_sums() const {
    return call_.grouped && !plan_.by_rank();
  }

  FERRY_DEVICE_FN bool send() const {
    const bool last = cta_.index() == cta_.count() - 1;
    const bool pushes = call_.pushes(call_.header);
    const int room = std::min(plan_.arrival_room,
                              std::min(call_.small_tokens, int{kMaxDecodeTokens}) * plan_.ranks);
    const int most =
        pushes ? std::min(jobs_for(room), small_quotient(kMaxPreloads, plan_.width())) : 0;
    if (last) op_.fetch_header(call_.header);
    start();
    const auto preloaded = cta_.preload(kArrivalWarps, most * plan_.width(),
                                        [&](int i) { return load_pushed_row(0, i); });
    if (!op_.begin(true) || fixed_.plan_id == 0) return false;

    const int arrivals = pushes ? fixed_.owners[plan_.ranks - 1].end_arrival : 0;
    const int jobs = jobs_for(std::clamp(arrivals, 0, room));
    if (arrivals > room) return false;
    if (last) op_.write_header({fixed_.plan_id, 0});
    if (plan_.ranks > 1) await_input();
    if (!pushes || (plan_.ranks == 1 && !call_.reads_early)) return true;
    Span piece{0, std::min(jobs, most)};
    cta_.for_each_preloaded(preloaded, piece.count * plan_.width(),
                            [&](int i, const PushedRow& row) { list_push(i, row); });
    for (;;) {
      cta_.barrier();
      if (pushes_sums()) {
        cta_.gather_part(sums(piece.count, plan_.width(), /*flat=*/true), 0, 1);
      } else {
        cta_.copy({fixed_.copies, op_.scratch.listed, {call_.row_bytes, 0, 0}, 0});
      }
      if (piece.end() == jobs) [[likely]]
        return true;
      piece = {piece.end(), std::min(jobs - piece.end(), most)};
      cta_.barrier();
      cta_.for_each_sync(1, [&](int) { op_.scratch.listed = 0; });
      cta_.for_each(piece.count * plan_.width(),
                    [&](int i) { list_push(i, load_pushed_row(piece.begin, i)); });
    }
  }

  FERRY_DEVICE_FN void list_push(int i, const PushedRow& row) const {
    const int job = small_quotient(i, plan_.width());
    const int index_on_rank = i - job * plan_.width();
    int owner = 0;
    repeat(plan_.ranks, [&](int p) { owner += row.index >= fixed_.owners[p].end_arrival ? 1 : 0; });
    TaggedEntry entry{};
    if (owner < plan_.ranks && op_.scratch.spans[owner].count > 0) {
      entry = terms().pushed_entry(owner, op_.share_of(owner), row.arrival, row.local_slot,
                                   index_on_rank);
    }
    if (pushes_sums()) {
      fixed_.terms[i] = entry.term;
      if (index_on_rank == 0) fixed_.to[job] = entry.to;
    } else if (entry.to != nullptr) {
      fixed_.copies[cta_.add(&op_.scratch.listed, 1)] = {entry.term.row, entry.to, nullptr};
    }
  }

  // ---- The receive phase ----

  // If there are more CTAs than tokens, several share a token, each with a part of its columns.
  FERRY_DEVICE_FN bool receive() const {
    const int fanin = terms().fanin();
    const int parts =
        std::clamp(small_quotient(cta_.count(), std::max(plan_.tokens, 1)), 1, int{kMostParts});
    const int group = small_quotient(cta_.index(), parts);
    const int part = cta_.index() - group * parts;
    const Span own = small_split(plan_.tokens, cta_.count(), group);
    const Span tokens{own.begin, std::min(own.count, small_quotient(kMaxPreloads, fanin))};
    const int entries = tokens.count * fanin;
    if (!op_.has(kSend)) start();
    const auto preloaded = cta_.preload(kRouteWarps, entries, [&](int i) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      return slot < plan_.topk ? call_.route(tokens.begin + job, slot) : Route{.physical_id = -1};
    });
    terms().read_bases();
    if (!op_.await_posts()) return false;

    std::byte* cells = op_.own_share();
    // The headers have not been read yet, so this guesses: if this rank's input is not zero-copy,
    // its peers' most likely are not either. With few rows the prefetch is not worth its
    // instructions.
    const bool pushed = call_.header.zero_copy.offset < 0 && parts == 1 && fixed_.plan_id != 0;
    cta_.for_each_preloaded(preloaded, pushed ? entries : 0, [&](int i, const Route& route) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      const int rank = plan_.rank_of(std::max<int>(route.physical_id, 0));
      if (route.physical_id < 0 || rank == me_ || (call_.grouped && route.index_on_rank != 0))
        return;
      cta_.prefetch(cell_of(call_, cells, tokens.begin + job, rank, slot), call_.row_bytes);
    });
    bool ordinary = true;
    cta_.for_each_on(kInputWarps, plan_.ranks, [&](int p) {
      const HeapRows zero_copy = op_.own_mailbox().header[p].zero_copy;
      fixed_.inputs[p] = find_input(op_, call_, p, zero_copy, op_.state().heap[p]);
      ordinary = ordinary && terms().small(fixed_.owners[p].tokens) &&
                 (zero_copy.offset < 0 || (zero_copy.offset | zero_copy.pitch) % 16 == 0);
    });
    if (!op_.agree(ordinary)) return false;

    cta_.for_each_preloaded(preloaded, entries, [&](int i, const Route& route) {
      const int job = small_quotient(i, fanin);
      const int slot = i - job * fanin;
      const TaggedEntry entry = summand(call_, tokens.begin + job, slot, [&](int token, int) {
        return terms().added_entry(token, slot, route, cells, 0, /*once=*/part == 0);
      });
      fixed_.terms[job * fanin + entry.position] = entry.term;
      if (slot == 0) fixed_.to[job] = entry.to;
    });
    cta_.barrier();
    await_input();
    if (entries > 0) cta_.gather_part(sums(tokens.count, fanin, !call_.grouped), part, parts);
    if (tokens.count == own.count) [[likely]]
      return true;
    cta_.barrier();
    add_to_output(
        op_, call_, scratch_, {tokens.end(), own.count - tokens.count}, [&](int token, int slot) {
          return terms().added_entry(token, slot, call_.route(token, slot), cells, 0, true);
        });
    return true;
  }

  [[nodiscard]] FERRY_DEVICE_FN GatherJobs sums(int count, int fanin, bool flat) const {
    return {fixed_.terms, fixed_.to, count, fanin, call_.dtype, call_.row_bytes, false, flat};
  }

  // More parts would leave a CTA too few columns to pay for its lists.
  static constexpr int kMostParts = 8;

  LowLatencyOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
