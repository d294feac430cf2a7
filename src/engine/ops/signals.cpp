#include "engine/ops/signals.h"

#include "core/error.h"
#include "core/tensor.h"

namespace ferry {

Signals signals_of(const ferry_combine_args& args) {
  const ferry_tensor& counters = args.signals;
  if (counters.ndim == 0) {
    require((args.signal_rows | args.signal_threshold | args.signal_sms) == 0,
            "there are signal_rows, signal_threshold or signal_sms, but no signals");
    return {};
  }
  const ferry_plan& plan = *args.plan;
  const bool masked = plan.layout == FERRY_LAYOUT_MASKED;
  require(args.signal_threshold >= 1, "the signals' threshold is ", args.signal_threshold,
          ", but must be positive");
  require(args.signal_rows >= 0, "the signals' block_rows is ", args.signal_rows,
          ", but must be positive");
  require(args.signal_sms >= 0, "the signals' num_sms is ", args.signal_sms,
          ", but must be positive");
  require(masked || args.signal_rows != 0, "the signals need block_rows, except in the masked ",
          "layout");
  const int64_t groups = masked ? plan.local_experts : 1;
  const int64_t group_rows = masked ? plan.capacity : plan.rows;
  const int64_t block_rows = args.signal_rows != 0 ? args.signal_rows : group_rows;
  const int64_t blocks = group_rows != 0 ? ceil_div(group_rows, block_rows) : 0;
  require(groups * blocks <= kMaxSignals, "x has ", groups * blocks, " blocks of ", block_rows,
          " rows, but the limit for signals is ", kMaxSignals, ". Use longer blocks");

  require(counters.dtype == FERRY_INT32 || counters.dtype == FERRY_UINT32, "signals is ",
          dtype_name(counters.dtype), ", but must be int32 or uint32");
  require(counters.ndim == 1, "signals has ", counters.ndim, " dimensions, but must have 1");
  require(counters.shape[0] >= groups * blocks, "signals has ", counters.shape[0],
          " counters, but x has ", groups * blocks, " blocks of ", block_rows, " rows");
  return {reinterpret_cast<const int32_t*>(
              as_vector(counters, "signals", counters.dtype, counters.shape[0])),
          static_cast<int32_t>(groups),
          static_cast<int32_t>(group_rows),
          static_cast<int32_t>(blocks),
          static_cast<int32_t>(block_rows),
          args.signal_threshold};
}

}  // namespace ferry
