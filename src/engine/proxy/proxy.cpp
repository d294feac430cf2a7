// The proxy's thread: a handshake with every neighbour, the loop of `serve`, and a disconnection.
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

void blame_unreachable(int rank, const std::string& why) {
  blame_environment(
      "cannot reach rank ", rank, " over the network: ", why,
      ". Check the route between the two, or choose with FERRY_NIC and FERRY_INTERFACE");
}

Proxy::Proxy(const Setup& setup)
    : setup_(setup),
      proxy_memory_(setup_.net.proxy_memory),
      status_page_(StatusPage::of(setup.rank, setup.status_segment)),
      ordered_link_(setup.link, setup.group, setup.rank, setup.neighbours),
      inbox_(setup.net, ordered_link_, setup.status_segment, setup.device, setup.on_gpu,
             setup.masks) {
  thread_ = start_thread([this] { run(); });
}

Proxy::~Proxy() {
  stopping_.store(true);
  setup_.link.wake();
  thread_.join();
}

std::vector<Transport> Proxy::await_neighbours(const Interrupted& interrupted) {
  auto transports = handshake_done_.get_future();
  while (transports.wait_for(20ms) != std::future_status::ready) {
    if (interrupted()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
  }
  return transports.get();
}

// A waker publishes its work and then reads `sleeping_`. `idle_wait` sets `sleeping_` and then
// looks for work. So at least one of the two sees the other's write.
void Proxy::wake() {
  if (sleeping_.load()) setup_.link.wake();
}

void Proxy::run() {
  ::pthread_setname_np(::pthread_self(), "ferry-proxy");
  std::shared_ptr<void> current;
  try {
    if (setup_.on_gpu && setup_.link.traits().gpu_memory_required)
      current = setup_.device.make_current();
    handshake();
  } catch (const std::exception&) {
    // The neighbours that did answer are still served, so that they blame the right rank.
    handshake_done_.set_exception(std::current_exception());
  }
  try {
    serve();
    disconnect();
  } catch (const std::exception& error) {
    log_warning(text("rank ", setup_.rank, " has lost its link: ", error.what()));
    status_page_.lost.add(setup_.rank);
  }
  ended_.store(true);
}

// Only one thread may use the link, so the caller's waits while this one does the work.
void Proxy::call_on_thread(std::function<void()> work) {
  auto task = std::make_unique<std::packaged_task<void()>>(std::move(work));
  std::future<void> done = task->get_future();
  request_.store(task.release());
  setup_.link.wake();
  while (done.wait_for(20ms) != std::future_status::ready) {
    if (ended_.load()) run_request();
  }
  done.get();
}

void Proxy::run_request() {
  if (request_.load() == nullptr) return;
  const std::unique_ptr<std::packaged_task<void()>> task(request_.exchange(nullptr));
  (*task)();
}

void Proxy::unregister_boxes(std::span<std::byte> boxes) {
  call_on_thread([this, boxes] {
    const std::shared_ptr<void> current = setup_.device.make_current();
    inbox_.set_has_boxes(false);
    setup_.link.unregister_memory(boxes);
  });
}

void Proxy::register_boxes(std::span<std::byte> boxes) {
  call_on_thread([this, boxes] {
    const std::shared_ptr<void> current = setup_.device.make_current();
    if (!setup_.link.register_memory(boxes, setup_.on_gpu))
      blame_environment("the link no longer takes GPU memory: ", setup_.link.traits().staging);
    inbox_.set_has_boxes(true);
    greet();
  });
}

void Proxy::greet() {
  const NetMemory& net = setup_.net;
  keys_.resize(ordered_link_.count());
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    const auto bytes = static_cast<size_t>(net.box_bytes * proxy_memory_.buffers);
    const std::vector<std::byte> key = setup_.link.publish(
        ordered_link_.rank_of(neighbour), {net.box(net.inbox, 0, neighbour), bytes});
    keys_[neighbour] = key;  // In place, since a send to a lost neighbour may never end.
    ordered_link_.send(neighbour, {.kind = Message::kHello, .epoch = setup_.on_gpu ? 1U : 0U},
                       keys_[neighbour]);
  }
}

void Proxy::handshake() {
  greet();
  // Every rank has just come through an all-gather, so one that stays silent cannot be reached.
  const double timeout = std::clamp(setup_.timeout, 10.0, 60.0);
  const auto deadline = deadline_after(timeout);
  std::vector<Transport> transports;
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    const int rank = ordered_link_.rank_of(neighbour);
    for (const Inbox::ConnectionState& connection = inbox_.connection(neighbour);
         !connection.welcomed;) {
      if (connection.closed || stopping_.load() || Clock::now() > deadline) {
        const std::string& why = connection.loss_reason;
        blame_unreachable(rank, why.empty() ? text("no answer in ", timeout, " s") : why);
      }
      if (!ordered_link_.progress(inbox_)) setup_.link.sleep(10ms);
    }
    transports.push_back(setup_.link.transport(rank));
  }
  handshake_done_.set_value(std::move(transports));
}

