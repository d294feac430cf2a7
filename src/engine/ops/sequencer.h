// The host's side of the protocol: puts this rank's operations in order, keeps count of those in
// flight, raises what the device reports, and recovers from a halt.
#pragma once

#include <array>

#include "engine/group/call_tracker.h"
#include "engine/heap.h"
#include "engine/launch/executor.h"
#include "engine/trace/tracer.h"

namespace ferry {

// An error whose message names its operation already.
class OperationError : public Error {
 public:
  using Error::Error;
};

class Sequencer {
 public:
  // Asks for some phases of one operation.
  struct LaunchRequest {
    int op;
    ferry_ticket ticket;
    uint32_t phases;
    int ctas;
    ferry_stream stream;
    bool host_waits = false;  // The host waits for these phases, and throws their error.
    uint64_t* waited = nullptr;
    // Across nodes: the stream waits for the neighbours' posts between the send phase and the next,
    // with no kernel running. A small batch cannot afford the second launch.
    bool behind_doorbell = false;
    bool whole_call = false;  // No other launch comes between the send phase and the last phase.
    bool joined = false;      // The same call of the API made the launch before this one.
    // More launches of a layer follow, and then `end_layer`. An event between two launches
    // would keep them from overlapping.
    bool within_layer = false;
  };

  Sequencer(Node& node, Executor& executor, Heap& heap, const std::optional<TraceSetup>& trace);

  [[nodiscard]] bool synchronous() const { return executor_.synchronous(); }
  [[nodiscard]] const Report& report() const { return *context_.report; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] CallTracker& call_tracker() { return call_tracker_; }
  [[nodiscard]] uint64_t stopped_at() const;
  // Where an operation's state is kept while it is in flight.
  [[nodiscard]] int index(ferry_ticket ticket) const {
    return static_cast<int>(ticket % node_.settings().max_in_flight);
  }

  // The ticket of the next operation. Throws if an error has stuck, or too many are in flight.
  ferry_ticket next_ticket();
  // Throws unless the operation is in flight.
  void require_in_flight(ferry_ticket ticket, int op);
  [[nodiscard]] bool in_flight(ferry_ticket ticket, int op) const;
  [[nodiscard]] bool idle() const;
  [[nodiscard]] bool stuck() const;
  // Whether a layer's launches may overlap, and its combine be several operations.
  [[nodiscard]] bool allows_overlap() const;
  // Ends an operation. `new_plan` is the first table of the plan that it made, if it made one.
  void retire(ferry_ticket ticket, const void* new_plan = nullptr);
  // Advances the caller's position, as `retire` does, for a result that the caller gets before the
  // operation ends.
  void count_finished(ferry_ticket ticket, const void* new_plan = nullptr);

  // Launches the phases. An operation is in flight from its send phase until `retire`, or until a
  // phase throws.
  template <class Call>
  void run(LaunchRequest request, const Call& call) {
    request.behind_doorbell = request.behind_doorbell && context_.internode();
    context_.maskable = is_maskable(call);
    if (request.behind_doorbell && (request.phases & kSend) != 0 &&
        (request.phases & kAfterSend) != 0) {
      request.whole_call = (request.phases & kReceive) != 0;
      launch({request.op, request.ticket, kSend, request.ctas, request.stream, false,
              request.waited, true, request.whole_call, request.joined},
             call);
      request.phases &= ~kSend;
      request.joined = true;
    }
    launch(request, call);
  }

