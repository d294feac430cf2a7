// Dispatch of a small batch with new routing on one node, by the low-latency schedule.
//
// Send phase. The CTAs have the same roles as in intranode.h, so each can hand over by itself.
//   1. `mark`: the top-k warps load the ids, and put each token in a bit set for each of its bins.
//      A planning CTA marks the whole batch, and a pushing CTA only its own tokens. Meanwhile
//      warps 12 to 15 load the sequence number and acquire the credits.
//   2. `route`: a planner's route warps write each slot's route to every peer. A slot's ordinal is
//      the number of earlier tokens in its set, so no stable count is needed.
//   3. The highest planner writes the header and the counts. All of a pusher's warps push rows.
//   4. The last CTA to arrive posts.
// Receive phase:
//   5. The wait warps acquire the peers' posts.
//   6. The route warps load the routes and prefetch their rows, while other warps compare the
//      headers and add up the counts.
//   7. The route warps enter each slot in the plan, and list its copy.
//   8. All warps copy the rows from the window to the output.
//   9. The last CTA to arrive gives credit.
//
// A CTA that has more tokens than a set holds repeats steps 1 to 3, and one that has more slots
// than threads repeats steps 7 and 8.
#pragma once

#include "engine/kernels/dispatch/copy_lists.h"
#include "engine/kernels/dispatch/epilogue.h"
#include "engine/kernels/dispatch/offsets.h"
#include "engine/kernels/dispatch/planner.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Cta>
class LowLatencyDispatch : DispatchBase {
  static constexpr FirstWarp kPrefetchWarps{14};  // Send: prefetch the rows to push.
  static constexpr FirstWarp kRouteWarps{10};     // Compute the routes, or on receiving load them.
  static constexpr FirstWarp kTopkWarps{0};       // Send: load the top-k ids and weights.
  static constexpr FirstWarp kCheckWarps{
      9};  // Check that the case is the ordinary one, and do small jobs.

 public:
  FERRY_DEVICE_FN LowLatencyDispatch(Cta& cta, const Context& context, const DispatchCall& call,
                                     const Plan& plan)
      : DispatchBase(context, call, plan, cta.scratch()),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  [[nodiscard]] FERRY_DEVICE_FN Handover run() const {
    if (!call_.low_latency) return Handover::kUntouched;
    if (op_.has(kSend)) {
      if (!send()) return op_.hand_over(/*posted=*/false);
      op_.post(call_.format.total_bytes());
      if (!op_.has(kReceive)) return Handover::kDone;
    }
    if (!list_rows()) return op_.hand_over(/*posted=*/true);
    copy_rows();
    epilogue().finish();
    return Handover::kDone;
  }

 private:
  [[nodiscard]] FERRY_DEVICE_FN CopyLists<Cta> copy_lists() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN Epilogue<Cta> epilogue() const { return {op_, *this}; }

  [[nodiscard]] FERRY_DEVICE_FN PackedRoute* routes(std::byte* window, int source) const {
    return reinterpret_cast<PackedRoute*>(op_.small_area(window, source));
  }
  [[nodiscard]] FERRY_DEVICE_FN std::byte* cell(std::byte* window, int source, int tokens,
                                                int token) const {
    return cells(op_.small_area(window, source), tokens).row(token);
  }

  // ---- The send phase ----

