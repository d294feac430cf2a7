#include "engine/proxy/proxy.h"

#include <pthread.h>

#include <algorithm>

#include "core/thread.h"

namespace ferry {
namespace {

using std::literals::operator""us;
using std::literals::operator""ms;
using std::literals::operator""s;

uint64_t acquire(uint64_t& word) { return std::atomic_ref(word).load(); }

template <class T>
Bytes bytes_of(const T& object) {
  return std::as_bytes(std::span(&object, 1));
}

}  // namespace

Proxy::Proxy(const Setup& setup)
    : setup_(setup),
      board_(setup_.reach.board),
      bulletin_(Bulletin::of(setup.rank, setup.page)),
      channels_(setup.link, setup.group, setup.rank, setup.neighbours),
      inbox_(setup.reach, channels_, setup.page, setup.device, setup.on_gpu) {
  thread_ = start_thread([this] { run(); });
}

Proxy::~Proxy() {
  stopping_.store(true);
  setup_.link.wake();
  thread_.join();
}

std::vector<Transport> Proxy::await_neighbours(const Interrupted& interrupted) {
  auto transports = greeted_.get_future();
  while (transports.wait_for(20ms) != std::future_status::ready) {
    if (interrupted()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
  }
  return transports.get();
}

// A nudger stores its news and then reads `sleeping_`, and `rest` does the opposite.
void Proxy::nudge() {
  if (sleeping_.load()) setup_.link.wake();
}

void Proxy::run() {
  ::pthread_setname_np(::pthread_self(), "ferry-proxy");
  std::shared_ptr<void> current;
  try {
    current = setup_.device.make_current();
    greet();
  } catch (const std::exception&) {
    // The neighbours that did answer are still served, so that they blame the right rank.
    greeted_.set_exception(std::current_exception());
  }
  try {
    serve();
    leave();
  } catch (const std::exception& error) {
    log_warning(text("rank ", setup_.rank, " has lost its link: ", error.what()));
    bulletin_.lost.add(setup_.rank);
  }
}

void Proxy::greet() {
  broadcast({.kind = Message::kHello, .epoch = setup_.on_gpu ? 1U : 0U});
  // Every rank has just come through an all-gather, so one that stays silent cannot be reached.
  const double patience = std::clamp(setup_.timeout, 10.0, 60.0);
  const auto deadline = after(patience);
  std::vector<Transport> transports;
  for (int neighbour = 0; neighbour < channels_.count(); ++neighbour) {
    const int rank = channels_.rank_of(neighbour);
    for (const Inbox::Standing& standing = inbox_.standing(neighbour); !standing.welcomed;) {
      if (standing.over || stopping_.load() || Clock::now() > deadline) {
        blame_environment(
            "cannot reach rank ", rank, " over the network: ",
            standing.trouble.empty() ? text("no answer in ", patience, " s") : standing.trouble,
            ". Check the route between the two, or choose with FERRY_NIC and FERRY_INTERFACE");
      }
      if (!channels_.progress(inbox_)) setup_.link.sleep(10ms);
    }
    transports.push_back(setup_.link.transport(rank));
  }
  greeted_.set_value(std::move(transports));
}

void Proxy::serve() {
  for (auto active = Clock::now(); !stopping_.load();) {
    const uint64_t earlier = orders_ + inbox_.chunks();
    if (!step()) {
      rest(Clock::now() - active);
    } else if (orders_ + inbox_.chunks() != earlier) {  // Pulses do not keep it awake.
      active = Clock::now();
    }
  }
}

// A connection that is closed with data unread may lose it. A farewell says that all has arrived.
void Proxy::leave() {
  send_news();
  broadcast({Message::kBye});
  const double patience = std::min(setup_.timeout, 10.0);
  auto deadline = after(patience);
  for (int neighbour = 0; neighbour < channels_.count() && Clock::now() < deadline;) {
    if (inbox_.standing(neighbour).over || bulletin_.lost.has(channels_.rank_of(neighbour))) {
      ++neighbour;
    } else if (channels_.progress(inbox_)) {
      deadline = after(patience);
    } else {
      setup_.link.sleep(10ms);
    }
  }
  ring_doorbells();
}

bool Proxy::step() {
  const auto begun = Clock::now();
  if (begun >= next_pulse_) send_pulses();
  const bool sent = send_news();
  const bool received = channels_.progress(inbox_);
  if (received) setup_.device.ring(setup_.bell);
  ring_doorbells();
  if (!sent && !received) return false;
  busy_ns_ += std::chrono::nanoseconds(Clock::now() - begun).count();
  return true;
}

// A kernel cannot wake a thread, so on a GPU this polls: without pause while a model is running,
// and then ever more lazily. The network wakes it at once in any case.
void Proxy::rest(Clock::duration idle) {
  const bool polls = setup_.device.traits().index >= 0;
  if (polls && idle < 20ms) return std::this_thread::yield();
  sleeping_.store(true);
  if (!send_news()) setup_.link.sleep(!polls ? 200'000us : idle < 1s ? 50us : 1000us);
  sleeping_.store(false);
}

// A halt and a meeting must follow every order before them, so they are read first and sent last.
bool Proxy::send_news() {
  const uint64_t meeting = bulletin_.meeting.load();
  const uint64_t halted = acquire(setup_.report.halted);
  const bool ordered = take_orders();
  const bool lost = send_losses();
  const bool any = send_notes() || ordered || lost || halted > halted_ || meeting > meeting_;
  if (halted > halted_) {
    halted_ = halted;
    broadcast({Message::kHalted, 0, 0, halted}, bytes_of(setup_.report.fault));
  }
  while (meeting_ < meeting) {
    const Attendance& value = bulletin_.values.at(++meeting_ % 2);
    broadcast({Message::kMeeting, 0, 0, meeting_}, bytes_of(value));
  }
  return any;
}

bool Proxy::send_notes() {
  const uint64_t first = notes_;
  while (notes_ < bulletin_.last_note.load()) {
    const Note& note = bulletin_.notes.at(++notes_ % Bulletin::kNotes);
    broadcast({Message::kNote, 0, 0, notes_}, bytes_of(note));
  }
  return notes_ > first;
}

// Every rank passes on what it learns, so the news reaches ranks whose relay is the one that died.
bool Proxy::send_losses() {
  const std::vector<int> ranks = bulletin_.lost.since(losses_);
  if (ranks.empty()) return false;
  losses_ += ranks.size();
  for (const int rank : ranks) broadcast({Message::kLost, 0, 0, static_cast<uint64_t>(rank)});
  report_losses(bulletin_, setup_.report);
  setup_.device.ring(setup_.bell);
  return true;
}

// Few pile up for a neighbour that has stopped.
void Proxy::send_pulses() {
  next_pulse_ = Clock::now() + 250ms;
  for (int neighbour = 0; neighbour < channels_.count(); ++neighbour) {
    const double silence =
        Bulletin::of(channels_.rank_of(neighbour), setup_.page).seconds_of_silence();
    if (silence < 2 || pulses_ % 64 == 0) {
      channels_.send(neighbour, {Message::kPulse, 0, 0, bulletin_.last_call.load()});
    }
  }
  ++pulses_;
}

bool Proxy::take_orders() {
  const uint64_t first = orders_;
  for (; acquire(board_.order(orders_ + 1).number) == orders_ + 1; ++orders_) {
    const Order order = board_.order(orders_ + 1);
    const Message& message = order.message;
    const Reach& reach = setup_.reach;
    if (message.kind == Message::kPost) {
      send_notes();  // The header may name one.
      broadcast(message,
                bytes_of(board_.hole(message.slot, reach.self()).manifest).first(order.bytes));
      if (order.doorbell >= 0) vigils_.push_back({order, Clock::now()});
    } else if (message.kind == Message::kCredit) {
      broadcast(message);
    } else {
      const std::byte* ring = reach.ring(reach.outbox, message.slot, order.neighbour);
      channels_.send(order.neighbour, message,
                     {ring + message.offset, static_cast<size_t>(order.bytes)});
      if (message.kind == Message::kChunk) ++chunks_sent_;
    }
  }
  return orders_ > first;
}

void Proxy::broadcast(const Message& message, Bytes payload) {
  for (int neighbour = 0; neighbour < channels_.count(); ++neighbour) {
    channels_.send(neighbour, message, payload);
  }
}

// A doorbell only saves an SM from waiting. The kernel behind it checks every epoch for itself.
void Proxy::ring_doorbells() {
  std::erase_if(vigils_, [&](const Vigil& vigil) {
    if (!worth_waking(vigil.post)) return false;
    std::atomic_ref(board_.doorbells().silent[vigil.post.doorbell]).store(0);
    if (keeps_delays_.load()) note_delay(vigil);
    return true;
  });
}

void Proxy::note_delay(const Vigil& vigil) {
  constexpr size_t kMostDelays = 4096;  // In case the trace's disk stalls.
  const Message& post = vigil.post.message;
  Delay delay{post.epoch, {}};
  for (int neighbour = 0; neighbour < channels_.count(); ++neighbour) {
    const bool here = acquire(board_.hole(post.slot, neighbour).posted) >= post.epoch;
    const auto until = here ? inbox_.standing(neighbour).posted_at.at(post.slot) : Clock::now();
    if (until <= vigil.since) continue;
    delay.late.emplace_back(channels_.rank_of(neighbour),
                            std::chrono::nanoseconds(until - vigil.since).count());
  }
  const std::scoped_lock lock(delays_mutex_);
  if (!delay.late.empty() && delays_.size() < kMostDelays) delays_.push_back(std::move(delay));
}

std::vector<Proxy::Delay> Proxy::take_delays() {
  const std::scoped_lock lock(delays_mutex_);
  return std::exchange(delays_, {});
}

bool Proxy::worth_waking(const Order& post) const {
  if (stopping_.load() || halted_ >= post.generation) return true;
  bool all = true;
  for (int neighbour = 0; neighbour < channels_.count(); ++neighbour) {
    if (acquire(board_.hole(post.message.slot, neighbour).posted) >= post.message.epoch) continue;
    if (acquire(board_.notice(neighbour).halted) >= post.generation) return true;
    all = false;
  }
  return all;
}

}  // namespace ferry