void Proxy::serve() {
  for (auto active = Clock::now(); !stopping_.load();) {
    run_request();
    const uint64_t earlier = commands_ + inbox_.chunks();
    if (!progress()) {
      idle_wait(Clock::now() - active);
    } else if (commands_ + inbox_.chunks() != earlier) {  // Heartbeats do not keep it awake.
      active = Clock::now();
    }
  }
}

// A connection that is closed with data unread may lose that data. So this waits for each
// neighbour's kFarewell, which says that everything has arrived.
void Proxy::disconnect() {
  send_pending();
  broadcast({Message::kBye});
  const double timeout = std::min(setup_.timeout, 10.0);
  auto deadline = deadline_after(timeout);
  for (int neighbour = 0; neighbour < ordered_link_.count() && Clock::now() < deadline;) {
    if (inbox_.connection(neighbour).closed ||
        status_page_.lost.has(ordered_link_.rank_of(neighbour))) {
      ++neighbour;
    } else if (ordered_link_.progress(inbox_)) {
      deadline = deadline_after(timeout);
    } else {
      setup_.link.sleep(10ms);
    }
  }
  ring_doorbells();
}

bool Proxy::progress() {
  const auto begun = Clock::now();
  if (begun >= next_heartbeat_) send_heartbeats();
  const bool sent = send_pending();
  const bool received = ordered_link_.progress(inbox_);
  if (received) setup_.device.wake_ctas(setup_.wait_queue);
  ring_doorbells();
  if (!sent && !received) return false;
  busy_ns_ += std::chrono::nanoseconds(Clock::now() - begun).count();
  return true;
}

// A GPU's kernel cannot wake a thread, so there the proxy polls: without pause while a model is
// running, and then ever more slowly. The network wakes it at once in any case.
void Proxy::idle_wait(Clock::duration idle) {
  const bool polls = !setup_.device.traits().kernels_wake_proxy;
  if (polls && idle < 20ms) return std::this_thread::yield();
  sleeping_.store(true);
  if (!send_pending()) setup_.link.sleep(!polls ? 200'000us : idle < 1s ? 50us : 1000us);
  sleeping_.store(false);
}

// Sends all that the kernels and the host have published, and returns whether there was anything. A
// halt or a barrier must follow every command that came before it, so both are read first and sent
// last.
bool Proxy::send_pending() {
  const uint64_t barrier = status_page_.last_barrier.load();
  const SleepStep step = status_page_.memory.step(sleep_steps_ + 1);
  const bool stepped = step.number() > sleep_steps_;
  // Pairs with the release in kernels/sync/halting.h, which protects `report.fault`.
  const uint64_t halted = acquire(setup_.report.halted);
  halted_ = std::min(halted_, halted);  // A rank that comes back has forgotten its halt.
  const bool new_view = read_masks();
  const bool commanded = take_commands();
  if (new_view) send_masks();
  const bool lost = send_losses();
  const bool any = send_error_texts() || commanded || new_view || lost || halted > halted_ ||
                   barrier > barriers_ || stepped;
  if (halted > halted_) {
    halted_ = halted;
    broadcast({Message::kHalted, 0, 0, halted}, bytes_of(setup_.report.fault));
  }
  while (barriers_ < barrier) {
    const BarrierValue& value = status_page_.barrier_values.at(++barriers_ % 2);
    broadcast({Message::kBarrier, 0, 0, barriers_}, bytes_of(value));
  }
  if (stepped) {
    ++sleep_steps_;
    broadcast({Message::kSleepStep, 0, 0, step.word});
  }
  return any;
}

bool Proxy::read_masks() { return status_page_.masks.read_if_newer(mask_view_, mask_version_); }

void Proxy::send_masks() {
  const Bytes view = bytes_of(mask_view_).first(MaskView::bytes(ordered_link_.count() + 1));
  broadcast({Message::kMasks}, sent_views_.emplace_back(view.begin(), view.end()));
  sent_term_ = mask_view_.records.at(setup_.rank).term();
}

bool Proxy::masked(int neighbour, uint64_t operation) const {
  return setup_.masks != nullptr &&
         operation >= setup_.masks->agreed(ordered_link_.rank_of(neighbour)).from();
}

bool Proxy::send_error_texts() {
  const uint64_t first = error_texts_;
  while (error_texts_ < status_page_.last_error_text.load()) {
    const ErrorText& error_text =
        status_page_.error_texts.at(++error_texts_ % StatusPage::kErrorTexts);
    broadcast({Message::kErrorText, 0, 0, error_texts_}, bytes_of(error_text));
  }
  return error_texts_ > first;
}

// Every rank passes on what it learns, so the news reaches ranks whose relay is the one that died.
bool Proxy::send_losses() {
  const std::vector<int> ranks = status_page_.lost.since(losses_);
  if (ranks.empty()) return false;
  losses_ += ranks.size();
  // With masks there is no relay, and a rank that is cut off must not spread its losses.
  for (const int rank : setup_.masks == nullptr ? ranks : std::vector<int>{})
    broadcast({Message::kLost, 0, 0, static_cast<uint64_t>(rank)});
  report_losses(status_page_, setup_.report);
  setup_.device.wake_ctas(setup_.wait_queue);
  return true;
}

// A neighbour that has gone silent gets only every 64th heartbeat, so that few pile up for it.
void Proxy::send_heartbeats() {
  next_heartbeat_ = Clock::now() + 250ms;
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    const double silence = StatusPage::of(ordered_link_.rank_of(neighbour), setup_.status_segment)
                               .seconds_of_silence();
    if (silence < 2 || heartbeats_ % 64 == 0) {
      ordered_link_.send(neighbour, {Message::kHeartbeat, 0, 0, status_page_.last_call.load()});
    }
  }
  ++heartbeats_;
}