  FERRY_DEVICE_FN bool send() const {
    const int planners = call_.planners_among(cta_.count());
    const int first_pusher = cta_.count() > 1 ? planners : 0;
    const bool plans = cta_.index() < planners;
    const bool posts = cta_.index() == planners - 1;
    const Span rows =
        cta_.index() < first_pusher
            ? Span{0, 0}
            : small_split(plan_.tokens, cta_.count() - first_pusher, cta_.index() - first_pusher);
    cta_.for_each_on(kPrefetchWarps, rows.count,
                     [&](int i) { cta_.prefetch(call_.x.row(rows.begin + i), call_.x_row_bytes); });
    if (posts) op_.fetch_header(call_.header);
    const Span seen = plans ? Span{0, plan_.tokens} : rows;
    const Span routed = plans ? small_split(plan_.tokens, planners, cta_.index()) : Span{0, 0};
    const int most = std::min(small_quotient(kPlanSlots, plan_.topk), int{kLowLatencyTokens});
    for (Span piece{seen.begin, std::min(most, seen.count)};;) {
      const bool ordinary = mark(piece);
      if (!(piece.begin == seen.begin ? op_.begin(ordinary) : cta_.sync_and(ordinary)))
        return false;

      const Span own = common(routed, piece);
      cta_.for_each_on(kRouteWarps, own.count * plan_.topk, [&](int i) {
        route(piece.begin, (own.begin - piece.begin) * plan_.topk + i);
      });
      const bool last = piece.end() == seen.end();
      if (posts && last) send_counts(piece.begin);
      push(common(rows, piece), piece.begin);
      if (last) [[likely]]
        return true;
      cta_.barrier();
      cta_.for_each_sync(plans ? plan_.bins() : 0, [&](int bin) {
        scratch_.total[bin] = count_before(piece.begin, bin, kLowLatencyTokens);
      });
      piece = {piece.end(), std::min(most, seen.end() - piece.end())};
    }
  }

  // In a planner, the batch's slots in a bin before a token of the piece that starts at `first`.
  [[nodiscard]] FERRY_DEVICE_FN int count_before(int first, int bin, int token) const {
    return (first > 0 ? scratch_.total[bin] : 0) +
           fixed_.low_latency.tokens[bin].count_before(token);
  }

  FERRY_DEVICE_FN void push(Span rows, int first) const {
    in_pieces({0, plan_.ranks}, kFewTerms, [&](Span ranks) {
      cta_.fan_out(
          {call_.x, rows.begin, rows.count, ranks.count, call_.format, call_.quantize},
          [&](int token, int k) {
            const int p = ranks.begin + k;
            const TokenSet& wanted = fixed_.low_latency.tokens[plan_.physical_experts() + p];
            return wanted.has(token - first) ? cell(op_.share_of(p), me_, plan_.tokens, token)
                                             : nullptr;
          });
    });
  }

  // Returns false in a thread that finds a fault, or a token that has one physical expert twice,
  // which a set cannot count. The sets and the tables count from the first of `tokens`.
  [[nodiscard]] FERRY_DEVICE_FN bool mark(Span tokens) const {
    struct Choice {
      int64_t expert;
      int64_t placement;
      float weight;
    };
    const Planner<Cta> planner(op_, *this);
    const int slots = tokens.count * plan_.topk;
    const auto hold = [&](int first) {
      return cta_.preload(
          kTopkWarps, std::min(slots - first, int{kMaxPreloads}), [this, tokens, first](int i) {
            const int token = small_quotient(first + i, plan_.topk);
            const int slot = first + i - token * plan_.topk;
            return Choice{call_.routing.id(tokens.begin + token, slot), op_.state().placement.hash,
                          call_.routing.weight(tokens.begin + token, slot)};
          });
    };
    static_assert(kPlanSlots <= 2 * kMaxPreloads);
    cta_.for_each_sync(plan_.bins(), [&](int bin) { fixed_.low_latency.tokens[bin] = {}; });
    cta_.pdl_wait();
    const auto choices = hold(0);
    const auto later = hold(kMaxPreloads);

    bool ordinary = true;
    const auto mark_from = [&](int first, const auto& preloaded) {
      cta_.for_each_preloaded(
          preloaded, std::min(slots - first, int{kMaxPreloads}), [&](int i, const Choice& choice) {
            const int at = first + i;
            const int token = small_quotient(at, plan_.topk);
            const int slot = at - token * plan_.topk;
            const int physical_id = planner.physical_id_of(choice.expert, tokens.begin + token,
                                                           slot, choice.placement != 0);
            const int rank = physical_id >= 0 ? plan_.rank_of(physical_id) : plan_.ranks;
            fixed_.low_latency.sorts[at] = sort_key(rank, slot);
            fixed_.low_latency.weights[at] = choice.weight;
            fixed_.low_latency.physical_experts[at] = static_cast<int16_t>(physical_id);
            if (physical_id < 0) {
              ordinary = ordinary && physical_id == Planner<Cta>::kUnused;
              return;
            }
            fixed_.low_latency.tokens[plan_.physical_experts() + rank].insert(cta_, token);
            ordinary = fixed_.low_latency.tokens[physical_id].insert(cta_, token) && ordinary;
          });
    };
    mark_from(0, choices);
    if (slots > kMaxPreloads) mark_from(kMaxPreloads, later);
    cta_.for_each_on(kCheckWarps, 1, [&](int) {
      const int64_t placement_hash = planner.id_or_hash();
      ordinary = !planner.wrong_width() && ordinary;
      fixed_.low_latency.placement_hash = placement_hash;
    });
    return ordinary;
  }

