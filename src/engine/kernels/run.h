// The whole schedule, for a back end to compile against its Team: once for a group on one node, and
// once for a group across nodes.
#pragma once

#include <type_traits>

#include "engine/kernels/combine/internode.h"
#include "engine/kernels/combine/intranode.h"
#include "engine/kernels/combine/low_latency.h"
#include "engine/kernels/dispatch/internode.h"
#include "engine/kernels/dispatch/intranode.h"
#include "engine/kernels/dispatch/low_latency.h"
#include "engine/kernels/local/fingerprints.h"
#include "engine/kernels/local/tables.h"

namespace ferry {

// On one node, the full schedule takes over from where the express one has stopped.
template <class Quick, class Full, class Team, class Call>
FERRY_SHARED void run_within(Team& team, const Context& context, const Call& call) {
  const Stage stage = Quick(team, context, call).run();
  if (stage == Stage::kDone) return;
  team.start_afresh();
  Full(team, context, call, stage).run();
}

template <bool kAcross, class Team>
FERRY_SHARED void run(Team& team, const Context& context, const DispatchCall& call) {
  if constexpr (kAcross) {
    DispatchAcross<Team>(team, context, call).run();
  } else {
    run_within<ExpressDispatch<Team>, Dispatch<Team>>(team, context, call);
  }
}

template <bool kAcross, class Team>
FERRY_SHARED void run(Team& team, const Context& context, const CombineCall& call) {
  if constexpr (kAcross) {
    CombineAcross<Team>(team, context, call).run();
  } else {
    run_within<ExpressCombine<Team>, Combine<Team>>(team, context, call);
  }
}

template <class Team>
FERRY_SHARED void take_turn(const Operation<Team>& op, const Header& header) {
  if (op.begin()) op.write_header(header, {});
  op.post(0, /*then_agrees=*/true);
  op.agree([] {});
  op.finish();
}

// The verdict would need the peers' receive halves, which may come only after one of this rank's.
// So a rank that refuses does its part for the others, and goes by its own fault. Even their posts
// may be waiting for it to receive an earlier operation: if they do not come, it has to halt.
template <class Team>
FERRY_SHARED void take_turn(const Across<Team>& op, const Header& header) {
  if (op.begin()) op.write_header(header, {});
  op.post(0, 0, /*then_agrees=*/true);
  if (header.fault.code == Fault::kNone) {
    op.agree([] {});
  } else {
    const uint64_t patience = std::min<uint64_t>(op.context.timeout_ns / 2, 2'000'000'000);
    const bool free =
        op.scratch.earlier_finished || op.posts_come_within(patience, op.reach.board.neighbours);
    if (!free || (op.relay([] {}) && header.host_waits == 0)) {
      op.team.each(1, [&](int) { op.fail(header.fault); });
      op.sound();
    }
  }
  op.finish();
}

// One team runs this.
template <bool kAcross, class Team>
FERRY_SHARED void run(Team& team, const Context& context, const ControlCall& call) {
  const ControlScratch scratch(Carver(team.scratch() + (kAcross ? map_bytes(context) : 0)),
                               context.peers);
  if (!kAcross && context.steps == kRelease &&
      Express<Team>(team, context, *scratch.common, scratch.headers).release()) {
    return;
  }
  const std::conditional_t<kAcross, Across<Team>, Operation<Team>> op(
      team, context, *scratch.common, scratch.headers);
  if (op.has(kHalt)) {
    team.each(1, [&](int) { halt(team, context, call.header.fault); });
    op.announce();
  }
  if (op.has(kSend)) take_turn(op, call.header);
  if (op.has(kRelease)) op.release();
  op.answer();
}

}  // namespace ferry
