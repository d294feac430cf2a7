#include "engine/trace/tracer.h"

#include <pthread.h>

#include <charconv>

#include "core/thread.h"
#include "cpu/cta.h"
#include "engine/kernels/local/trace_samples.h"

namespace ferry {
namespace {

// The CPU's ring is emptied after every launch, and a GPU's only by the thread. The one holds the
// two longest readings, and the other those of some ten thousand launches among eight ranks.
constexpr int kHostRingBits = 14;
constexpr int kGpuRingBits = 20;
static_assert(2 * (ReadingLayout::of(kMaxRanks, kMaxRanks, kMaxPeers).load + kMaxPlaces) <
              1 << kHostRingBits);

// Where launches return only when they are done, the caller's thread reads the ledger.
constexpr cpu::TeamSetup kCaller{.count = 1};

int64_t most_bytes() {
  const std::string given = variable("FERRY_TRACE_MB");
  if (given.empty()) return int64_t{16} << 20;
  constexpr int kMost = 1 << 20;
  int megabytes = 0;
  const auto [end, error] = std::from_chars(given.data(), given.data() + given.size(), megabytes);
  require(error == std::errc() && end == given.data() + given.size() && megabytes >= 1 &&
              megabytes <= kMost,
          "FERRY_TRACE_MB is '", given, "', but must be a whole number from 1 to ", kMost);
  return int64_t{megabytes} << 20;
}

int local_experts(const Label& label) {
  return static_cast<int>(label.field[Label::kLocalExperts]);
}

ReadingLayout layout_of(const Context& context) {
  return ReadingLayout::of(context.ranks, context.reach.board.neighbours, context.peers);
}

}  // namespace

std::optional<TraceSetup> TraceSetup::from_environment(Device& device) {
  const std::string folder = variable("FERRY_TRACE");
  if (folder.empty()) return std::nullopt;
  const std::string prints = variable("FERRY_TRACE_FINGERPRINTS");
  require(prints.empty() || prints == "0" || prints == "1", "FERRY_TRACE_FINGERPRINTS is '", prints,
          "', but must be 0 or 1");
  TraceSetup setup{folder, ferry::most_bytes(), prints == "1",
                   device.traits().index >= 0 ? kGpuRingBits : kHostRingBits};
  TraceFile::prepare(setup.folder);
  setup.ledger = device.allocate_private(sizeof(Ledger));
  device.zero(setup.ledger->data(), sizeof(Ledger));
  setup.ring = device.allocate_pinned(int64_t{sizeof(uint64_t)} << setup.ring_bits);
  return setup;
}

Tracer::Tracer(TraceSetup setup, const Node& node, Executor& executor, Context& context)
    : setup_(std::move(setup)),
      node_(node),
      executor_(executor),
      context_(context),
      ring_(reinterpret_cast<uint64_t*>(setup_.ring->data()), setup_.ring_bits),
      scribe_(node, setup_.folder, setup_.most_bytes, setup_.prints, layout_of(context)) {
  const ReadingLayout layout = layout_of(context);
  const Settings& settings = node.settings();
  context.probe = {reinterpret_cast<Ledger*>(setup_.ledger->data()),
                   reinterpret_cast<uint64_t*>(setup_.ring->data()), setup_.ring_bits,
                   layout.load + default_experts_per_rank(settings.num_experts, settings.ranks),
                   layout};
  if (node.network() != nullptr) node.network()->keep_delays();
  thread_ = start_thread([this] { run(); });
}

Tracer::~Tracer() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_all();
  thread_.join();
}

void Tracer::take_prints(ferry_stream stream, const PrintCall& call) {
  executor_.launch({node_.budget().small, stream}, context_, call);
}

void Tracer::before(const Label& label, uint32_t flags) {
  Probe& probe = context_.probe;
  probe.label = label;
  probe.label.field[Label::kOp] = context_.op;
  probe.label.field[Label::kSteps] = context_.steps;
  probe.label.field[Label::kFlags] |= flags;
  if (executor_.synchronous()) {
    probe.length = probe.layout.load;
    return take_reading(cpu::Team(kCaller), context_);
  }
  // A dispatch's load goes out with the next reading, so readings never get shorter.
  probe.length = std::max(probe.length, probe.layout.load + local_experts(label));
}

void Tracer::note_end_on_host() {
  if (executor_.synchronous()) note_end(cpu::Team(kCaller), context_);
}

// Here nothing is gained by leaving a launch's end to the next.
void Tracer::after() {
  if (!executor_.synchronous()) return;
  Probe& probe = context_.probe;
  if ((context_.steps & kReceive) != 0) probe.length += local_experts(probe.label);
  probe.label = {};
  take_reading(cpu::Team(kCaller), context_);
  const std::scoped_lock lock(mutex_);
  drain();
}

void Tracer::note(const Fault& fault, std::string_view message, uint64_t generation) {
  const std::scoped_lock lock(mutex_);
  if (generation != 0 && std::exchange(halt_explained_, generation) == generation) return;
  halt_seen_ = std::max(halt_seen_, generation);
  drain();
  scribe_.fault(fault, message);
  scribe_.file().flush();
}

// It reads only host memory, so nothing that the caller's thread or the device does can hold it up.
void Tracer::run() {
  ::pthread_setname_np(::pthread_self(), "ferry-trace");
  const std::chrono::milliseconds period(!executor_.synchronous()  ? 5
                                         : scribe_.file().mapped() ? 100
                                                                   : 20);
  std::unique_lock lock(mutex_);
  for (bool last = false; !last;) {
    last = stopped_.wait_for(lock, period, [&] { return stopping_; });
    drain();
    look_for_faults();
    if (last) scribe_.close();
    scribe_.file().flush();
  }
}

// The bound lets go of the mutex even if the device is the faster of the two.
void Tracer::drain() {
  for (int words = 0; words < 1 << setup_.ring_bits;) {
    const std::span<const uint64_t> reading = ring_.next();
    if (ring_.overrun()) scribe_.lost();
    if (reading.empty()) break;
    scribe_.reading(reading);
    words += static_cast<int>(reading.size());
  }
  scribe_.network();
}

// The caller may never hear of these: it may be blocked behind the device, or be killed first.
void Tracer::look_for_faults() {
  for (const int rank : node_.bulletins().of(node_.rank()).lost.since(losses_seen_)) {
    scribe_.fault({Fault::kLost, rank}, "");
    ++losses_seen_;
  }
  // The fault stays as it is until a recovery, and `note` comes before that.
  auto& report = *reinterpret_cast<Report*>(node_.report()->data());
  const uint64_t halted = std::atomic_ref(report.halted).load();
  if (halted <= halt_seen_) return;
  halt_seen_ = halted;
  const Fault fault = report.fault;
  if (fault.code != Fault::kClosed || fault.rank != node_.rank()) scribe_.fault(fault, "");
}

}  // namespace ferry
