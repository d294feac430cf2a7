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

uint64_t reported(uint64_t& word) { return std::atomic_ref(word).load(std::memory_order_acquire); }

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
  context_.channels = node.budget().channels;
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

ferry_ticket Sequencer::next_ticket() {
  throw_if_stuck();
  require_vacant(issued_ + 1);
  return issued_ + 1;
}

void Sequencer::require_vacant(ferry_ticket ticket) const {
  const PendingOp& earlier = pending_.at(index(ticket));
  require(earlier.ticket == 0, "rank ", context_.rank,
          " has too many operations in flight: ", "max_in_flight is ", node_.settings().depth,
          ", and the ", op_name(earlier.op), " begun ", node_.settings().depth,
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
  count(ticket, new_plan);
  pending = {};
}

void Sequencer::count(ferry_ticket ticket, const void* new_plan) {
  const PendingOp& pending = pending_.at(index(ticket));
  if (!pending.captured && pending.op != FERRY_OP_CHECK) position_.finish(new_plan);
}

// Only an error from a call says where a caller is among replays, which the host does not see.
uint64_t Sequencer::stopped_at() const {
  Position known = position_;
  if (captured_.placed && !position_.failed() && !failed_check_) known.lose(context_.rank);
  return known.stopped_at();
}

bool Sequencer::idle() const {
  return std::ranges::all_of(pending_,
                             [](const PendingOp& pending) { return pending.ticket == 0; });
}

uint32_t Sequencer::trace_flags(const LaunchRequest& phases) const {
  return (capture_ != 0 ? LaunchLabel::kCaptured : 0U) |
         (phases.joined ? LaunchLabel::kJoined : 0U);
}

void Sequencer::wait_for_last_launch(ferry_stream stream) {
  capture_ = device_.capture(stream);
  const Tail& tail = capture_ == 0 ? eager_ : captured_;
  if (tail.placed && tail.capture == capture_ && tail.stream != stream) tail.event->wait(stream);
}

void Sequencer::prepare(const LaunchRequest& phases) {
  wait_for_last_launch(phases.stream);
  require(capture_ == 0 || !phases.listen, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  if (capture_ != 0 && capture_ != captured_.capture) {
    // Each replay follows whatever was last launched eagerly, on any stream.
    eager_.event->wait_in_replays(phases.stream);
    std::erase_if(graphs_, [](const auto& graph) { return graph.expired(); });
    graphs_.push_back(device_.graph_lifetime(phases.stream));
  }
  if ((phases.phases & kSend) != 0) {
    issued_ = phases.ticket;
    node_.status_pages().note_call(phases.ticket, phases.op);
    pending_.at(index(phases.ticket)) = {phases.ticket, phases.op, capture_ != 0};
  }
  context_.op = phases.op;
  context_.phases = phases.phases;
  context_.waited = phases.waited;
  // A replay must not disturb the ticket of an eager operation that is in flight around it.
  context_.ticket =
      index(phases.ticket) + (pending_.at(index(phases.ticket)).captured ? kMaxInFlight : 0);
  if (phases.whole) context_.ticket = kTickets - 1;
  context_.claim = static_cast<uint32_t>(phases.ticket);
  context_.call = phases.listen ? ++calls_ : 0;
  if (context_.internode() && (phases.phases & kAfterSend) != 0) {
    device_.wait_for_zero(phases.stream,
                          context_.net.proxy_memory.doorbells().silent[context_.ticket]);
  }
}

void Sequencer::conclude(const LaunchRequest& phases) {
  Tail& tail = capture_ == 0 ? eager_ : captured_;
  tail.event->record(phases.stream);
  tail.stream = phases.stream;
  tail.capture = capture_;
  tail.placed = true;
  if (context_.internode()) node_.network()->nudge();  // Orders are on their way.

  Report& report = *context_.report;
  if (phases.listen) wait_until([&] { return reported(report.answered) == calls_; });
  if (!phases.listen && !synchronous()) return;
  std::atomic_ref(report.abort).store(0);
  if ((phases.phases & kHalt) != 0) return;
  throw_if_stuck(phases.op);
  if (!phases.listen || report.verdict.code == Fault::kNone) return;
  const Error error = explain(report.verdict, node_);
  const std::string message = error.what() + list_operations(report.verdict, node_);
  if (tracer_) tracer_->note(report.verdict, message, 0);
  throw Error(error.status(), message);
}

void Sequencer::follow(int op, ferry_stream stream) {
  const LaunchRequest none{op, 0, 0, 0, stream};
  prepare(none);
  conclude(none);
}

// Every wait on the device has its own deadline, so this needs none.
template <class Done>
void Sequencer::wait_until(Done done) {
  const auto stop_spinning = after(2e-3);
  auto next_poll = stop_spinning;
  while (!done()) {
    const auto now = Clock::now();
    if (now < stop_spinning) {
      relax();
      continue;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(20));
    if (now < next_poll) continue;
    next_poll = after(10e-3);
    poll_interrupt();
    std::ignore = eager_.event->query();  // Throws if the device has failed.
  }
}

void Sequencer::poll_interrupt() {
  if (node_.interrupted()()) std::atomic_ref(context_.report->abort).store(generation_);
}

bool Sequencer::stuck() const { return reported(context_.report->halted) == generation_; }

OperationError Sequencer::stuck_error(std::string_view advice) const {
  const Fault& fault = context_.report->fault;
  const Error error = explain(fault, node_);
  if (tracer_) tracer_->note(fault, error.what() + list_operations(fault, node_), generation_);
  if (fault.code == Fault::kClosed)
    return {error.status(), text(op_name(context_.op), ": ", error.what())};
  if (fault.code == Fault::kLost) advice = ". To go on without it, call shrink() on every survivor";
  return {error.status(),
          text(op_name(fault.op), ": ", error.what(), advice, list_operations(fault, node_))};
}

bool Sequencer::quarantine_if_stuck() {
  if (!stuck()) return false;
  heap_.quarantine(true);
  return true;
}

void Sequencer::throw_if_stuck(int op) {
  if (!quarantine_if_stuck()) return;
  if (op != FERRY_OP_CHECK) position_.fail();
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
      // Across nodes, a rank that refuses waits for no verdict, which would have been recorded.
      if (host_waits && tracer_)
        tracer_->note(fault, ErrorText(error).blaming(context_.rank).what(), 0);
    } catch (const Error&) {
      // Its own reason is the one that this rank's caller needs, even if a peer had another.
    }
    if (!host_waits) position_.fail();
    retire(ticket);
    if (!host_waits || stuck()) {
      throw Error(error.status(),
                  text(ErrorText(error).blaming(context_.rank).what(), kHowToRecover));
    }
  }
  throw ErrorText(error).blaming(context_.rank);
}

