// The combine of a layer's forward pass, for a small batch in a group of one rank.
//
// No row comes from a peer, and the plan is new, so the sums are right if the plan is alive. The
// CTAs therefore never meet. The first ends the operation while the GEMM still runs, and only the
// sums follow that. Combiner::is_lone has the conditions.
#pragma once

#include "engine/kernels/combine/terms.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Cta>
class LoneCombine : CombineBase {
  static constexpr FirstWarp kRehearsalWarp{8};  // Fetch the code of the sums.
  static constexpr FirstWarp kPlanWarps{9};      // Check that the dispatch has succeeded.
  static constexpr FirstWarp kRouteWarps{10};    // Load the routes, and list their terms.

 public:
  FERRY_DEVICE_FN LoneCombine(Cta& cta, const Context& context, const CombineCall& call)
      : CombineBase(context, call, cta.scratch(), call.plan.ranks, call.plan.bins()),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    if (cta_.index() < kEarlyCtas) cta_.rehearse_gather(kRehearsalWarp, /*flat=*/!call_.grouped);
    // If there are more CTAs than tokens, several share a token, each with a part of its columns.
    const int parts =
        std::clamp(small_quotient(cta_.count(), std::max(plan_.tokens, 1)), 1, int{kEarlyCtas});
    const int group = small_quotient(cta_.index(), parts);
    const Span tokens = small_split(plan_.tokens, cta_.count(), group);
    const int entries = tokens.count * fanin();
    const auto routes = cta_.preload(kRouteWarps, entries, [&](int i) {
      const auto [job, slot] = entry_at(i);
      return slot < plan_.topk ? call_.route(tokens.begin + job, slot) : Route{.physical_id = -1};
    });
    terms().read_bases();
    bool planned = true;
    cta_.for_each_on(kPlanWarps, 1, [&](int) {
      planned = plan_.head().id != 0;
      fixed_.inputs[me_] = {call_.x, call_.header.zero_copy.rows};
    });
    planned = cta_.sync_and(planned);
    cta_.for_each_preloaded(routes, planned ? entries : 0,
                            [&](int i, const Route& route) { list(tokens.begin, i, route); });
    cta_.barrier();
    if (cta_.index() == 0) end_operation();
    cta_.pdl_wait();
    cta_.pdl_trigger();
    if (!planned && cta_.index() == 0) [[unlikely]]
      fill_with_nan(cta_, call_);
    if (!planned || entries == 0) return;
    cta_.gather_part({fixed_.terms, fixed_.to, tokens.count, fanin(), call_.dtype, call_.row_bytes,
                      false, /*flat=*/!call_.grouped},
                     cta_.index() - group * parts, parts, /*rehearsed=*/true);
  }

 private:
  // These get their SMs first, so they have the time to fetch code for all. A single token
  // goes to them alone.
  static constexpr int kEarlyCtas = 8;

  [[nodiscard]] FERRY_DEVICE_FN Terms<Cta> terms() const { return {op_, *this}; }
  [[nodiscard]] FERRY_DEVICE_FN int fanin() const { return terms().fanin(); }

  struct Entry {
    int job;   // Which of this CTA's tokens.
    int slot;  // Those past the top-k are the biases.
  };
  [[nodiscard]] FERRY_DEVICE_FN Entry entry_at(int i) const {
    const int job = small_quotient(i, fanin());
    return {job, i - job * fanin()};
  }

  FERRY_DEVICE_FN void list(int first_token, int i, const Route& route) const {
    const auto [job, slot] = entry_at(i);
    const TaggedEntry entry = summand(call_, first_token + job, slot, [&](int token, int own) {
      return terms().added_entry(token, own, route, nullptr, 0, /*once=*/false);
    });
    fixed_.terms[job * fanin() + entry.position] = entry.term;
    if (slot == 0) fixed_.to[job] = entry.to;
  }

  // No other CTA reads the rank's progress. If the dispatch has failed, the rank has halted.
  FERRY_DEVICE_FN void end_operation() const {
    if (op_.begin(true)) {
      op_.release_post(/*enters=*/false);
      op_.finish(/*awaited=*/false);
    } else {
      op_.announce();
    }
    op_.answer();
  }

  LowLatencyOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
