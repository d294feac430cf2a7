// The combine of a layer's forward pass, for a small batch in a group of one rank.
//
// No row comes from a peer, and the plan is new, so the sums are right if the plan is alive. The
// CTAs therefore never meet. The first ends the operation while the GEMM still runs, and only the
// sums follow that.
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

  // Returns false in all CTAs or in none, and then has written only scratch.
  [[nodiscard]] FERRY_DEVICE_FN bool run() const {
    if (!applies()) return false;
    if (cta_.index() < kEarlyCtas) cta_.rehearse_gather(kRehearsalWarp, /*flat=*/!call_.grouped);
    const OwnSums<Cta> sums(op_, *this);
    const auto routes = sums.load_routes();
    bool planned = true;
    cta_.for_each_on(kPlanWarps, 1, [&](int) {
      planned = plan_.head().id != 0;
      fixed_.inputs[me_] = {call_.x, call_.header.zero_copy.rows};
    });
    if (!cta_.sync_and(planned)) return false;
    sums.list(routes, nullptr);
    if (cta_.index() == 0) end_operation();
    cta_.pdl_wait();
    cta_.pdl_trigger();
    sums.add(/*rehearsed=*/true);
    return true;
  }

 private:
  // These get their SMs first, so they have the time to fetch code for all.
  static constexpr int kEarlyCtas = 8;

  // A trace's end is taken by the last CTA to arrive, and under masks all leave through the gate.
  [[nodiscard]] FERRY_DEVICE_FN bool applies() const {
    const int fanin = plan_.topk + call_.biases;
    return plan_.ranks == 1 && call_.follows_gemm && call_.new_plan && call_.low_latency &&
           !op_.has(kRelease) && !context_.traced() && !has_masks(cta_, context_) &&
           plan_.tokens <= small_quotient(kMaxPreloads, fanin) * cta_.count();
  }

  // No other CTA reads the rank's progress.
  FERRY_DEVICE_FN void end_operation() const {
    if (op_.begin(true)) {
      op_.release_post(/*enters=*/false);
      op_.finish(/*awaited=*/false);
    } else {
      op_.announce();  // An unfinished operation holds the buffer.
    }
    op_.answer();
  }

  LowLatencyOperation<Cta> op_;
  Cta& cta_;
};

}  // namespace ferry