  FERRY_DEVICE_FN void route(int first, int slot) const {
    const SortedSlot at = SortedSlot::of(&fixed_.low_latency.sorts[slot], plan_.topk);
    const int token = small_quotient(slot, plan_.topk);
    const int physical_id = fixed_.low_latency.physical_experts[slot];
    Route route{0,
                0,
                at.order,
                fixed_.low_latency.weights[slot],
                physical_id,
                at.index_on_rank(),
                at.others_on_rank()};
    if (physical_id >= 0) {
      route.ordinal = count_before(first, physical_id, token);
      route.arrival = count_before(first, plan_.physical_experts() + at.rank, token);
    }
    const PackedRoute packed(route);
    plan_.routes(first)[slot] = packed;
    Planner<Cta>(op_, *this)
        .record_expert(first + token, at.slot, physical_id, fixed_.low_latency.placement_hash != 0);
    repeat(plan_.ranks,
           [&](int p) { routes(op_.share_of(p), me_)[first * plan_.topk + slot] = packed; });
  }

  FERRY_DEVICE_FN void send_counts(int first) const {
    op_.write_header({0, fixed_.low_latency.placement_hash});
    // list_rows reads this in every CTA. It is a plain store, which arrive_last and this rank's own
    // `posted` publish.
    cta_.for_each_on(kCheckWarps, 1, [&](int) { op_.state().planned[0] = op_.sequence(); });
    cta_.for_each(plan_.bins(), [&](int bin) {
      const int count = count_before(first, bin, kLowLatencyTokens);
      const int rank = bin - plan_.physical_experts();
      if (rank >= 0 && rank != me_) op_.scratch.moved[0][rank] = count;
      plan_.counts()[bin] = count;
      repeat(plan_.ranks, [&](int p) { op_.counts(p, me_)[bin] = count; });
    });
  }

  // ---- The receive phase ----

  // The CTAs take the sources' interleaved tokens in turn, and a thread takes a slot.
  struct Slot {
    int source;
    int token;
    int slot;
  };
  [[nodiscard]] FERRY_DEVICE_FN Slot slot_at(int i) const {
    const int job = small_quotient(i, plan_.topk);
    const int position = job * cta_.count() + cta_.index();
    const int token = small_quotient(position, plan_.ranks);
    return {position - token * plan_.ranks, token, i - job * plan_.topk};
  }
  // The most slots that a CTA has, if no source has more than `tokens`.
  [[nodiscard]] FERRY_DEVICE_FN int slots_for(int tokens) const {
    return small_quotient(tokens * plan_.ranks + cta_.count() - 1, cta_.count()) * plan_.topk;
  }

  static FERRY_DEVICE_FN int clamped_tokens(const Header& header) {
    return static_cast<int>(std::min<uint64_t>(header.tokens, kMaxDecodeTokens));
  }
  [[nodiscard]] FERRY_DEVICE_FN bool fit(int tokens) const {
    return bytes_for(tokens) <= context_.region_bytes;
  }

