// Where every wait for another rank goes if it falls short, and where its time is counted.
#pragma once

#include "engine/kernels/sync/masking.h"

namespace ferry {

// Takes over a wait whose first load fell short. Returns whether `epoch` reached `value`, and halts
// this rank if it did not.
template <class Cta>
FERRY_DEVICE_COLD bool keep_waiting(const Cta cta, const Context& context, uint64_t& epoch,
                                    uint64_t value, int who, TimeoutTier tier) {
  // The CTAs wait for much the same things, so only the first records its time. In the count phase,
  // though, the only CTA that waits may be any one. Between nodes, that is so after the posts.
  const bool alone =
      (context.phases & kCount) != 0 && !(context.internode() && tier == TimeoutTier::kDirect);
  const bool accounts = cta.index() == 0 || alone;
  const bool timed =
      (context.waited != nullptr || context.traced()) && accounts && who != context.peer;
  const uint64_t start = timed ? cta.now() : 0;
  const bool reached = has_masks(cta, context)
                           ? MaskedWait<Cta>(cta, context, epoch, value, who).run()
                           : spin_until(cta, context, epoch, value, who, tier);
  if (!timed) return reached;
  const uint64_t elapsed = cta.now() - start;
  const int rank = Awaited::of<Cta>(context, who).rank;
  if (context.waited != nullptr) cta.accumulate(context.waited[rank], elapsed);
  if (context.traced()) cta.accumulate(context.trace.counters->waited[rank], elapsed);
  return reached;
}

}  // namespace ferry
