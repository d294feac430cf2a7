// Builds a job's communicators on threads, with a device that can be denied peer access, and an
// executor whose launches can be watched.
#include "job.h"

#include "../forwarding_executor.h"

#include <barrier>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

namespace ferry::test {
namespace {

// Knows which rank owns each segment, and so whether a rank may map it.
class Registry {
 public:
  explicit Registry(const JobSetup& setup) : setup_(setup) {}

  void enter(const Segment& segment, int owner) {
    const std::scoped_lock lock(mutex_);
    owners_[&segment] = owner;
  }
  bool allows(int rank, const Segment& segment) {
    const std::scoped_lock lock(mutex_);
    return !setup_.can_map || setup_.can_map(rank, owners_.at(&segment));
  }
  [[nodiscard]] const JobSetup& setup() const { return setup_; }

 private:
  const JobSetup& setup_;
  std::mutex mutex_;
  std::map<const Segment*, int> owners_;
};

// The CPU's device, as if it were a GPU that has peer access to some others only.
class PartialAccessDevice final : public Device {
 public:
  PartialAccessDevice(std::shared_ptr<Device> real, std::shared_ptr<Registry> registry, int rank)
      : real_(std::move(real)), registry_(std::move(registry)), rank_(rank) {
    const JobSetup& setup = registry_->setup();
    if (setup.on_launch) traits_.processors = kProcessors * static_cast<int>(setup.nodes.size());
    if (setup.adjust_device) setup.adjust_device(traits_);
  }

  std::shared_ptr<Segment> reserve(int64_t bytes) override {
    std::shared_ptr<Segment> segment = real_->reserve(bytes);
    registry_->enter(*segment, rank_);
    return segment;
  }
  void enable_access(const Segment& segment, Segment::Range /*range*/) override {
    if (!registry_->allows(rank_, segment)) blame_environment("the test denies peer access");
  }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  std::shared_ptr<Segment> allocate_pinned(int64_t bytes) override {
    note("allocate_pinned");
    return real_->allocate_pinned(bytes);
  }
  [[nodiscard]] std::shared_ptr<void> make_current() override {
    note("make_current");
    return nullptr;
  }
  void wake_ctas(std::byte* wait_queue) override { real_->wake_ctas(wait_queue); }
  void zero(void* to, size_t bytes) override { real_->zero(to, bytes); }
  void write(void* to, const void* from, size_t bytes) override { real_->write(to, from, bytes); }
  void read(void* to, const void* from, size_t bytes) override { real_->read(to, from, bytes); }
  [[nodiscard]] ferry_stream own_stream() const override { return real_->own_stream(); }
  void synchronize_all() override { real_->synchronize_all(); }
  std::unique_ptr<Event> make_event() override { return real_->make_event(); }
  [[nodiscard]] uint64_t capture(ferry_stream stream) override { return real_->capture(stream); }
  std::weak_ptr<void> graph_lifetime(ferry_stream stream) override {
    return real_->graph_lifetime(stream);
  }

 private:
  void note(std::string_view call) const {
    if (registry_->setup().on_device_call) registry_->setup().on_device_call(call);
  }

  std::shared_ptr<Device> real_;
  std::shared_ptr<Registry> registry_;
  int rank_;
  DeviceTraits traits_ = real_->traits();
};

class WatchedExecutor final : public ForwardingExecutor {
 public:
  WatchedExecutor(const std::shared_ptr<Registry>& registry, int rank)
      : device_(std::make_shared<PartialAccessDevice>(cpu_->device(), registry, rank)),
        setup_(registry->setup()),
        rank_(rank) {}

  [[nodiscard]] std::shared_ptr<Device> device() const override { return device_; }
  using ForwardingExecutor::launch;
  void launch(const Launch& how, const Context& context, const DispatchCall& call) override {
    if (setup_.on_launch) setup_.on_launch(rank_, how.ctas);
    cpu_->launch(how, context, call);
  }
  void launch(const Launch& how, const Context& context, const CombineCall& call) override {
    if (setup_.on_launch) setup_.on_launch(rank_, how.ctas);
    cpu_->launch(how, context, call);
  }

 private:
  std::shared_ptr<Device> device_;
  const JobSetup& setup_;
  int rank_;
};

struct Gatherer {
  int rank;
  std::barrier<>& barrier;
  std::vector<const void*>& posted;

