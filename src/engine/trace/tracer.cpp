// Reads the FERRY_TRACE variables, labels launches, and runs the thread that empties the ring.
#include "engine/trace/tracer.h"

#include <pthread.h>

#include <charconv>

#include "core/thread.h"
#include "cpu/cta.h"
#include "engine/kernels/local/trace_samples.h"

namespace ferry {
namespace {

// With synchronous launches the ring is emptied after each, so it need hold only the two longest
// samples. Otherwise only the tracer's thread empties it, and it holds the samples of some ten
// thousand launches among eight ranks.
constexpr int kSynchronousRingBits = 14;
constexpr int kAsynchronousRingBits = 20;
static_assert(2 * (SampleLayout::of(kMaxRanks, kMaxRanks, kMaxPeers).load + kMaxPhysicalExperts) <
              1 << kSynchronousRingBits);

// Where launches are synchronous, the caller's thread takes the samples, as a CTA of its own.
constexpr cpu::CtaSetup kCallerThread{.count = 1};

int64_t max_bytes() {
  const std::string given = env_var("FERRY_TRACE_MB");
  if (given.empty()) return int64_t{16} << 20;
  constexpr int kMost = 1 << 20;
  int megabytes = 0;
  const auto [end, error] = std::from_chars(given.data(), given.data() + given.size(), megabytes);
  require(error == std::errc() && end == given.data() + given.size() && megabytes >= 1 &&
              megabytes <= kMost,
          "FERRY_TRACE_MB is '", given, "', but must be a whole number from 1 to ", kMost);
  return int64_t{megabytes} << 20;
}

int local_experts(const LaunchLabel& label) {
  return static_cast<int>(label.field[LaunchLabel::kLocalExperts]);
}

SampleLayout layout_of(const Context& context) {
  return SampleLayout::of(context.ranks, context.net.proxy_memory.neighbours, context.peers);
}

}  // namespace

std::optional<TraceSetup> TraceSetup::from_environment(const Executor& executor) {
  const std::string folder = env_var("FERRY_TRACE");
  if (folder.empty()) return std::nullopt;
  const std::string fingerprints = env_var("FERRY_TRACE_FINGERPRINTS");
  require(fingerprints.empty() || fingerprints == "0" || fingerprints == "1",
          "FERRY_TRACE_FINGERPRINTS is '", fingerprints, "', but must be 0 or 1");
  TraceSetup setup{folder, ferry::max_bytes(), fingerprints == "1",
                   executor.synchronous() ? kSynchronousRingBits : kAsynchronousRingBits};
  TraceFile::prepare(setup.folder);
  Device& device = *executor.device();
  setup.counters = device.allocate_private(sizeof(TraceCounters));
  device.zero(setup.counters->data(), sizeof(TraceCounters));
  setup.ring = device.allocate_pinned(int64_t{sizeof(uint64_t)} << setup.ring_bits);
  return setup;
}

Tracer::Tracer(TraceSetup setup, const Node& node, Executor& executor, Context& context)
    : setup_(std::move(setup)),
      node_(node),
      executor_(executor),
      context_(context),
      ring_(reinterpret_cast<uint64_t*>(setup_.ring->data()), setup_.ring_bits),
      writer_(node, setup_.folder, setup_.max_bytes, setup_.fingerprints, layout_of(context)) {
  const SampleLayout layout = layout_of(context);
  const Settings& settings = node.settings();
  context.trace = {reinterpret_cast<TraceCounters*>(setup_.counters->data()),
                   reinterpret_cast<uint64_t*>(setup_.ring->data()), setup_.ring_bits,
                   layout.load + default_experts_per_rank(settings.num_experts, settings.ranks),
                   layout};
  if (node.network() != nullptr) node.network()->start_recording_delays();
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

void Tracer::take_fingerprints(ferry_stream stream, const FingerprintCall& call) {
  executor_.launch({node_.cta_budget().small_batch_ctas, stream}, context_, call);
}

void Tracer::before_launch(const LaunchLabel& label, uint32_t flags) {
  TraceHandle& trace = context_.trace;
  trace.label = label;
  trace.label.field[LaunchLabel::kOp] = context_.op;
  trace.label.field[LaunchLabel::kPhases] = context_.phases;
  trace.label.field[LaunchLabel::kFlags] |= flags;
  if (executor_.synchronous()) {
    trace.length = trace.layout.load;
    return take_sample(cpu::Cta(kCallerThread), context_);
  }
  // A dispatch's expert load goes out with the next launch's sample, so samples never get shorter.
  trace.length = std::max(trace.length, trace.layout.load + local_experts(label));
}

void Tracer::record_end_on_host() {
  if (executor_.synchronous()) record_end(cpu::Cta(kCallerThread), context_);
}

// A synchronous launch is over already, so its end is sampled now, and not by the next launch.
void Tracer::after_launch() {
  if (!executor_.synchronous()) return;
  TraceHandle& trace = context_.trace;
  if ((context_.phases & kReceive) != 0) trace.length += local_experts(trace.label);
  trace.label = {};
  take_sample(cpu::Cta(kCallerThread), context_);
  const std::scoped_lock lock(mutex_);
  drain();
}

void Tracer::record_fault(const Fault& fault, std::string_view message, uint64_t generation) {
  const std::scoped_lock lock(mutex_);
  if (generation != 0 && std::exchange(halt_explained_, generation) == generation) return;
  halt_seen_ = std::max(halt_seen_, generation);
  drain();
  writer_.fault(fault, message);
  writer_.file().flush();
}

// The thread reads only host memory, so neither the caller's thread nor the device can hold it up.
void Tracer::run() {
  ::pthread_setname_np(::pthread_self(), "ferry-trace");
  const std::chrono::milliseconds period(!executor_.synchronous()  ? 5
                                         : writer_.file().mapped() ? 100
                                                                   : 20);
  std::unique_lock lock(mutex_);
  for (bool last = false; !last;) {
    last = stopped_.wait_for(lock, period, [&] { return stopping_; });
    drain();
    look_for_faults();
    if (last) writer_.close();
    writer_.file().flush();
  }
}

// The loop is bounded so that the mutex is released even if the device writes faster than this
// reads.
void Tracer::drain() {
  for (int words = 0; words < 1 << setup_.ring_bits;) {
    const std::span<const uint64_t> sample = ring_.next();
    if (ring_.overrun()) writer_.lost();
    if (sample.empty()) break;
    writer_.sample(sample);
    words += static_cast<int>(sample.size());
  }
  writer_.network();
  writer_.slow_calls();
}

// Traces lost ranks and halts. The caller may never hear of them: it may be blocked behind the
// device, or be killed first.
void Tracer::look_for_faults() {
  for (const int rank : node_.status_pages().of(node_.rank()).lost.since(losses_seen_)) {
    writer_.fault({Fault::kLost, rank}, "");
    ++losses_seen_;
  }
  // The fault stays unchanged until a recovery, and `record_fault` is called before that.
  auto& report = *reinterpret_cast<Report*>(node_.report()->data());
  const uint64_t halted = std::atomic_ref(report.halted).load();
  if (halted <= halt_seen_) return;
  halt_seen_ = halted;
  const Fault fault = report.fault;
  if (fault.code != Fault::kClosed || fault.rank != node_.rank()) writer_.fault(fault, "");
}

}  // namespace ferry
