// The CPU's executor, for a test to override parts of.
#pragma once

#include "engine/launch/executor.h"

namespace ferry::test {

class ForwardingExecutor : public Executor {
 public:
  [[nodiscard]] std::shared_ptr<Device> device() const override { return cpu_->device(); }
  void start(const Node& node, std::function<void()> idle) override { cpu_->start(node, idle); }
  [[nodiscard]] bool synchronous() const override { return true; }
  [[nodiscard]] const char* gemm_engine() const override { return cpu_->gemm_engine(); }
  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const SignalledCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const ControlCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const FingerprintCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const LocalCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const PulledDispatchCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context,
              const OverlappedCombineCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const LoneCombineCall& call) override {
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, GemmCalls calls) override { cpu_->launch(how, calls); }

 protected:
  std::unique_ptr<Executor> cpu_ = make_cpu_executor();
};

}  // namespace ferry::test