  // Loads a slot's route, and prefetches its row. The result is junk if the source has no such
  // token.
  [[nodiscard]] FERRY_DEVICE_FN PackedRoute fetch(Slot at) const {
    const int index = at.token * plan_.topk + at.slot;
    const bool inside = (index + 1) * int64_t{sizeof(PackedRoute)} <= context_.region_bytes;
    const PackedRoute route = routes(op_.own_share(), at.source)[inside ? index : 0];
    const int tokens = clamped_tokens(op_.own_mailbox().header[at.source]);
    if (all_true(at.token < tokens, fit(tokens), here(route.physical_id()),
                 route.unpacked().index_on_rank == 0)) {
      cta_.prefetch(cell(op_.own_share(), at.source, tokens, at.token),
                    static_cast<int>(call_.cell()));
    }
    return route;
  }

  // How many of a CTA's slots are loaded before the headers say how many there are.
  [[nodiscard]] FERRY_DEVICE_FN int first_slots() const {
    return std::min(slots_for(kLowLatencyTokens), int{kMaxPreloads});
  }

  FERRY_DEVICE_FN bool list_rows() const {
    const int most = first_slots();
    cta_.for_each_on(kCheckWarps, 1, [&](int) { scratch_.regions[me_] = own_output(); });
    if (!op_.has(kSend)) cta_.pdl_wait();
    if (!op_.await_posts()) return false;

    // The routes are loaded at the same time as the headers, which then say how many of them are
    // valid.
    const auto preloaded =
        cta_.preload(kRouteWarps, most, [&](int i) { return fetch(slot_at(i)); });
    bool ordinary = true;
    cta_.for_each_on(kCheckWarps, plan_.ranks, [&](int p) {
      const Header& header = op_.own_mailbox().header[p];
      const int tokens = clamped_tokens(header);
      // If any CTA has handed over in this launch, so has the planner that posts, since it sees
      // every token.
      const bool all_here = !op_.has(kSend) || op_.state().planned[0] == op_.sequence();
      ordinary = all_true(ordinary, all_here, header.small != 0, tokens == header.tokens,
                          slots_for(tokens) < kSmallDividends, fit(tokens));
      if (header.small != 0 && slots_for(tokens) > most) [[unlikely]]
        cta_.max(&op_.scratch.summary.longest_small, tokens);
    });
    const Offsets<Cta> offsets(op_, *this);
    offsets.add_up_posts();
    if (!op_.agree(ordinary) || !offsets.all_fit()) return false;

    cta_.for_each_preloaded(preloaded, most,
                            [&](int i, PackedRoute packed) { list_copy(slot_at(i), packed); });
    if (cta_.index() == cta_.count() - 1) epilogue().record(op_.scratch.first);
    cta_.barrier();
    return true;
  }

  FERRY_DEVICE_FN void copy_rows() const {
    for (int done = first_slots();; done += kMaxPreloads) {
      cta_.copy(
          {fixed_.copies, op_.scratch.listed, call_.format, scratch_.regions[me_].scale_step});
      const int longest = op_.scratch.summary.longest_small;
      if (longest == 0 || done >= slots_for(longest)) [[likely]]
        break;
      cta_.barrier();
      cta_.for_each_sync(1, [&](int) { op_.scratch.listed = 0; });
      cta_.for_each_sync(std::min(slots_for(longest) - done, int{kMaxPreloads}), [&](int i) {
        const Slot at = slot_at(done + i);
        list_copy(at, fetch(at));
      });
    }
    if (call_.alignment != 1 || call_.swizzles()) [[unlikely]]
      epilogue().clear_unused_rows();
  }

  FERRY_DEVICE_FN void list_copy(Slot at, PackedRoute packed) const {
    const auto tokens = static_cast<int>(op_.headers[at.source].tokens);
    if (at.token >= tokens || !here(packed.physical_id())) return;
    const int row =
        copy_lists().record_slot(at.source, at.token, at.slot, packed.unpacked(), nullptr);
    if (row < 0) return;
    const Region& out = scratch_.regions[me_];
    fixed_.copies[cta_.add(&op_.scratch.listed, 1)] = {
        cell(op_.own_share(), at.source, tokens, at.token), out.row(row), out.row_scales(row)};
  }

  LowLatencyOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
