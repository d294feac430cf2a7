// Launches the kernels on one back end. cpu.cpp and cuda.cu each compile kernels/run.h behind this
// interface.
#pragma once

#include <functional>
#include <memory>

#include "engine/bootstrap/node.h"
#include "engine/protocol/args.h"
#include "engine/protocol/fingerprint_args.h"
#include "engine/protocol/gemm_args.h"
#include "engine/protocol/local_args.h"
#include "engine/protocol/overlap_args.h"
#include "engine/protocol/signal_args.h"

namespace ferry {

struct Launch {
  int ctas;
  ferry_stream stream;
};

class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual std::shared_ptr<Device> device() const = 0;
  // Called once the group has formed. A back end that waits on the caller's thread calls `idle` now
  // and then.
  virtual void start(const Node& node, std::function<void()> idle) = 0;
  // Whether a launch returns only when it is done.
  [[nodiscard]] virtual bool synchronous() const = 0;
  // What runs GemmCalls, as ferry_info names it. If it is empty, the last four launches below are
  // not to be used.
  [[nodiscard]] virtual const char* gemm_engine() const = 0;
  // Throw unless a CTA has room for the call's scratch, as a CPU's always has.
  virtual void require_scratch(const Context& /*context*/, const DispatchCall& /*call*/) const {}
  virtual void require_scratch(const Context& /*context*/, const CombineCall& /*call*/) const {}
  virtual void require_scratch(const Context& /*context*/, const SignalledCall& /*call*/) const {}

  virtual void launch(const Launch& how, const Context& context, const DispatchCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const CombineCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const SignalledCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const ControlCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const FingerprintCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const LocalCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context,
                      const PulledDispatchCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context,
                      const OverlappedCombineCall& call) = 0;
  virtual void launch(const Launch& how, const Context& context, const LoneCombineCall& call) = 0;
  virtual void launch(const Launch& how, GemmCalls calls) = 0;
};

std::unique_ptr<Executor> make_cpu_executor();
// Defined only in a build that has CUDA.
std::unique_ptr<Executor> make_cuda_executor(int device_index);

}  // namespace ferry
