// The kernels' entry points: one `run` for each kind of call, which launch/ compiles for each back
// end.
//
// Dispatch and combine each have two schedules on one node, and two between nodes. The schedule
// never changes a bit of the result:
//
//   low_latency.h   a small batch on one node, in the ordinary case
//   intranode.h     any batch on one node: the *general* schedule
//   messages.h      a small batch between nodes: the low-latency schedule there
//   internode.h     any batch between nodes, in chunks
//
// All of them follow the protocol in sync/operation.h. So does combine/signals.h, which is the send
// phase of a combine whose input is still being written, and dispatch/pulled.h, which feeds a GEMM.
// combine/lone.h is a short cut for a layer with no peers.
#pragma once

#include <type_traits>

#include "engine/kernels/combine/internode.h"
#include "engine/kernels/combine/intranode.h"
#include "engine/kernels/combine/lone.h"
#include "engine/kernels/combine/low_latency.h"
#include "engine/kernels/combine/signals.h"
#include "engine/kernels/dispatch/internode.h"
#include "engine/kernels/dispatch/intranode.h"
#include "engine/kernels/dispatch/low_latency.h"
#include "engine/kernels/dispatch/pulled.h"
#include "engine/kernels/local/fingerprints.h"
#include "engine/kernels/local/tables.h"

namespace ferry {

// On one node, every launch is offered to the low-latency schedule first. That declines at once
// unless the host has set call.low_latency, as for any large batch, and may also stop part of the
// way. The general schedule then does what is left.
template <class General, class Cta, class Call>
FERRY_DEVICE_FN void take_over(Cta& cta, const Context& context, const Call& call,
                               Handover handover) {
  if (handover == Handover::kDone) return;
  cta.drop_cached_values();
  General(cta, context, call, handover).run();
}

template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const DispatchCall& call) {
  if constexpr (kInternode) {
    InternodeDispatch<Cta>(cta, context, call).run();
  } else {
    const Plan plan = low_latency_view(call.plan);
    const Handover handover = LowLatencyDispatch<Cta>(cta, context, call, plan).run();
    take_over<IntranodeDispatch<Cta>>(cta, context, call, handover);
  }
  // The caller may hold the plan before the receive phase fills it in, and until then it is dead.
  const bool begins_plan = context.phases == kSend && !call.reuses_plan && cta.index() == 0;
  cta.for_each(begins_plan ? 1 : 0, [&](int) { call.plan.head() = {}; });
}

template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const CombineCall& call) {
  if constexpr (kInternode) {
    InternodeCombine<Cta>(cta, context, call).run();
  } else {
    const Handover handover = LowLatencyCombine<Cta>(cta, context, call).run();
    take_over<IntranodeCombine<Cta>>(cta, context, call, handover);
  }
}

// The host launches these three on one node only.
template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const PulledDispatchCall& call) {
  PulledDispatch<Cta>(cta, context, call).run();
}
template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context,
                                const OverlappedCombineCall& call) {
  IntranodeCombine<Cta>(cta, context, call, Handover::kUntouched).run();
}
template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const LoneCombineCall& call) {
  LoneCombine<Cta>(cta, context, call).run();
}

// A check, or the refusal of a call with bad arguments, is an operation that has only a header.
template <class Cta>
FERRY_DEVICE_FN void run_control(const Operation<Cta>& op, const Header& header) {
  if (op.begin()) op.write_header(header, {});
  op.post(0, /*then_agrees=*/true);
  op.agree([] {});
  op.finish();
}

// Between nodes, a rank that refuses a call does not wait for the group's verdict. That would need
// the peers' receive halves, and they may be waiting for this rank to receive an earlier operation.
// It only relays the others' headers, and then raises its own fault. If an earlier operation is
// unfinished, even their posts may be held up by it. So it then waits only briefly for them, and
// halts if they do not come.
template <class Cta>
FERRY_DEVICE_FN void run_control(const InternodeOperation<Cta>& op, const Header& header) {
  if (op.begin()) op.write_header(header, {});
  op.post_header(0, /*then_agrees=*/true);
  if (header.fault.code == Fault::kNone) {
    op.agree();
  } else {
    const uint64_t brief_ns = std::min<uint64_t>(op.context.timeout_ns / 2, 2'000'000'000);
    const bool can_relay =
        op.scratch.earlier_finished || op.posts_come_within(brief_ns, op.net.neighbours());
    if (!can_relay || (op.relay() && header.host_waits == 0)) {
      op.cta.for_each_sync(1, [&](int) { op.fail(header.fault); });
      op.ok();
    }
  }
  op.finish();
}

// The control kernel has one CTA.
template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run_phases(Cta& cta, const Context& context, const ControlCall& call) {
  const ControlScratch scratch(BumpAllocator(cta.scratch() + (kInternode ? map_bytes(context) : 0)),
                               context.peers);
  if (!kInternode && context.phases == kRelease &&
      LowLatencyOperation<Cta>(cta, context, *scratch.common, scratch.headers).wait_for_readers()) {
    return;
  }
  const std::conditional_t<kInternode, InternodeOperation<Cta>, Operation<Cta>> op(
      cta, context, *scratch.common, scratch.headers);
  if (op.has(kHalt)) {
    cta.for_each_sync(1, [&](int) { halt(cta, context, call.header.fault); });
    op.announce();
  }
  if (op.has(kSend)) run_control(op, call.header);
  if (op.has(kRelease)) op.wait_for_readers();
  op.answer();
}

template <class Call>
concept CollectiveCall = std::is_base_of_v<DispatchCall, Call> ||
                         std::is_base_of_v<CombineCall, Call> || std::is_same_v<Call, ControlCall>;

FERRY_DEVICE_FN const PlanHead* earlier_plan(const DispatchCall& call) {
  return call.reuses_plan ? &call.plan.head() : nullptr;
}
FERRY_DEVICE_FN const PlanHead* earlier_plan(const CombineCall& call) { return &call.plan.head(); }
FERRY_DEVICE_FN const PlanHead* earlier_plan(const ControlCall& /*call*/) { return nullptr; }

template <bool kInternode, CtaBackEnd Cta, CollectiveCall Call>
FERRY_DEVICE_FN void run(Cta& cta, const Context& context, const Call& call) {
  if (has_masks(cta, context)) [[unlikely]]
    enter_gate(cta, context, earlier_plan(call));
  run_phases<kInternode>(cta, context, call);
  if (has_masks(cta, context)) [[unlikely]]
    leave_gate(cta, context);
}

}  // namespace ferry
