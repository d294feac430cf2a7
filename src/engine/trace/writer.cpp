// Encodes each kind of trace record. docs/tracing.md has the format.
#include "engine/trace/writer.h"

#include <algorithm>

#include "engine/protocol/args.h"
#include "engine/trace/description.h"

namespace ferry {
namespace {

using Layout = SampleLayout;

// A heartbeat or a credit says nothing of a link's rate.
constexpr uint64_t kFewestLinkBytes = 4096;

// Unlike Fault::Code, these numbers are part of the format.
enum Cause : uint8_t { kBadInput, kDied, kLate, kOutOfStep, kClosed, kCorrupt, kInterrupted };

Cause cause_of(int64_t code) {
  switch (code) {
    case Fault::kLost:
      return kDied;
    case Fault::kLate:
      return kLate;
    case Fault::kOutOfStep:
      return kOutOfStep;
    case Fault::kClosed:
      return kClosed;
    case Fault::kCorrupt:
    case Fault::kOutOfBounds:
      return kCorrupt;
    case Fault::kInterrupted:
      return kInterrupted;
    default:
      return kBadInput;
  }
}

uint64_t label(std::span<const uint64_t> words, LaunchLabel::Field field) {
  return words[Layout::kLabel + int{field}];
}

bool halted(std::span<const uint64_t> words) {
  return words[Layout::kHalted] == words[Layout::kGeneration];
}

// Whether the sampled launch takes part in an operation. A halted rank's launches do not.
bool takes_part(std::span<const uint64_t> words) {
  return (label(words, LaunchLabel::kPhases) & ~uint64_t{kHalt}) != 0 && !halted(words);
}

uint64_t fingerprint_in(std::span<const uint64_t> words, int fingerprint) {
  return words[Layout::kFingerprintHalves + 2 * fingerprint] |
         words[Layout::kFingerprintHalves + 2 * fingerprint + 1] << 32;
}

}  // namespace

TraceWriter::TraceWriter(const Node& node, const std::filesystem::path& folder, int64_t max_bytes,
                         bool fingerprints, const SampleLayout& layout)
    : node_(node),
      layout_(layout),
      fingerprints_(fingerprints),
      file_(folder / trace_name(node), describe_rank(node, fingerprints), max_bytes),
      last_(layout.load),
      neighbour_of_(node.settings().ranks, -1) {
  if (node.device()->traits().uses_host_clock) device_start_ = nanoseconds_of(start_);
  if (node.network() == nullptr) return;
  for (const int rank : node.network()->neighbours()) {
    neighbour_of_[rank] = static_cast<int>(flows_.size());
    flows_.push_back({});
  }
}

uint64_t TraceWriter::elapsed() const {
  return std::chrono::nanoseconds(Clock::now() - start_).count();
}

// A word holds the clock's low bits, and the host's own clock supplies the rest.
int64_t TraceWriter::time_of(uint64_t word) const {
  constexpr int kSpareBits = 64 - RingWord::kValueBits;
  const uint64_t now = elapsed();
  const uint64_t ahead = word - device_start_.value_or(0) - now;
  return static_cast<int64_t>(now) + (static_cast<int64_t>(ahead << kSpareBits) >> kSpareBits);
}

void TraceWriter::sample(std::span<const uint64_t> words) {
  if (!device_start_) device_start_ = words[Layout::kNow] - elapsed();
  const int64_t time = std::max(time_of(words[Layout::kNow]), last_time_);
  if (!last_.empty() && takes_part(last_)) {
    end(words, std::clamp(time_of(words[Layout::kEnded]), last_time_, time));
  }
  // Without the sample before, the input's fingerprints are not known.
  if (!last_.empty() && takes_part(words)) begin(words, time);
  const bool whole = !last_.empty();
  last_.assign(words.begin(), words.end());
  if (!whole) last_[Layout::kLabel + int{LaunchLabel::kPhases}] = 0;
  last_time_ = time;
}

void TraceWriter::begin(std::span<const uint64_t> words, int64_t time) {
  record_.start(TraceRecord::kBegin) << time << words[Layout::kSequence];
  for (const uint64_t field : words.subspan(Layout::kLabel, LaunchLabel::kFields)) record_ << field;
  for (const Fingerprint fingerprint : {kRowsIn, kRoutingIn, kBiasIn}) {
    record_ << (fingerprints_
                    ? fingerprint_in(words, fingerprint) - fingerprint_in(last_, fingerprint)
                    : 0);
  }
  file_.add(record_);
}

void TraceWriter::end(std::span<const uint64_t> words, int64_t time) {
  const auto increase = [&](int i) { return (words[i] - last_[i]) & RingWord::kValue; };
  // A recovery between the two samples hides the halt, but shows in the generation.
  const bool failed = halted(words) || increase(Layout::kGeneration) != 0;
  record_.start(TraceRecord::kEnd)
      << time - last_time_ << (failed ? 1 : 0)
      << fingerprint_in(words, kRowsOut) - fingerprint_in(last_, kRowsOut);

  const size_t experts = label(last_, LaunchLabel::kLocalExperts);
  const bool loaded = (label(last_, LaunchLabel::kPhases) & kReceive) != 0 &&
                      words[Layout::kLoaded] == last_[Layout::kSequence] &&
                      layout_.load + experts <= words.size();
  record_ << (loaded ? experts : 0);
  for (const uint64_t load : words.subspan(layout_.load, loaded ? experts : 0)) {
    record_ << (load >> 32) << static_cast<uint32_t>(load);
  }

  const Topology& topology = node_.topology();
  for (int rank = 0; rank < topology.ranks(); ++rank) {
    const bool same_node = topology.node_of(rank) == topology.node_of(node_.rank());
    const int neighbour = neighbour_of_[rank];
    const uint64_t waited = increase(Layout::kWaited + rank);
    const uint64_t read = same_node ? increase(layout_.read + topology.peer_of(rank)) : 0;
    uint64_t written = same_node ? increase(layout_.written + topology.peer_of(rank)) : 0;
    if (neighbour >= 0) written = increase(layout_.sent + neighbour);
    if ((waited | written | read) != 0) record_ << rank << waited << written << read;
  }
  file_.add(record_);
}

void TraceWriter::lost() {
  last_.clear();
  file_.add(record_.start(TraceRecord::kLost));
}

void TraceWriter::fault(const Fault& fault, std::string_view message) {
  const bool out_of_step = fault.code == Fault::kOutOfStep;
  record_.start(TraceRecord::kFault)
      << elapsed() << cause_of(fault.code) << fault.rank << (out_of_step ? fault.value[3] : 0);
  for (const char byte : message.substr(0, 8192)) record_ << static_cast<uint8_t>(byte);
  file_.add(record_);
}

void TraceWriter::network() {
  Network* network = node_.network();
  if (network == nullptr) return;
  for (size_t neighbour = 0; neighbour < flows_.size(); ++neighbour) {
    const RateMeter& rate_meter = network->rate_meter(static_cast<int>(neighbour));
    const Flow now{rate_meter.bytes(), rate_meter.busy_ns()};
    const Flow before = std::exchange(flows_[neighbour], now);
    if (now.bytes - before.bytes < kFewestLinkBytes) continue;
    file_.add(record_.start(TraceRecord::kLink)
              << elapsed() << network->neighbours()[neighbour] << now.bytes - before.bytes
              << now.busy_ns - before.busy_ns);
  }
  for (const Proxy::Delay& delay : network->take_delays()) {
    record_.start(TraceRecord::kDoorbell) << delay.sequence;
    for (const auto& [rank, ns] : delay.late) record_ << rank << ns;
    file_.add(record_);
  }
}

void TraceWriter::slow_calls() {
  auto& report = *reinterpret_cast<Report*>(node_.report()->data());
  std::array<uint64_t, kSlowPaths> totals{};
  std::ranges::transform(report.slow_calls, totals.begin(), [](uint64_t& calls) {
    return std::atomic_ref(calls).load(std::memory_order_relaxed);
  });
  if (std::exchange(slow_calls_, totals) == totals) return;
  record_.start(TraceRecord::kSlowCalls) << elapsed();
  for (const uint64_t total : totals) record_ << total;
  file_.add(record_);
}

void TraceWriter::close() { file_.add(record_.start(TraceRecord::kClose) << elapsed()); }

}  // namespace ferry
