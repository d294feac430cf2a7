// FERRY_TRACE, on the host: labels each launch, and takes the kernels' samples of the trace
// counters to a file. protocol/trace_counters.h describes the device's side.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <type_traits>

#include "engine/launch/executor.h"
#include "engine/trace/labels.h"
#include "engine/trace/nvtx_range.h"
#include "engine/trace/ring.h"
#include "engine/trace/writer.h"

namespace ferry {

// What the environment variables ask for, and the memory that tracing takes.
struct TraceSetup {
  std::filesystem::path folder;
  int64_t max_bytes;
  bool fingerprints;
  int ring_bits;
  std::shared_ptr<Segment> counters;
  std::shared_ptr<Segment> ring;

  // This is called before the bootstrap's first all-gather. So its errors reach every rank, and no
  // peer's kernel is yet waiting for this rank while it allocates.
  static std::optional<TraceSetup> from_environment(const Executor& executor);
};

class Tracer {
 public:
  // Points `context` at the trace counters. `node`, `executor` and `context` outlive this object.
  Tracer(TraceSetup setup, const Node& node, Executor& executor, Context& context);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  ~Tracer();

  // Stands in for Executor::launch. `flags` are those of LaunchLabel that do not follow from the
  // call.
  template <class Call>
  void launch(const Launch& how, const Call& call, uint32_t flags) {
    constexpr bool kHasRows = !std::is_same_v<Call, ControlCall>;
    const NvtxRange range(context_.op, context_.phases);
    if constexpr (std::is_same_v<Call, SignalledCall>) {
      // A fingerprint reads every row.
      if (fingerprints_at(kSend)) executor_.launch(how, only_waiting(context_), call);
    }
    if constexpr (kHasRows) {
      if (fingerprints_at(kSend)) take_fingerprints(how.stream, inputs_of(call));
    }
    before_launch(label_of(call), flags);
    executor_.launch(how, context_, call);
    record_end_on_host();
    if constexpr (kHasRows) {
      if (fingerprints_at(kReceive)) take_fingerprints(how.stream, outputs_of(call));
    }
    after_launch();
  }

  // Traces an error that the caller is about to get. `generation` is 0 unless the rank has halted
  // for it.
  void record_fault(const Fault& fault, std::string_view message, uint64_t generation);
  [[nodiscard]] bool takes_fingerprints() const { return setup_.fingerprints; }
  // The memory that a graph's replay may write to.
  [[nodiscard]] Segments segments() const { return {setup_.counters, setup_.ring}; }

 private:
  [[nodiscard]] bool fingerprints_at(Phase phase) const {
    return setup_.fingerprints && (context_.phases & phase) != 0;
  }
  void take_fingerprints(ferry_stream stream, const FingerprintCall& call);
  void before_launch(const LaunchLabel& label, uint32_t flags);
  void record_end_on_host();
  void after_launch();
  void run();
  void drain();
  void look_for_faults();

  TraceSetup setup_;
  const Node& node_;
  Executor& executor_;
  Context& context_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable stopped_;
  bool stopping_ = false;
  SampleRing ring_;
  TraceWriter writer_;
  // The latest generations whose halt has been traced at all, and traced with its message.
  uint64_t halt_seen_ = 0;
  uint64_t halt_explained_ = 0;
  size_t losses_seen_ = 0;
  std::thread thread_;
};

}  // namespace ferry
