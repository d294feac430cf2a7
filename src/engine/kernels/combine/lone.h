// The combine of a layer's forward pass, for a small batch in a group of one rank.
//
// No row comes from a peer, and the plan is new, so the sums are right if the plan is alive. The
// CTAs therefore never meet. The first ends the operation while the GEMM still runs, and only the
// sums follow that. Combiner::is_lone has the conditions.
#pragma once

#include "engine/kernels/combine/own_sums.h"
#include "engine/kernels/sync/low_latency.h"

namespace ferry {

template <class Cta>
class LoneCombine : CombineBase {
  static constexpr FirstWarp kRehearsalWarp{8};  // Fetch the code of the sums.
  static constexpr FirstWarp kPlanWarps{9};      // Check that the dispatch has succeeded.

 public:
  FERRY_DEVICE_FN LoneCombine(Cta& cta, const Context& context, const CombineCall& call)
      : CombineBase(context, call, cta.scratch(), call.plan.ranks, call.plan.bins()),
        op_(cta, context, *scratch_.common, scratch_.headers),
        cta_(cta) {}

  FERRY_DEVICE_FN void run() const {
    if (cta_.index() < kEarlyCtas) cta_.rehearse_gather(kRehearsalWarp, /*flat=*/!call_.grouped);
    const OwnSums<Cta> sums(op_, *this);
    const auto routes = sums.load_routes();
    bool planned = true;
    cta_.for_each_on(kPlanWarps, 1, [&](int) {
      planned = plan_.head().id != 0;
      fixed_.inputs[me_] = {call_.x, call_.header.zero_copy.rows};
    });
    planned = cta_.sync_and(planned);
    if (planned) sums.list(routes, nullptr);
    if (cta_.index() == 0) end_operation();
    cta_.pdl_wait();
    cta_.pdl_trigger();
    if (planned) [[likely]] {
      sums.add(/*rehearsed=*/true);
    } else if (cta_.index() == 0) {
      fill_with_nan(cta_, call_);
    }
  }

 private:
  // These get their SMs first, so they have the time to fetch code for all.
  static constexpr int kEarlyCtas = 8;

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