  static int all_gather(void* context, const void* mine, void* all, size_t bytes) {
    const auto& [rank, barrier, posted] = *static_cast<Gatherer*>(context);
    posted[rank] = mine;
    barrier.arrive_and_wait();
    for (size_t p = 0; p < posted.size(); ++p) {
      std::memcpy(static_cast<char*>(all) + p * bytes, posted[p], bytes);
    }
    barrier.arrive_and_wait();
    return 0;
  }
};

std::vector<std::string> on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::string> outcomes(count);
  std::vector<std::jthread> threads(count);
  for (int i = 0; i < count; ++i) {
    threads[i] = std::jthread([&, i] { outcomes[i] = outcome_of([&] { body(i); }); });
  }
  threads.clear();
  return outcomes;
}

}  // namespace

Job::Job(JobSetup setup)
    : setup_(std::move(setup)),
      fabric_(ranks(), setup_.seed, setup_.puts, setup_.interceptor),
      members_(ranks()) {
  ::setenv("FERRY_VERIFY", setup_.verify ? "1" : "0", 1);  // NOLINT(concurrency-mt-unsafe)
  const auto registry = std::make_shared<Registry>(setup_);
  // Either way a ring holds a few dozen tokens.
  const int64_t window_bytes = setup_.reduction == FERRY_REDUCTION_EXACT ? 32 << 10 : 64 << 10;
  std::barrier<> barrier(ranks());
  std::vector<const void*> posted(ranks());
  const auto join = [&](int rank) {
    Gatherer gatherer{rank, barrier, posted};
    const std::string node_id(1, setup_.nodes[rank]);
    const ferry_config config{.size = sizeof config,
                              .rank = rank,
                              .ranks = ranks(),
                              .all_gather = Gatherer::all_gather,
                              .context = &gatherer,
                              .num_experts = ranks() * RoundTrip::kExpertsPerRank,
                              .reduction = setup_.reduction,
                              .num_sms = setup_.channels,
                              .small_batch = 2 * kSmall,
                              // The odd ranks' outputs are staged, and their inputs pushed.
                              .heap_bytes = rank % 2 == 0 ? 1 << 20 : FERRY_NONE,
                              .window_bytes = window_bytes,
                              .timeout = setup_.timeout,
                              .node_id = node_id.c_str()};
    const auto make_executor = [&](int /*device*/, int /*index*/) -> std::unique_ptr<Executor> {
      const bool watched =
          setup_.can_map || setup_.on_launch || setup_.adjust_device || setup_.on_device_call;
      if (!watched) return make_cpu_executor();
      return std::make_unique<WatchedExecutor>(registry, rank);
    };
    const auto open_link = [&](const LinkNeeds& needs) {
      return setup_.open_link ? setup_.open_link(rank, needs) : fabric_.open(rank);
    };
    members_[rank] =
        std::make_unique<Communicator>(config, Communicator::Parts{make_executor, open_link});
  };
  for (const std::string& outcome : on_threads(ranks(), join)) {
    if (!outcome.empty()) throw std::runtime_error(outcome);
  }
}

Job::~Job() {
  on_threads(ranks(), [&](int rank) { std::exchange(members_[rank], {})->sequencer().close(); });
}

std::vector<std::string> Job::run(const std::function<void(Rank&)>& body) {
  std::vector<std::string> wrong(ranks());
  std::vector<std::string> outcomes = on_threads(ranks(), [&](int number) {
    Rank rank{*this, number, *members_[number], wrong[number]};
    body(rank);
  });
  for (int rank = 0; rank < ranks(); ++rank) {
    if (!wrong[rank].empty()) outcomes[rank] = "wrong: " + wrong[rank];
  }
  return outcomes;
}

std::vector<std::string> Job::run_steadily(int rounds, int tokens) {
  return run([&](Rank& rank) {
    for (int round = 0; round < rounds; ++round) RoundTrip(rank, {round, tokens, true}).whole();
  });
}

int64_t Job::total(int64_t ferry_network::* counter) const {
  int64_t sum = 0;
  for (int rank = 0; rank < ranks(); ++rank) sum += node(rank).network()->describe().*counter;
  return sum;
}

std::string outcome_of(const std::function<void()>& step) {
  static constexpr std::array kStatuses{"ok",         "usage",       "peer",
                                        "corruption", "environment", "interrupted"};
  try {
    step();
    return "";
  } catch (const Error& error) {
    return text(kStatuses.at(error.status()), ": ", error.what());
  }
}

bool eventually(const std::function<bool()>& holds) {
  for (const auto deadline = deadline_after(30); !holds();) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace ferry::test
