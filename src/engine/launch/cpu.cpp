#include "cpu/cta.h"
#include "cpu/device.h"
#include "cpu/workers.h"
#include "engine/kernels/run.h"
#include "engine/launch/executor.h"

namespace ferry {
namespace {

// About 100 microseconds with a core to spare, and almost none without.
constexpr int kDedicatedSpins = 4000;
constexpr int kSharedSpins = 20;

static_assert(sizeof(cpu::Bell) <= sizeof Control::bell);

class CpuExecutor final : public Executor {
 public:
  [[nodiscard]] std::shared_ptr<Device> device() const override { return device_; }
  [[nodiscard]] bool synchronous() const override { return true; }
  void require_scratch(int /*bytes*/) const override {}

  void start(const Node& node, std::function<void()> idle) override {
    for (const int rank : node.members()) {
      auto* control = reinterpret_cast<Control*>(node.window(rank)->data());
      bells_.push_back(reinterpret_cast<cpu::Bell*>(control->bell));
    }
    idle_ = std::move(idle);
    nudge_ = [network = node.network()] {
      if (network != nullptr) network->nudge();
    };
    spins_ = node.budget().dedicated ? kDedicatedSpins : kSharedSpins;
    workspaces_.resize(node.budget().lanes);
    workers_ = std::make_unique<cpu::Workers>(node.budget().lanes, spins_);
  }

  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    if (call.quantize != FERRY_QUANTIZE_NONE) {
      for (cpu::Workspace& space : workspaces_) grow(space.quantized, call.format.total_bytes());
    }
    run_teams(how.teams, context, call);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    run_teams(how.teams, context, call);
  }
  void launch(const Launch& how, const Context& context, const ControlCall& call) override {
    run_teams(how.teams, context, call);
  }
  void launch(const Launch& how, const Context& context, const PrintCall& call) override {
    run_teams(how.teams, context, call);
  }

  void launch(const Launch& how, const Context& context, const TableCall& call) override {
    run_teams(how.teams, context, call);
  }

 private:
  static void grow(std::vector<std::byte>& memory, size_t bytes) {
    if (memory.size() < bytes) memory.resize(bytes);
  }

  template <class Call>
  void run_teams(int teams, const Context& context, const Call& call) {
    for (cpu::Workspace& space : workspaces_) grow(space.scratch, scratch_bytes(context, call));
    const auto task = [&](int index) {
      const cpu::TeamSetup setup{index,
                                 teams,
                                 context.peer,
                                 spins_,
                                 bells_,
                                 &device_->kernels(),
                                 &workspaces_[index],
                                 index == 0 ? &idle_ : nullptr,
                                 &nudge_};
      const cpu::IeeeArithmetic arithmetic;
      cpu::Team team(setup);
      context.across() ? run<true>(team, context, call) : run<false>(team, context, call);
    };
    workers_->run(teams, std::cref(task), idle_);
  }

  std::shared_ptr<cpu::HostDevice> device_ = std::make_shared<cpu::HostDevice>();
  std::vector<cpu::Bell*> bells_;
  std::function<void()> idle_;
  std::function<void()> nudge_;
  int spins_ = 0;
  std::vector<cpu::Workspace> workspaces_;
  std::unique_ptr<cpu::Workers> workers_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor() { return std::make_unique<CpuExecutor>(); }

}  // namespace ferry
