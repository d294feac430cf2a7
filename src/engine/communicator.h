// One rank's membership of a group: the engine's parts, put together. Each ferry_comm owns one.
#pragma once

#include "engine/ops/layer.h"
#include "engine/ops/local.h"
#include "engine/ops/masking.h"
#include "engine/ops/sleep.h"

namespace ferry {

// A communicator is not thread-safe, apart from its heap.
class Communicator {
 public:
  // The factories of the back end and the link. Tests pass their own.
  struct Parts {
    std::function<std::unique_ptr<Executor>(int device, int device_index)> make_executor;
    OpenLink open_link;

    static Parts real();
  };

  explicit Communicator(const ferry_config& config, const Parts& parts = Parts::real());

  static bool has_cuda();
  static ferry_memory memory_needed(const Settings& settings);
  static int64_t link_memory_needed(const Settings& settings, int nodes);

  [[nodiscard]] const Node& node() const { return node_; }
  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return heap_; }
  Sequencer& sequencer() { return sequencer_; }
  Dispatcher& dispatcher() { return dispatcher_; }
  Combiner& combiner() { return combiner_; }
  Sleeper& sleeper() { return sleeper_; }
  Masking masking() { return {node_, *executor_, sequencer_}; }
  LayerParts layer_parts() {
    return {node_, *executor_, sequencer_, *heap_, dispatcher_, combiner_, local_experts_};
  }
  LocalOps local_ops() { return {node_, *executor_, sequencer_.context(), *heap_}; }

  // Every call of the API begins with this, which maps what the peers have added to their heaps.
  void follow_peers() {
    if (sleeper_.awake()) memory_.accept_growth();
  }
  void close();

  [[nodiscard]] ferry_info info() const;
  void set_placement(const int32_t* table, int experts_per_rank, bool partial, ferry_stream stream);
  void expert_load(int64_t* load, bool reset, ferry_stream stream);
  void link_bytes(int64_t* written, int64_t* read, ferry_stream stream);

 private:
  // The state is in device memory, so the host may take addresses from it but must not read it.
  [[nodiscard]] State& state() const;

  std::unique_ptr<Executor> executor_;
  std::optional<TraceSetup> trace_;
  Node node_;
  NodeMemory memory_;
  std::shared_ptr<Heap> heap_;
  Sequencer sequencer_;
  Dispatcher dispatcher_;
  Combiner combiner_;
  Sleeper sleeper_;
  int local_experts_;
};

}  // namespace ferry
