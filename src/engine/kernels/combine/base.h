// What all the parts of the combine kernel share: the call, the plan and the scratch.
#pragma once

#include "engine/protocol/scratch.h"

namespace ferry {

class CombineBase {
 public:
  // `memory` is the part of the CTA's scratch that holds a CombineScratch.
  FERRY_DEVICE_FN CombineBase(const Context& context, const CombineCall& call, std::byte* memory,
                              int peers, int bins)
      : context_(context),
        call_(call),
        plan_(call.plan),
        scratch_(BumpAllocator(memory), call, peers, bins),
        fixed_(*scratch_.fixed),
        me_(context.peer) {}

 protected:
  const Context& context_;
  const CombineCall& call_;
  const Plan& plan_;
  const CombineScratch scratch_;
  CombineScratch::Fixed& fixed_;
  const int me_;  // This rank's number in its node.
};

}  // namespace ferry
