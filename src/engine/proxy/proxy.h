// The thread that drives a rank's link. It carries out the kernels' commands, forwards the host's
// status to the neighbours, and rings the doorbells on which streams wait. It blocks only when it
// has no work, and launches nothing on the GPU.
#pragma once

#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "engine/proxy/inbox.h"

namespace ferry {

// Throws the error of a neighbour that does not answer at start.
[[noreturn]] void blame_unreachable(int rank, const std::string& why);

class Proxy {
 public:
  struct Setup {
    Link& link;
    Device& device;
    NetMemory net;
    bool on_gpu;  // The inbox and the outbox are in GPU memory.
    Nonce group;
    int rank;
    std::vector<int> neighbours;
    const Segment& status_segment;
    Report& report;
    std::byte* wait_queue;  // The argument of Device::wake_ctas.
    double timeout;
    Masks* masks = nullptr;
  };

  // How long after this rank's post each later neighbour's came. The stream waits for those posts
  // behind a doorbell, where no kernel is running to measure the wait.
  struct Delay {
    uint64_t sequence;
    std::vector<std::pair<int, int64_t>> late;  // A rank, and nanoseconds.
  };

  // The link must be connected to the neighbours. Nobody else may drive it while the proxy lives.
  explicit Proxy(const Setup& setup);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  // Waits until the neighbours have all that this rank sent, for as long as they respond.
  ~Proxy();

  // Waits until every neighbour has answered, and gives the transport to each.
  std::vector<Transport> await_neighbours(const Interrupted& interrupted);
  // Any thread may call this, once it has written a command, the report or the status page.
  void wake();
  // Around a sleep, these take the inbox and the outbox from the link, and give them back. The
  // neighbours get new keys, ahead of whatever this rank tells them next.
  void unregister_boxes(std::span<std::byte> boxes);
  void register_boxes(std::span<std::byte> boxes);
  // These two are for the trace. Any thread may call them.
  void start_recording_delays() { recording_delays_.store(true); }
  std::vector<Delay> take_delays();

  [[nodiscard]] const OrderedLink& ordered_link() const { return ordered_link_; }
  [[nodiscard]] int64_t chunks_sent() const { return chunks_sent_; }
  [[nodiscard]] int64_t chunks_received() const { return inbox_.chunks(); }
  [[nodiscard]] double busy_seconds() const { return static_cast<double>(busy_ns_) * 1e-9; }

 private:
  struct PendingDoorbell {
    ProxyCommand post;
    Clock::time_point since;
  };

  void run();
  void greet();
  void handshake();
  void call_on_thread(std::function<void()> work);
  void run_request();
  void serve();
  void disconnect();
  bool progress();
  void idle_wait(Clock::duration idle);
  bool send_pending();
  bool send_error_texts();
  bool send_losses();
  bool read_masks();
  void send_masks();
  [[nodiscard]] bool masked(int neighbour, uint64_t operation) const;
  void send_heartbeats();
  bool take_commands();
  void send_box(int neighbour, const Message& message, int64_t offset, int64_t bytes);
  void broadcast(const Message& message, Bytes payload = {});
  void ring_doorbells();
  [[nodiscard]] bool should_ring(const ProxyCommand& post) const;
  void record_delay(const PendingDoorbell& pending);

  Setup setup_;
  const ProxyMemory& proxy_memory_;
  StatusPage& status_page_;
  OrderedLink ordered_link_;
  Inbox inbox_;
  std::vector<std::vector<std::byte>> keys_;  // The link may still be reading a greeting's payload.
  Clock::time_point next_heartbeat_;
  uint64_t heartbeats_ = 0;
  // These say how far the commands, losses, error texts, barriers and halts have been sent.
  uint64_t commands_ = 0;
  size_t losses_ = 0;
  uint64_t error_texts_ = 0;
  uint64_t barriers_ = 0;
  uint64_t sleep_steps_ = 0;
  uint64_t halted_ = 0;
  // This rank's views, which change a few times for each mask. The link may still be reading any.
  std::list<std::vector<std::byte>> sent_views_;
  MaskView mask_view_;
  uint64_t mask_version_ = 0;
  uint64_t sent_term_ = 0;
  // This rank's posts whose streams may be waiting for the neighbours' posts.
  std::vector<PendingDoorbell> pending_doorbells_;
  std::atomic<bool> recording_delays_;
  std::mutex delays_mutex_;
  std::vector<Delay> delays_;
  std::promise<std::vector<Transport>> handshake_done_;
  std::atomic<int64_t> chunks_sent_;
  std::atomic<int64_t> busy_ns_;
  std::atomic<bool> sleeping_;
  std::atomic<bool> stopping_;
  std::atomic<bool> ended_;  // The thread will not touch the link again.
  std::atomic<std::packaged_task<void()>*> request_;
  std::thread thread_;
};

}  // namespace ferry