  // Puts later work on `stream` after the last launch.
  void wait_for_last_launch(ferry_stream stream);
  // Puts later launches after the work now on `stream`.
  void wait_for_stream(int op, ferry_stream stream);
  // Makes the work now on `stream` count as the last launch. That launch was on it too.
  void end_layer(ferry_stream stream) {
    (capture_ == 0 ? eager_ : captured_).event->record(stream);
  }
  // Takes part in the next operation with a header that carries `error`, so that every rank fails
  // with it.
  [[noreturn]] void refuse(int op, bool host_waits, const Error& error, ferry_stream stream);
  // Gives up in the middle of an operation, and ends it if it is in flight.
  [[noreturn]] void abandon(int op, const Error& error, ferry_ticket ticket, ferry_stream stream);
  // Returns whether an error has stuck. If one has, the heap hands out nothing until the recovery.
  bool suspend_heap_if_stuck();
  void check(ferry_stream stream);
  // Returns the lowest `step` of any rank.
  int64_t recover(int64_t step, ferry_stream stream);
  // Waits for every operation so far, and for `stream`.
  void synchronize(ferry_stream stream);
  // While this is set, every operation, check and recovery is refused.
  void set_asleep(bool asleep) { asleep_ = asleep; }
  void require_awake() const;
  // Waits for the replays of graphs, which are on streams that this object never saw.
  void await_replays();
  void throw_if_stuck(int op = 0);
  void close();

  // The rest are for a communicator with masks. The device must be idle for `resume_point`.
  [[nodiscard]] ResumePoint resume_point() const;
  // Throws if this rank is left out, unless it has asked to return and now does.
  void require_member();
  void ask_to_return();

 private:
  struct PendingOp {
    ferry_ticket ticket;
    int op;
    bool captured;
  };

  static constexpr uint32_t kAfterSend = kCount | kReceive;

  // The rank layout's callers expect every rank, and a reused plan has places for its rows.
  static bool is_maskable(const DispatchCall& call) {
    return call.header.small != 0 && !call.reuses_plan && !call.plan.by_rank();
  }
  static bool is_maskable(const CombineCall& call) {
    return call.plan.tokens <= call.small_tokens && !call.plan.by_rank();
  }
  static bool is_maskable(const ControlCall& /*call*/) { return true; }

  template <class Call>
  void launch(const LaunchRequest& request, const Call& call) {
    before_launch(request);
    try {
      const Launch how{request.ctas, request.stream};
      tracer_ ? tracer_->launch(how, call, trace_flags(request))
              : executor_.launch(how, context_, call);
      after_launch(request);
    } catch (...) {
      retire(request.ticket);
      throw;
    }
  }

  [[nodiscard]] uint32_t trace_flags(const LaunchRequest& request) const;
  void require_room_in_flight(ferry_ticket ticket) const;
  void before_launch(const LaunchRequest& request);
  void after_launch(const LaunchRequest& request);
  void halt(int op, const Fault& fault, ferry_stream stream);
  template <class Done>
  void wait_until(Done done);
  void poll_interrupt();
  [[nodiscard]] bool left_out() const;
  void come_back();
  void forget_own_epochs(int buffer);
  [[nodiscard]] OperationError stuck_error(std::string_view advice) const;
  RecoveryDecision recovery_barrier(int64_t step, ferry_stream stream);
  void restart(uint64_t latest);
  void outlive_graphs();

  Node& node_;
  Device& device_;
  Executor& executor_;
  Heap& heap_;

  Context context_{};
  uint64_t generation_ = 1;
  uint64_t barriers_ = 1;  // The hosts' barriers that have ended. The first was the bootstrap's.
  CallTracker call_tracker_;
  bool failed_check_ = false;
  bool returning_ = false;  // This rank is left out, and its next call is to bring it back.
  bool asleep_ = false;
  uint64_t calls_ = 0;
  ferry_ticket last_ticket_ = 0;
  std::array<PendingOp, kMaxInFlight> pending_{};

  // Launches share this rank's state, so each follows the last, whatever their streams.
  struct LastLaunch {
    std::shared_ptr<Event> event;
    ferry_stream stream = nullptr;
    uint64_t capture = 0;
    bool recorded = false;
  };
  LastLaunch eager_;
  LastLaunch captured_;
  std::vector<std::weak_ptr<void>> graphs_;  // The graphs that hold one of these launches.
  uint64_t capture_ = 0;                     // The capture of the launch under way, or 0.
  std::unique_ptr<Tracer> tracer_;           // Null unless this rank is traced.
};

}  // namespace ferry