// The acquire of a command's number pairs with the kernel's release in NetHandle::queue, in
// kernels/sync/net_handle.h. It protects the command, and the post or the chunk that it sends.
bool Proxy::take_commands() {
  const uint64_t first = commands_;
  for (; acquire(proxy_memory_.command(commands_ + 1).number) == commands_ + 1; ++commands_) {
    const ProxyCommand command = proxy_memory_.command(commands_ + 1);
    const Message& message = command.message;
    // The neighbours must hear that this rank is back before they get its first post.
    while (command.term > sent_term_) {
      read_masks();
      if (mask_view_.records.at(setup_.rank).term() >= command.term) send_masks();
    }
    if (message.kind == Message::kPost) {
      send_error_texts();  // The header may name an error text.
      for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
        if (masked(neighbour, message.epoch)) continue;
        send_box(neighbour, message, 0,
                 proxy_memory_.net_mailbox(message.buffer, neighbour).post_bytes);
      }
      if (command.doorbell >= 0) pending_doorbells_.push_back({command, Clock::now()});
    } else if (message.kind == Message::kCredit) {
      broadcast(message);
    } else if (message.kind == Message::kDrained) {
      ordered_link_.send(command.neighbour, message);
    } else {
      send_box(command.neighbour, message, message.offset, command.bytes);
      ++chunks_sent_;
    }
  }
  return commands_ > first;
}

void Proxy::send_box(int neighbour, const Message& message, int64_t offset, int64_t bytes) {
  const NetMemory& net = setup_.net;
  const std::byte* from = net.box(net.outbox, message.buffer, neighbour) + offset;
  ordered_link_.send_to_box(neighbour, message, {from, static_cast<size_t>(bytes)},
                            message.buffer * net.box_bytes + offset);
}

void Proxy::broadcast(const Message& message, Bytes payload) {
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    ordered_link_.send(neighbour, message, payload);
  }
}

// Ringing a doorbell releases the stream that Device::wait_for_zero holds. The store protects no
// data: a doorbell only saves an SM from waiting, and the kernel behind it acquires every epoch
// itself.
void Proxy::ring_doorbells() {
  std::erase_if(pending_doorbells_, [&](const PendingDoorbell& pending) {
    if (!should_ring(pending.post)) return false;
    std::atomic_ref(proxy_memory_.doorbells().silent[pending.post.doorbell]).store(0);
    if (recording_delays_.load()) record_delay(pending);
    return true;
  });
}

void Proxy::record_delay(const PendingDoorbell& pending) {
  constexpr size_t kMaxDelays = 4096;  // In case the trace's disk stalls.
  const Message& post = pending.post.message;
  Delay delay{post.epoch, {}};
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    const bool posted =
        acquire(proxy_memory_.net_mailbox(post.buffer, neighbour).posted) >= post.epoch;
    const auto until =
        posted ? inbox_.connection(neighbour).posted_at.at(post.buffer) : Clock::now();
    if (until <= pending.since) continue;
    delay.late.emplace_back(ordered_link_.rank_of(neighbour),
                            std::chrono::nanoseconds(until - pending.since).count());
  }
  const std::scoped_lock lock(delays_mutex_);
  if (!delay.late.empty() && delays_.size() < kMaxDelays) delays_.push_back(std::move(delay));
}

std::vector<Proxy::Delay> Proxy::take_delays() {
  const std::scoped_lock lock(delays_mutex_);
  return std::exchange(delays_, {});
}

// Whether every neighbour has posted, or there is no point in waiting for those that have not.
bool Proxy::should_ring(const ProxyCommand& post) const {
  if (stopping_.load() || halted_ >= post.generation) return true;
  bool all = true;
  for (int neighbour = 0; neighbour < ordered_link_.count(); ++neighbour) {
    if (acquire(proxy_memory_.net_mailbox(post.message.buffer, neighbour).posted) >=
        post.message.epoch)
      continue;
    if (masked(neighbour, post.message.epoch)) continue;
    if (acquire(proxy_memory_.halt_notice(neighbour).halted) >= post.generation) return true;
    all = false;
  }
  return all;
}

}  // namespace ferry
