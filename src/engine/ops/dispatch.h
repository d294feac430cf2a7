// The host's side of dispatch: which phases to launch, and where the outputs go.
#pragma once

#include <optional>

#include "engine/group/placement.h"
#include "engine/ops/outputs.h"
#include "engine/ops/sequencer.h"

namespace ferry {

// What a layer adds to its dispatch. It asks for that of kernels/dispatch/pulled.h.
struct LayerDispatch {
  int pullers = 0;
  // Allocates the layer's own memory, given the outputs, before the receive phase is launched.
  std::function<void(const ferry_dispatch_result&)> allocate;
  // If so, the layer launches a GEMM beside the dispatch. If not, the dispatch is an ordinary one.
  bool offered = false;
  std::byte* batch = nullptr;  // What the rows are pulled from, unless that is `x` itself.
  std::unique_ptr<ferry_block> batch_block;
};

class Dispatcher {
 public:
  Dispatcher(const Node& node, const Executor& executor, Sequencer& sequencer, Heap& heap)
      : node_(node), executor_(executor), sequencer_(sequencer), heap_(heap) {}

  // The width of the placement table on the device, or 0 for none.
  void set_table_width(int experts_per_rank) { table_width_ = experts_per_rank; }

  ferry_dispatch_result dispatch(const ferry_dispatch_args& args, ferry_stream stream,
                                 LayerDispatch* layer = nullptr);
  ferry_ticket send(const ferry_dispatch_args& args, ferry_stream stream);
  // Whether the receive half may read the rows.
  [[nodiscard]] bool reads_late(const ferry_dispatch_args& args) const;
  ferry_dispatch_result reserve(ferry_ticket ticket, ferry_stream stream);
  ferry_dispatch_result receive(ferry_ticket ticket, ferry_stream stream);

 private:
  struct PendingOp {
    ferry_ticket ticket;
    DispatchCall call;
    Ctas ctas;
    ferry_plan plan;
    ferry_allocator allocator;
    ferry_tensor counts;
    uint64_t* waited;
    std::optional<ferry_dispatch_result> reserved;
    bool outside_heap;
    LayerDispatch* layer;  // Null unless the call is a layer's.
    PulledRow* table;
    bool needs_counts;  // The host needs the counts to size the output.
  };
  struct Outputs {
    ferry_dispatch_result result{};
    std::unique_ptr<ferry_block> x;
    std::unique_ptr<ferry_block> scales;

    ferry_dispatch_result hand_over();
  };

  PendingOp& begin(const ferry_dispatch_args& args, ferry_stream stream, Outputs* outputs,
                   LayerDispatch* layer = nullptr);
  void try_to_offer(PendingOp& pending, ferry_stream stream);
  [[nodiscard]] ExpertCounts expert_counts(const ferry_dispatch_args& args) const;
  void allocate(PendingOp& pending, bool large, ferry_stream stream, Outputs& outputs);
  static void allocate_counts(PendingOp& pending);
  void allocate_rows(PendingOp& pending, bool large, ferry_stream stream, Outputs& outputs);
  void launch(PendingOp& pending, uint32_t phases, ferry_stream stream);
  ferry_dispatch_result finish(PendingOp& pending, ferry_stream stream);

  const Node& node_;
  const Executor& executor_;
  Sequencer& sequencer_;
  Heap& heap_;
  int table_width_ = 0;
  std::array<PendingOp, kMaxInFlight> pending_{};
};

}  // namespace ferry