void Sequencer::halt(int op, const Fault& fault, ferry_stream stream) {
  const bool listen = device_.capture(stream) == 0;
  run({op, 0, kHalt, 1, stream, listen}, control_call(op, listen, fault));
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
  // As an operation, it fails unless every rank has come to it without halting. That
  // always sticks: the other may have halted since it posted, and be waiting for a recovery.
  const ferry_ticket ticket = issued_ + 1;
  if (!stuck()) require_vacant(ticket);
  try {
    run({FERRY_OP_CHECK, ticket, kSend, 1, stream, true}, control_call(FERRY_OP_CHECK, false));
    retire(ticket);
    position_.pass_check();
    return;
  } catch (const OperationError& error) {
    if (error.status() == FERRY_ERROR_INTERRUPTED && node_.interrupted()()) throw;
  }
  failed_check_ = true;
  const OperationError error = stuck_error("");
  if (report().fault.code == Fault::kLost) throw OperationError(error);
  Verdict verdict;
  try {
    verdict = meet(kNoStep, stream);
  } catch (const Error& failure) {
    throw OperationError(error.status(), text(error.what(), ". Recovery failed: ", failure.what()));
  }
  if (verdict.objection.empty()) throw OperationError(error);
  throw OperationError(
      error.status(),
      text(error.what(), ". The error is still stuck: ", verdict.objection,
           ". Call recover(at=step) on every rank, and resume from the step that ", "it returns"));
}

