// The local kernels behind the calls that read and change masks. Each has one CTA.
#pragma once

#include "engine/kernels/sync/masking.h"
#include "engine/protocol/local_args.h"

namespace ferry {

// A rank that has halted reaches no rank at all, and its results are void.
template <class Cta>
FERRY_DEVICE_FN void query_masks(const Cta& cta, const Context& context, const Table& out) {
  const Progress& progress = context.control().state.progress;
  MaskReport& report = context.report->masks;
  cta.for_each(context.ranks, [&](int rank) {
    const bool halted = progress.halted == progress.generation || cta.acquire(report.left_out) != 0;
    out.at(rank) = halted || cta.acquire(report.masked[rank]) != 0 ? 1 : 0;
  });
}

// Bars a peer, and forgets the posts that it has made for the operations that it is masked from.
// No other launch of this rank is running.
template <class Cta>
FERRY_DEVICE_FN void bar_peer(const Cta& cta, const Context& context, const BarredPeer& call) {
  const bool barred = cta.all_of_sync(1, [&](int) {
    const uint64_t give_up = cta.now() + patience_ns(context.timeout_ns) + 1'000'000'000;
    Bar<Cta> bar(cta, context, call.peer);
    for (typename Cta::Waiter waiter(cta); !bar.holds(call.record); waiter.pause()) {
      if (cta.now() > give_up) return false;
    }
    return true;
  });
  if (!barred) return announce_halt(cta, context);
  cta.for_each(context.buffers * context.peers, [&](int i) {
    const int p = i % context.peers;
    if (!call.forgets[p]) return;
    auto& mailbox = *reinterpret_cast<Mailbox*>(context.segment[p] +
                                                context.window.mailbox_offset(i / context.peers));
    uint64_t& posted = mailbox.posted[call.peer];
    if (cta.acquire(posted) >= call.from) cta.release(p, posted, 0);
  });
}

}  // namespace ferry
