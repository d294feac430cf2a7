// The host's side of the operations that involve no other rank. Their kernels are in kernels/local.
#pragma once

#include "engine/heap.h"
#include "engine/launch/executor.h"

namespace ferry {

class LocalOps {
 public:
  LocalOps(const Node& node, Executor& executor, const Context& context, Heap& heap)
      : node_(node), executor_(executor), context_(context), heap_(heap) {}

  void count_routing(const ferry_routing_tables& tables, ferry_stream stream);
  void describe_plan(const ferry_plan_tables& tables, ferry_stream stream);
  void keep_own_slots(const ferry_plan& plan, const ferry_tensor& values,
                      const ferry_tensor& topk_idx, const ferry_tensor& out, ferry_stream stream);
  void list_routes(const ferry_route_lists& lists, ferry_stream stream);
  void spread_routes(const ferry_tensor& topk_idx, const ferry_tensor& values,
                     const ferry_tensor& out, ferry_stream stream);
  void map_arrivals(const ferry_arrival_map& tables, ferry_stream stream);
  void gather_slots(const ferry_slot_gather& args, ferry_stream stream);
  void copy_rows(const ferry_plan& plan, const ferry_tensor& x, const ferry_tensor& out,
                 ferry_stream stream);
  void to_int8(const ferry_tensor& x, const ferry_tensor& counts, const ferry_tensor& scales,
               const ferry_tensor& out, ferry_stream stream);

  void weigh_rows(const ferry_weighing& args, ferry_stream stream);
  void zero_unused_swizzled(const ferry_plan& plan, const ferry_tensor& counts,
                            const ferry_tensor& scales, ferry_stream stream);
  void zero_unused_rows(const ferry_plan& plan, const ferry_tensor& counts, const ferry_tensor& x,
                        ferry_stream stream);

 private:
  const Node& node_;
  Executor& executor_;
  const Context& context_;
  Heap& heap_;
};

}  // namespace ferry