// A rank that is in check() may attend these meetings too. It raises, and then comes here.
int64_t Sequencer::recover(int64_t step, ferry_stream stream) {
  require(step >= 0, "at is ", step, ", but must be 0 or more");
  require(device_.capture(stream) == 0, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  for (;;) {
    halt(FERRY_OP_CHECK, {Fault::kRecovering, context_.rank, {}}, stream);
    heap_.quarantine(true);
    if (report().fault.code == Fault::kLost) throw stuck_error("");
    if (const int64_t lowest = meet(step, stream).step; lowest != kNoStep) return lowest;
  }
}

// Once all hosts have met, no kernel of the old generation is running anywhere. They start a new
// one unless there is an objection, which all find alike.
Verdict Sequencer::meet(int64_t step, ferry_stream stream) {
  if (captured_.placed) device_.synchronize_all();
  wait_until([&] { return eager_.event->query(); });
  Sequence next{};
  device_.read(&next, &context_.control().state.progress.next, sizeof next);
  const int64_t cause = report().fault.code;
  const bool by_timing = cause == Fault::kLate || cause == Fault::kInterrupted;
  const Attendance own = position_.attendance(next.number, step, by_timing);
  const std::vector<Attendance> everyone = node_.status_pages().meet(meetings_ + 1, own);
  ++meetings_;
  Verdict verdict = Verdict::on(everyone);
  if (verdict.objection.empty()) restart(std::ranges::max(everyone, {}, &Attendance::value).value);
  if (everyone[context_.rank] == own) return verdict;

  // This rank had given up on this meeting once, and the others went by what it said then.
  halt(FERRY_OP_CHECK, {Fault::kRecovering, context_.rank, {}}, stream);
  position_.lose(context_.rank);
  return {text("rank ", context_.rank, " has moved on since its last try")};
}

// The sequence jumps past every epoch that a kernel of the old generation may have left behind.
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
  progress.credit_owed = 0;
  progress.finished = latest;
  progress.generation = ++generation_;
  device_.write(on_device, &progress, sizeof progress);
  device_.zero(state.tickets, sizeof state.tickets);  // Or a graph's receive half could claim one.
  pending_ = {};
  position_ = {};
  failed_check_ = false;
  heap_.quarantine(false);
}

void Sequencer::settle(ferry_stream stream) {
  require(device_.capture(stream) == 0, "the host would have to wait, which a CUDA graph ",
          "cannot capture");
  const std::unique_ptr<Event> event = device_.make_event();
  event->record(stream);
  wait_until([&] { return event->query() && eager_.event->query(); });
  std::atomic_ref(context_.report->abort).store(0);
}

void Sequencer::close() {
  // Replays are on streams that this object never saw.
  if (captured_.placed) device_.synchronize_all();
  halt(0, {Fault::kClosed, context_.rank, {}}, device_.own_stream());
  wait_until([&] { return eager_.event->query(); });
  heap_.close();
  outlive_graphs();
}

// A graph that is replayed now finds this rank halted, and gives zero counts and NaN. What it
// touches must stay mapped for that. The next communicator to close frees it, once the graphs are
// gone.
void Sequencer::outlive_graphs() {
  struct Remains {
    std::vector<std::weak_ptr<void>> graphs;
    std::vector<std::shared_ptr<void>> resources;
  };
  static std::mutex mutex;
  // Never destroyed: at exit, the driver may be gone already.
  static auto* const kept = new std::list<Remains>;  // NOLINT(*-owning-memory)
  std::list<Remains> freed;
  const std::scoped_lock lock(mutex);
  kept->push_back(
      {graphs_,
       {node_.window(context_.rank), node_.heap(context_.rank), node_.report(), eager_.event}});
  if (context_.internode()) {
    std::ranges::copy(node_.network()->segments(), std::back_inserter(kept->back().resources));
  }
  if (tracer_) std::ranges::copy(tracer_->segments(), std::back_inserter(kept->back().resources));
  for (auto it = kept->begin(); it != kept->end();) {
    const auto remains = it++;
    if (std::ranges::all_of(remains->graphs, &std::weak_ptr<void>::expired))
      freed.splice(freed.end(), *kept, remains);
  }
}

}  // namespace ferry
