// The calls that read and change a communicator's masks.
#pragma once

#include <span>

#include "engine/ops/sequencer.h"

namespace ferry {

class Masking {
 public:
  // Throws unless the communicator was made with masks.
  Masking(Node& node, Executor& executor, Sequencer& sequencer);

  void mask(int rank, ferry_stream stream);
  void unmask(std::span<const int32_t> ranks, ferry_stream stream);
  void query(const ferry_tensor& out, ferry_stream stream);

 private:
  void require_rank(int rank) const;
  void settle(ferry_stream stream);
  void bar(int rank, bool for_return, ferry_stream stream);
  void reopen(int rank, uint64_t sequence);

  Node& node_;
  Executor& executor_;
  Sequencer& sequencer_;
  const Context& context_;
  Masks& masks_;
};

}  // namespace ferry
