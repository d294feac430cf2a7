// The host's side of combine: which phases to launch, and where the output goes.
#pragma once

#include "engine/ops/outputs.h"
#include "engine/ops/sequencer.h"

namespace ferry {

// What a layer knows of its combine.
struct LayerCombine {
  bool follows_gemm;  // As in CombineCall.
  bool new_plan;      // Its dispatch made the plan, whose head so says whether that succeeded.
};

class Combiner {
 public:
  Combiner(const Node& node, Executor& executor, Sequencer& sequencer, Heap& heap)
      : node_(node), executor_(executor), sequencer_(sequencer), heap_(heap) {}

  void combine(const ferry_combine_args& args, ferry_stream stream, ferry_combine_result& result,
               LayerCombine layer = {});
  ferry_ticket send(const ferry_combine_args& args, ferry_stream stream);
  void receive(ferry_ticket ticket, bool keep_input, ferry_stream stream,
               ferry_combine_result& result);
  // Ends a combine that was received with `keep_input`. Does nothing if the operation is over
  // already.
  void release(ferry_ticket ticket, ferry_stream stream);

  // A whole call in several launches, between which a layer launches its GEMMs. It needs
  // Sequencer::allows_overlap, and `args.out`. The caller retires the ticket.
  struct Part {
    Span columns;
    int sms;
    OverlappedCombineCall::When when;
    bool leads;
  };
  ferry_ticket open(const ferry_combine_args& args, ferry_stream stream);
  void launch_part(ferry_ticket ticket, const Part& part, ferry_stream stream);

 private:
  struct PendingOp {
    ferry_ticket ticket;
    CombineCall call;
    Ctas ctas;
    ferry_tensor out;
    ferry_allocator allocator;
    uint64_t* waited;
    bool received;
    bool outside_heap;
    bool new_plan;          // As in LayerCombine.
    bool may_finish_early;  // See CombineCall::receives.
    Signals signals;
    int signal_ctas;
    bool by_blocks;  // The send phase pushes each block of rows when its signal comes.
  };

  PendingOp& begin(const ferry_combine_args& args, ferry_stream stream,
                   std::unique_ptr<ferry_block>* block);
  void prepare_snapshot(PendingOp& pending, const ferry_plan& plan) const;
  void prepare_signals(PendingOp& pending, const ferry_combine_args& args) const;
  std::unique_ptr<ferry_block> allocate(PendingOp& pending, ferry_stream stream);
  void launch(PendingOp& pending, uint32_t phases, ferry_stream stream);
  [[nodiscard]] bool is_lone(const PendingOp& pending, int ctas) const;
  void record_uses(const PendingOp& pending, ferry_stream stream);
  void follow_signals(const PendingOp& pending, ferry_stream stream, bool whole_call);

  const Node& node_;
  Executor& executor_;
  Sequencer& sequencer_;
  Heap& heap_;
  std::array<PendingOp, kMaxInFlight> pending_{};
};

}  // namespace ferry
