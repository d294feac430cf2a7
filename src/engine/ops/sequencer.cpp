// Orders launches across streams, waits for the device's reports, and runs check(), recover() and
// close().
#include "engine/ops/sequencer.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "engine/ops/fault_text.h"

namespace ferry {
namespace {

constexpr std::string_view kHowToRecover = ". Then call check() on every rank to recover";

ControlCall control_call(int op, bool host_waits, const Fault& fault = {}) {
  ControlCall call{};
  call.header.shape.field[Shape::kOp] = op;
  call.header.host_waits = host_waits ? 1 : 0;
  call.header.zero_copy.offset = -1;
  call.header.fault = fault;
  return call;
}

// Pairs with a kernel's release of a word of the Report, in kernels/sync. `answered` protects the
// verdict and the counts, and `halted` protects the fault.
uint64_t load_acquire(uint64_t& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

}  // namespace

Sequencer::Sequencer(Node& node, Executor& executor, Heap& heap,
                     const std::optional<TraceSetup>& trace)
    : node_(node),
      device_(*node.device()),
      executor_(executor),
      heap_(heap),
      eager_{device_.make_event()},
      captured_{device_.make_event()} {
  const Settings& settings = node.settings();
  context_.peer = node.peer();
  context_.peers = static_cast<int>(node.members().size());
  context_.rank = node.rank();
  context_.ranks = settings.ranks;
  context_.buffers = settings.buffers();
  context_.masks = settings.masks != 0;
  context_.identity = node.identity();
  context_.timeout_ns = static_cast<uint64_t>(settings.timeout * 1e9);
  context_.report = reinterpret_cast<Report*>(node.report()->data());
  context_.window = settings.window();
  context_.region_bytes = settings.window().region_bytes(settings.ranks);
  for (int p = 0; p < context_.peers; ++p) {
    context_.segment[p] = node.window(node.members()[p])->data();
  }
  context_.own_segment = context_.segment[context_.peer];
  if (node.network() != nullptr) context_.net = node.network()->net();
  executor.start(node, [this] { poll_interrupt(); });
  if (trace) tracer_ = std::make_unique<Tracer>(*trace, node, executor, context_);
}

void Sequencer::require_awake() const {
  require(!asleep_, "the communicator is asleep. Call wake() on every rank first");
}

ferry_ticket Sequencer::next_ticket() {
  if (returning_) come_back();
  require_awake();
  throw_if_stuck();
  require_room_in_flight(last_ticket_ + 1);
  return last_ticket_ + 1;
}

void Sequencer::require_room_in_flight(ferry_ticket ticket) const {
  const PendingOp& earlier = pending_.at(index(ticket));
  require(earlier.ticket == 0, "rank ", context_.rank,
          " has too many operations in flight: ", "max_in_flight is ",
          node_.settings().max_in_flight, ", and the ", op_name(earlier.op), " begun ",
          node_.settings().max_in_flight,
          " operations ago is unfinished. Wait for it, or raise max_in_flight");
}

bool Sequencer::in_flight(ferry_ticket ticket, int op) const {
  const PendingOp& pending = pending_.at(index(ticket));
  return ticket != 0 && pending.ticket == ticket && pending.op == op;
}

void Sequencer::require_in_flight(ferry_ticket ticket, int op) {
  throw_if_stuck();
  require(in_flight(ticket, op), "this ", op_name(op),
          " is not in flight: it has been received already, or an error ended it");
}

void Sequencer::retire(ferry_ticket ticket, const void* new_plan) {
  PendingOp& pending = pending_.at(index(ticket));
  if (ticket == 0 || pending.ticket != ticket) return;
  count_finished(ticket, new_plan);
  pending = {};
}

void Sequencer::count_finished(ferry_ticket ticket, const void* new_plan) {
  const PendingOp& pending = pending_.at(index(ticket));
  if (!pending.captured && pending.op != FERRY_OP_CHECK) call_tracker_.finish(new_plan);
}

// The host does not see a graph's replays. So once a graph exists, the caller's position is known
// only if one of its calls has failed.
uint64_t Sequencer::stopped_at() const {
  CallTracker known = call_tracker_;
  if (captured_.recorded && !call_tracker_.failed() && !failed_check_)
    known.mark_unknown(context_.rank);
  return known.stopped_at();
}

bool Sequencer::idle() const {
  return std::ranges::all_of(pending_,
                             [](const PendingOp& pending) { return pending.ticket == 0; });
}

// Masks cover small batches alone. Checksums and fingerprints are of whole rows.
bool Sequencer::allows_overlap() const {
  return !context_.internode() && !context_.masks && node_.settings().verify == 0 &&
         !(tracer_ && tracer_->takes_fingerprints());
}

uint32_t Sequencer::trace_flags(const LaunchRequest& request) const {
  return (capture_ != 0 ? LaunchLabel::kCaptured : 0U) |
         (request.joined ? LaunchLabel::kJoined : 0U);
}

void Sequencer::wait_for_last_launch(ferry_stream stream) {
  capture_ = device_.capture(stream);
  const LastLaunch& last = capture_ == 0 ? eager_ : captured_;
  if (last.recorded && last.capture == capture_ && last.stream != stream) last.event->wait(stream);
}

void Sequencer::before_launch(const LaunchRequest& request) {
  require_awake();
  wait_for_last_launch(request.stream);
  require(capture_ == 0 || !request.host_waits, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  if (capture_ != 0 && capture_ != captured_.capture) {
    // Each replay follows whatever was last launched eagerly, on any stream.
    eager_.event->wait_in_replays(request.stream);
    std::erase_if(graphs_, [](const auto& graph) { return graph.expired(); });
    graphs_.push_back(device_.graph_lifetime(request.stream));
  }
  if ((request.phases & kSend) != 0) {
    last_ticket_ = request.ticket;
    node_.status_pages().record_call(request.ticket, request.op);
    pending_.at(index(request.ticket)) = {request.ticket, request.op, capture_ != 0};
  }
  context_.op = request.op;
  context_.phases = request.phases;
  context_.waited = request.waited;
  // A replay must not disturb the ticket of an eager operation that is in flight around it.
  context_.ticket =
      index(request.ticket) + (pending_.at(index(request.ticket)).captured ? kMaxInFlight : 0);
  if (request.whole_call) context_.ticket = kTickets - 1;
  context_.claim = static_cast<uint32_t>(request.ticket);
  context_.call = request.host_waits ? ++calls_ : 0;
  // The stream waits on the doorbell, with no SM held, until every neighbour has posted.
  context_.doorbell = request.behind_doorbell;
  if (request.behind_doorbell && (request.phases & kAfterSend) != 0) {
    device_.wait_for_zero(request.stream,
                          context_.net.proxy_memory.doorbells().silent[context_.ticket]);
  }
}

void Sequencer::after_launch(const LaunchRequest& request) {
  LastLaunch& last = capture_ == 0 ? eager_ : captured_;
  if (!request.within_layer) last.event->record(request.stream);
  last.stream = request.stream;
  last.capture = capture_;
  last.recorded = true;
  if (context_.internode()) node_.network()->wake_proxy();  // Commands are on their way.

  Report& report = *context_.report;
  if (request.host_waits) wait_until([&] { return load_acquire(report.answered) == calls_; });
  if (!request.host_waits && !synchronous()) return;
  std::atomic_ref(report.abort).store(0);
  if ((request.phases & kHalt) != 0) return;
  throw_if_stuck(request.op);
  if (!request.host_waits) return;
  if (report.verdict.code == Fault::kNone || report.verdict.code == Fault::kOverflowed) return;
  const Error error = explain(report.verdict, node_);
  const std::string message = error.what() + list_operations(report.verdict, node_);
  if (tracer_) tracer_->record_fault(report.verdict, message, 0);
  throw Error(error.status(), message);
}

void Sequencer::wait_for_stream(int op, ferry_stream stream) {
  const LaunchRequest none{op, 0, 0, 0, stream};
  before_launch(none);
  after_launch(none);
}

// Every wait on the device has its own deadline, so this needs none.
template <class Done>
void Sequencer::wait_until(Done done) {
  const auto stop_spinning = deadline_after(2e-3);
  auto next_poll = stop_spinning;
  while (!done()) {
    const auto now = Clock::now();
    if (now < stop_spinning) {
      cpu_relax();
      continue;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
    if (now < next_poll) continue;
    next_poll = deadline_after(10e-3);
    poll_interrupt();
    std::ignore = eager_.event->query();  // Throws if the device has failed.
  }
}

// The slow path of every kernel's wait reads `abort`, in kernels/sync/halting.h. It protects no
// data.
void Sequencer::poll_interrupt() {
  if (node_.interrupted()()) std::atomic_ref(context_.report->abort).store(generation_);
}

bool Sequencer::left_out() const { return load_acquire(context_.report->masks.halted) != 0; }

bool Sequencer::stuck() const {
  return load_acquire(context_.report->halted) == generation_ || left_out();
}

OperationError Sequencer::stuck_error(std::string_view advice) const {
  const Fault fault = left_out() ? Fault{Fault::kLeftOut, context_.rank} : context_.report->fault;
  const Error error = explain(fault, node_);
  if (tracer_)
    tracer_->record_fault(fault, error.what() + list_operations(fault, node_), generation_);
  if (fault.code == Fault::kClosed || fault.code == Fault::kLeftOut)
    return {error.status(), text(op_name(context_.op), ": ", error.what())};
  if (fault.code == Fault::kLost) advice = ". To go on without it, call shrink() on every survivor";
  return {error.status(),
          text(op_name(fault.op), ": ", error.what(), advice, list_operations(fault, node_))};
}

bool Sequencer::suspend_heap_if_stuck() {
  if (!stuck()) return false;
  heap_.set_suspended(true);
  return true;
}

void Sequencer::throw_if_stuck(int op) {
  if (!suspend_heap_if_stuck()) return;
  if (op != FERRY_OP_CHECK) call_tracker_.fail();
  throw stuck_error(kHowToRecover);
}

void Sequencer::refuse(int op, bool host_waits, const Error& error, ferry_stream stream) {
  const ferry_ticket ticket = next_ticket();
  // A capture communicates with nobody, so nobody is waiting to hear of this.
  if (device_.capture(stream) == 0) {
    host_waits = host_waits || synchronous();
    const Fault fault{
        Fault::kRefused, context_.rank, {node_.status_pages().write_error_text(error)}};
    try {
      run({op, ticket, kSend, 1, stream, host_waits}, control_call(op, host_waits, fault));
      // Across nodes, a rank that refuses waits for no verdict, so `after_launch` has not traced
      // the fault.
      if (host_waits && tracer_)
        tracer_->record_fault(fault, ErrorText(error).blaming(context_.rank).what(), 0);
    } catch (const Error&) {
      // Its own reason is the one that this rank's caller needs, even if a peer had another.
    }
    if (!host_waits) call_tracker_.fail();
    retire(ticket);
    if (!host_waits || stuck()) {
      throw Error(error.status(),
                  text(ErrorText(error).blaming(context_.rank).what(), kHowToRecover));
    }
  }
  throw ErrorText(error).blaming(context_.rank);
}

void Sequencer::halt(int op, const Fault& fault, ferry_stream stream) {
  const bool host_waits = device_.capture(stream) == 0;
  run({op, 0, kHalt, 1, stream, host_waits}, control_call(op, host_waits, fault));
}

void Sequencer::abandon(int op, const Error& error, ferry_ticket ticket, ferry_stream stream) {
  if (in_flight(ticket, op)) pending_.at(index(ticket)) = {};
  if (device_.capture(stream) == 0) {
    halt(op, {Fault::kAbandoned, context_.rank, {node_.status_pages().write_error_text(error)}},
         stream);
    throw_if_stuck();
  }
  throw ErrorText(error).blaming(context_.rank);
}

void Sequencer::check(ferry_stream stream) {
  // A check is an operation, which fails unless every rank has come to it without halting. Its
  // failure always sticks, because another rank may have halted since it posted, and be waiting for
  // a recovery.
  if (returning_) come_back();
  const ferry_ticket ticket = last_ticket_ + 1;
  if (!stuck()) require_room_in_flight(ticket);
  try {
    run({FERRY_OP_CHECK, ticket, kSend, 1, stream, true}, control_call(FERRY_OP_CHECK, false));
    retire(ticket);
    call_tracker_.pass_check();
    return;
  } catch (const OperationError& error) {
    if (error.status() == FERRY_ERROR_INTERRUPTED && node_.interrupted()()) throw;
  }
  failed_check_ = true;
  const OperationError error = stuck_error("");
  if (report().fault.code == Fault::kLost || left_out()) throw OperationError(error);
  RecoveryDecision decision;
  try {
    decision = recovery_barrier(kNoStep, stream);
  } catch (const Error& failure) {
    throw OperationError(error.status(), text(error.what(), ". Recovery failed: ", failure.what()));
  }
  if (decision.obstacle.empty()) throw OperationError(error);
  throw OperationError(
      error.status(),
      text(error.what(), ". The error is still stuck: ", decision.obstacle,
           ". Call recover(at=step) on every rank, and resume from the step that ", "it returns"));
}

// A rank that is in check() may enter these barriers too. Its check() then throws, and its caller
// comes here.
int64_t Sequencer::recover(int64_t step, ferry_stream stream) {
  require(step >= 0, "at is ", step, ", but must be 0 or more");
  require(device_.capture(stream) == 0, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  for (;;) {
    halt(FERRY_OP_CHECK, {Fault::kRecovering, context_.rank, {}}, stream);
    heap_.set_suspended(true);
    if (report().fault.code == Fault::kLost || left_out()) throw stuck_error("");
    if (const int64_t lowest = recovery_barrier(step, stream).step; lowest != kNoStep)
      return lowest;
  }
}

// Each host waits for its own kernels before the barrier, so after it no kernel of the old
// generation is running anywhere. The hosts then start a new generation, unless the decision, which
// is the same on all, has an obstacle.
RecoveryDecision Sequencer::recovery_barrier(int64_t step, ferry_stream stream) {
  await_replays();
  wait_until([&] { return eager_.event->query(); });
  Sequence next{};
  device_.read(&next, &context_.control().state.progress.next, sizeof next);
  const int64_t cause = report().fault.code;
  const bool by_timing = cause == Fault::kLate || cause == Fault::kInterrupted;
  BarrierValue own = call_tracker_.barrier_value(next.number, step, by_timing);
  if (context_.masks) {
    node_.masks()->await_agreement();
    own.masks = node_.masks()->digest();
  }
  const std::vector<BarrierValue> everyone = node_.status_pages().barrier(
      barriers_ + 1, own, [&](int rank) { return node_.masked(rank); });
  ++barriers_;
  RecoveryDecision decision = RecoveryDecision::on(everyone);
  if (decision.obstacle.empty())
    restart(std::ranges::max(everyone, {}, &BarrierValue::value).value);
  if (everyone[context_.rank] == own) return decision;

  // This rank had given up on this barrier once, and the others went by the value that it gave
  // then.
  halt(FERRY_OP_CHECK, {Fault::kRecovering, context_.rank, {}}, stream);
  call_tracker_.mark_unknown(context_.rank);
  return {text("rank ", context_.rank, " has moved on since its last try")};
}

// Starts a new generation. The sequence number jumps past every epoch that a kernel of the old
// generation may have left behind, and every buffer gets its credit.
void Sequencer::restart(uint64_t latest) {
  std::byte* segment = context_.own_segment;
  State& state = context_.control().state;
  Progress* on_device = &state.progress;
  Progress progress{};
  device_.read(&progress, on_device, sizeof progress);

  std::array<uint64_t, kMaxPeers> credit{};
  credit.fill(latest);
  for (int buffer = 0; buffer < context_.buffers; ++buffer) {
    device_.write(segment + context_.window.mailbox_offset(buffer) + offsetof(Mailbox, credit),
                  credit.data(), sizeof credit);
  }
  if (context_.internode()) node_.network()->grant_credit(latest);
  progress.next = {latest + 1, static_cast<int32_t>((latest + 1) % context_.buffers)};
  progress.credit_owed = progress.net_credit_owed = 0;
  progress.finished = latest;
  progress.generation = ++generation_;
  device_.write(on_device, &progress, sizeof progress);
  device_.zero(state.tickets, sizeof state.tickets);   // Or a graph's receive half could claim one.
  device_.zero(&state.tallies, sizeof state.tallies);  // A halt may have stopped only some CTAs.
  pending_ = {};
  call_tracker_ = {};
  failed_check_ = false;
  heap_.set_suspended(false);
}

void Sequencer::synchronize(ferry_stream stream) {
  require(device_.capture(stream) == 0, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  const std::unique_ptr<Event> event = device_.make_event();
  event->record(stream);
  wait_until([&] { return event->query() && eager_.event->query(); });
  std::atomic_ref(context_.report->abort).store(0);
}

void Sequencer::await_replays() {
  if (captured_.recorded) device_.synchronize_all();
}

void Sequencer::close() {
  await_replays();
  halt(0, {Fault::kClosed, context_.rank, {}}, device_.own_stream());
  wait_until([&] { return eager_.event->query(); });
  heap_.close();
  outlive_graphs();
}

// A graph that is replayed now finds this rank halted, and gives zero counts and NaN. What it
// touches must stay mapped for that. The next communicator to close frees it, once the graphs are
// gone.
void Sequencer::outlive_graphs() {
  struct GraphResources {
    std::vector<std::weak_ptr<void>> graphs;
    std::vector<std::shared_ptr<void>> resources;
  };
  static std::mutex mutex;
  // Never destroyed: at exit, the driver may be gone already.
  static auto* const kept = new std::list<GraphResources>;  // NOLINT(*-owning-memory)
  std::list<GraphResources> freed;
  const std::scoped_lock lock(mutex);
  kept->push_back(
      {graphs_,
       {node_.window(context_.rank), node_.heap(context_.rank), node_.report(), eager_.event}});
  if (context_.internode()) {
    std::ranges::copy(node_.network()->segments(), std::back_inserter(kept->back().resources));
  }
  if (tracer_) std::ranges::copy(tracer_->segments(), std::back_inserter(kept->back().resources));
  for (auto it = kept->begin(); it != kept->end();) {
    const auto entry = it++;
    if (std::ranges::all_of(entry->graphs, &std::weak_ptr<void>::expired))
      freed.splice(freed.end(), *kept, entry);
  }
}

}  // namespace ferry
