// Names each launch's NVTX range by its operation and phases.
#include "engine/trace/nvtx_range.h"

#include "engine/protocol/args.h"

#ifdef FERRY_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace ferry {
namespace {

#ifdef FERRY_WITH_CUDA
void push(const char* name) { nvtxRangePushA(name); }
void pop() { nvtxRangePop(); }
#else
void push(const char* /*name*/) {}
void pop() {}
#endif

const char* name_of(int op, uint32_t phases) {
  const bool sends = (phases & kSend) != 0;
  const bool receives = (phases & kReceive) != 0;
  if ((phases & kHalt) != 0) return "ferry halt";
  if (op == FERRY_OP_CHECK) return "ferry check";
  if (op == FERRY_OP_DISPATCH) {
    if (sends) return receives ? "ferry dispatch" : "ferry dispatch send";
    return receives ? "ferry dispatch receive" : "ferry dispatch count";
  }
  if (sends) return receives ? "ferry combine" : "ferry combine send";
  return receives ? "ferry combine receive" : "ferry combine release";
}

}  // namespace

NvtxRange::NvtxRange(int op, uint32_t phases) { push(name_of(op, phases)); }

NvtxRange::~NvtxRange() { pop(); }

}  // namespace ferry
