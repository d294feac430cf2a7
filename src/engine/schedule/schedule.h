// The whole schedule, for a back end to compile against its Team.
#pragma once

#include "engine/schedule/combine.h"
#include "engine/schedule/dispatch.h"

namespace ferry {

template <class Team>
FERRY_SHARED void run(Team& team, const Context& context, const DispatchCall& call) {
  Dispatch<Team>(team, context, call).run();
}

template <class Team>
FERRY_SHARED void run(Team& team, const Context& context, const CombineCall& call) {
  Combine<Team>(team, context, call).run();
}

// One team runs this.
template <class Team>
FERRY_SHARED void run(Team& team, const Context& context, const ControlCall& call) {
  const ControlScratch scratch(Carver(team.scratch()), context.ranks);
  const Operation<Team> op(team, context, *scratch.common, scratch.headers);
  if (op.has(kHalt)) {
    team.each(1, [&](int) { halt(team, context, call.header.fault); });
    op.announce();
  }
  if (op.has(kSend)) {
    if (op.begin()) op.write_header(call.header, {});
    op.post(0, /*then_agrees=*/true);
    op.agree([] {});
    op.finish();
  }
  if (op.has(kRelease)) op.release();
  op.answer();
}

}  // namespace ferry
