// The steps of a sleep and of a wake, and the barrier between them. sleep.h has the argument.
#include "engine/ops/sleep.h"

#include <algorithm>
#include <array>
#include <thread>

namespace ferry {
namespace {

constexpr const char* kNoCapture = "the host would have to wait, which a CUDA graph cannot capture";

void pause() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

}  // namespace

void Sleeper::sleep(ferry_stream stream) {
  require(device_.capture(stream) == 0, kNoCapture);
  if (node_.masks() != nullptr) sequencer_.require_member();
  finish_wake();
  if (awake()) step(Stage::kDraining, &Sleeper::drain);
  finish_sleep();
}

void Sleeper::wake(ferry_stream stream) {
  require(awake() || device_.capture(stream) == 0, kNoCapture);
  if (!awake() && node_.masks() != nullptr) sequencer_.require_member();
  finish_sleep();
  if (stage_ == Stage::kAsleep) step(Stage::kCommitting, &Sleeper::commit);
  finish_wake();
}

void Sleeper::finish_sleep() {
  if (stage_ == Stage::kDraining) {
    if (const std::optional<Error> failure = barrier()) {
      open_gate();
      throw Error(*failure);
    }
    step(Stage::kReleasing, &Sleeper::release);
  }
  if (stage_ != Stage::kReleasing) return;
  const std::optional<Error> failure = barrier();
  stage_ = Stage::kAsleep;
  if (!failure) return;
  throw Error(failure->status(),
              text(failure->what(), ". The group is asleep, but that rank still holds memory"));
}

void Sleeper::finish_wake() {
  while (stage_ == Stage::kCommitting || stage_ == Stage::kMapping) {
    if (const std::optional<Error> failure = barrier()) {
      stage_ = Stage::kAsleep;
      release();
      throw Error(failure->status(),
                  text(failure->what(), ". The group is still asleep, and may try again"));
    }
    stage_ == Stage::kCommitting ? step(Stage::kMapping, &Sleeper::map) : open_gate();
  }
}

// ---- The steps' local work ----

void Sleeper::drain() {
  sequencer_.set_asleep(true);
  device_.synchronize_all();  // Replays are on streams that this rank never saw.
  require(!sequencer_.stuck(), "an error has stuck. Call check() on every rank to recover first");
  Progress progress{};
  device_.read(&progress, &sequencer_.context().control().state.progress, sizeof progress);
  // Only the device knows of a graph that has replayed a send half alone.
  require(sequencer_.idle() && progress.finished + 1 == progress.next.number,
          "an operation is in flight; wait for it first");
  heap_.set_suspended(true);
  open_ = {progress.halted, progress.announced};
  set_gate({progress.generation, progress.generation});
}

void Sleeper::release() {
  device_.synchronize_all();
  if (node_.network() != nullptr) node_.network()->release_boxes();
  memory_.release(pages_in_use());
}

void Sleeper::commit() {
  device_.synchronize_all();  // A kernel may be using a heap tensor where it lies on the host.
  memory_.commit(pages_in_use());
  if (node_.network() != nullptr) node_.network()->commit_boxes();
}

// One offer goes out for each that comes in, since the kernel limits the descriptors in transit.
void Sleeper::map() {
  drop_early_posts();
  const std::vector<int>& peers = node_.members();
  const auto ahead = [&](size_t step) { return peers[(node_.peer() + step) % peers.size()]; };
  const auto deadline = deadline_after(node_.settings().timeout);
  for (size_t step = 1; step < peers.size(); ++step) {
    const int to = ahead(step);
    try {
      if (!absent(to)) memory_.offer_all(to);
    } catch (const Error&) {
      // The watchdog takes a moment to notice a death.
      for (const auto noticed = deadline_after(1); !absent(to); pause()) {
        if (Clock::now() > noticed) throw;
      }
    }
    // A peer that has reached the barrier without an offer has failed, and says so there.
    const int from = ahead(peers.size() - step);
    wait_for(from, deadline, [&] { return memory_.has_mapped(from) || arrived(from, steps_ + 1); });
    if (!memory_.has_mapped(from)) memory_.stub_window(from);
  }
}

// A rank that the barriers skip may have begun an operation that the others have not. Its post is
// still here, but its rows have gone with the memory, and its heap is no longer mapped. Without the
// post, that operation finds the rank lost. No other rank can post before the last barrier.
void Sleeper::drop_early_posts() {
  const Context& context = sequencer_.context();
  const uint64_t next = sequencer_.resume_point().sequence;
  for (int buffer = 0; buffer < context.buffers; ++buffer) {
    auto* mailbox =
        reinterpret_cast<Mailbox*>(context.own_segment + context.window.mailbox_offset(buffer));
    std::array<uint64_t, kMaxPeers> posted{};
    device_.read(posted.data(), mailbox->posted, sizeof posted);
    for (int p = 0; p < context.peers; ++p) {
      if (posted.at(p) >= next) device_.zero(&mailbox->posted[p], sizeof(uint64_t));
    }
  }
  if (node_.network() != nullptr) node_.network()->drop_posts(next);
}

void Sleeper::open_gate() {
  if (awake()) return;
  if (open_) {
    device_.synchronize_all();  // No replay may see the gate open half way.
    set_gate(*open_);
    open_.reset();
    heap_.set_suspended(false);
  }
  sequencer_.set_asleep(false);
  stage_ = Stage::kAwake;
}

void Sleeper::set_gate(const Gate& gate) {
  State& state = sequencer_.context().control().state;
  device_.write(&state.progress.announced, &gate.announced, sizeof gate.announced);
  device_.write(&state.progress.halted, &gate.halted, sizeof gate.halted);
  device_.zero(&state.tallies, sizeof state.tallies);  // A halted launch may leave a count behind.
}

std::vector<Segment::Range> Sleeper::pages_in_use() const {
  return heap_.pages_in_use(node_.settings().device_kind().page_bytes);
}

// ---- The barrier ----

void Sleeper::step(Stage stage, void (Sleeper::*work)()) {
  stage_ = stage;
  int64_t error_text = 0;
  try {
    (this->*work)();
  } catch (const Error& error) {
    error_text = node_.status_pages().write_error_text(error);
  }
  node_.own_page_of(node_.rank()).memory.arrive(SleepStep(++steps_, error_text));
  if (node_.network() != nullptr) node_.network()->wake_proxy();
}

// Gives the failure of the lowest rank that had one in this step.
std::optional<Error> Sleeper::barrier() {
  const auto deadline = deadline_after(node_.settings().timeout);
  std::optional<Error> failure;
  for (int rank = 0; rank < node_.settings().ranks; ++rank) {
    wait_for(rank, deadline, [&] { return arrived(rank, steps_); });
    const SleepStep theirs = node_.status_pages().of(rank).memory.step(steps_);
    if (!failure && theirs.number() == steps_ && theirs.error_text() != 0)
      failure = node_.status_pages().read_error_text(rank, theirs.error_text());
  }
  return failure;
}

// Where nodes differ in size, a peer may carry one of this rank's neighbours. That neighbour's
// arrival must also have come over this rank's own connection, behind its rows and its key.
bool Sleeper::arrived(int rank, uint64_t number) const {
  const auto shows = [&](const StatusPage& page) {
    return page.memory.step(number).number() >= number;
  };
  const Network* network = node_.network();
  const bool neighbour = network != nullptr && std::ranges::count(network->neighbours(), rank) > 0;
  return shows(node_.status_pages().of(rank)) && (!neighbour || shows(node_.own_copy_of(rank)));
}

// Nothing is heard of a rank whose relay is absent. A masked rank misses the new memory, so it is
// lost for good.
bool Sleeper::absent(int rank) const {
  const StatusPages& pages = node_.status_pages();
  if (node_.masked(rank)) pages.own().lost.add(rank);
  const auto gone = [&](int one) {
    return pages.of(node_.rank()).lost.has(one) || pages.of(one).closed.load();
  };
  const Topology& topology = node_.topology();
  return gone(rank) || gone(topology.relay(rank, topology.node_of(node_.rank())));
}

template <class Done>
void Sleeper::wait_for(int rank, Clock::time_point deadline, Done done) const {
  for (; !done() && !absent(rank); pause()) {
    if (node_.interrupted()()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
    if (Clock::now() < deadline) continue;
    throw Error(FERRY_ERROR_PEER,
                text("rank ", rank, " did not join within ", node_.settings().timeout, " s. Call ",
                     stage_ < Stage::kAsleep ? "sleep" : "wake",
                     "() again to go on waiting, or close the communicator"));
  }
}

}  // namespace ferry
