// The CPU's executor: a launch runs each CTA on a thread of its own, and returns when all are done.
#include "cpu/cta.h"
#include "cpu/device.h"
#include "cpu/workers.h"
#include "engine/gemm/portable.h"
#include "engine/kernels/run.h"
#include "engine/launch/executor.h"

namespace ferry {
namespace {

// How long a wait spins before it sleeps: about 100 microseconds with a core to spare, and almost
// none without.
constexpr int kDedicatedSpins = 4000;
constexpr int kSharedSpins = 20;

static_assert(sizeof(cpu::WaitQueue) <= sizeof Control::wait_queue);

class CpuExecutor final : public Executor {
 public:
  [[nodiscard]] std::shared_ptr<Device> device() const override { return device_; }
  [[nodiscard]] bool synchronous() const override { return true; }
  [[nodiscard]] const char* gemm_engine() const override { return "portable"; }

  void start(const Node& node, std::function<void()> idle) override {
    for (const int rank : node.members()) {
      auto* control = reinterpret_cast<Control*>(node.window(rank)->data());
      wait_queues_.push_back(reinterpret_cast<cpu::WaitQueue*>(control->wait_queue));
    }
    idle_ = std::move(idle);
    wake_proxy_ = [network = node.network()] {
      if (network != nullptr) network->wake_proxy();
    };
    spins_ = node.cta_budget().dedicated ? kDedicatedSpins : kSharedSpins;
    start_workers(node.cta_budget().small_batch_ctas);
  }

  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    run_dispatch(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    start_workers(how.ctas);
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const SignalledCall& call) override {
    start_workers(how.ctas);
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const ControlCall& call) override {
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const FingerprintCall& call) override {
    run_ctas(how.ctas, context, call);
  }

  void launch(const Launch& how, const Context& context, const LocalCall& call) override {
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const PulledDispatchCall& call) override {
    run_dispatch(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context,
              const OverlappedCombineCall& call) override {
    start_workers(how.ctas);
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, const Context& context, const LoneCombineCall& call) override {
    start_workers(how.ctas);
    run_ctas(how.ctas, context, call);
  }
  void launch(const Launch& how, GemmCalls calls) override {
    start_workers(how.ctas);
    for (const GemmCall& call : calls) {
      const auto task = [&](int index) {
        const cpu::IeeeArithmetic arithmetic;
        cpu::multiply(call, index, how.ctas);
      };
      workers_->run(how.ctas, std::cref(task), idle_);
    }
  }

 private:
  static void grow(std::vector<std::byte>& memory, size_t bytes) {
    if (memory.size() < bytes) memory.resize(bytes);
  }

  // A call may name more threads than any before it.
  void start_workers(int count) {
    if (count <= std::ssize(workspaces_)) return;
    workers_ = std::make_unique<cpu::Workers>(count, spins_);
    workspaces_.resize(count);
  }

  template <class Call>
  void run_dispatch(int ctas, const Context& context, const Call& call) {
    start_workers(ctas);
    if (call.quantize != FERRY_QUANTIZE_NONE) {
      for (cpu::Workspace& space : workspaces_) grow(space.quantized, call.format.total_bytes());
    }
    run_ctas(ctas, context, call);
  }

  template <class Call>
  void run_ctas(int ctas, const Context& context, const Call& call) {
    for (cpu::Workspace& space : workspaces_) grow(space.scratch, scratch_bytes(context, call));
    const auto task = [&](int index) {
      const cpu::CtaSetup setup{index,
                                ctas,
                                context.peer,
                                spins_,
                                wait_queues_,
                                &device_->kernels(),
                                &workspaces_[index],
                                index == 0 ? &idle_ : nullptr,
                                &wake_proxy_};
      const cpu::IeeeArithmetic arithmetic;
      cpu::Cta cta(setup);
      context.internode() ? run<true>(cta, context, call) : run<false>(cta, context, call);
    };
    workers_->run(ctas, std::cref(task), idle_);
  }

  std::shared_ptr<cpu::HostDevice> device_ = std::make_shared<cpu::HostDevice>();
  std::vector<cpu::WaitQueue*> wait_queues_;
  std::function<void()> idle_;
  std::function<void()> wake_proxy_;
  int spins_ = 0;
  std::vector<cpu::Workspace> workspaces_;
  std::unique_ptr<cpu::Workers> workers_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor() { return std::make_unique<CpuExecutor>(); }

}  // namespace ferry
