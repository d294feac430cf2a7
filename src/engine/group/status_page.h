// What the hosts of a group tell each other: the text of errors, that they have met, and who lives.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>

#include "engine/group/rank_info.h"

namespace ferry {

// Returns true to end a wait.
using Interrupted = std::function<bool()>;

// The ranks that have died or cannot be reached, in the order in which that became known. It only
// grows. Any thread may add to it.
class LostRanks {
 public:
  // False if it was known.
  bool add(int rank);
  [[nodiscard]] bool has(int rank) const { return known_.at(rank).load(); }
  // All but the first so many.
  [[nodiscard]] std::vector<int> since(size_t count) const;

 private:
  std::array<std::atomic<bool>, kMaxRanks> known_;
  std::atomic<int> count_;
  std::array<std::atomic<int16_t>, kMaxRanks> ranks_;  // Each plus one, or 0 until it is written.
};

// What a rank brings to a meeting of the hosts.
struct BarrierValue {
  uint64_t value;
  // For a recovery: see Position.
  uint64_t stopped_at = 0;
  uint64_t calls = 0;
  int64_t step = -1;  // The caller's own number for where it is, if it gave one.

  bool operator==(const BarrierValue&) const = default;
};

// One rank's news, in host memory that is all zeros at first. A rank writes its own, and its relays
// keep copies that their peers read.
struct StatusPage {
  static constexpr int kErrorTexts = 2 * kMaxInFlight;

  std::atomic<uint64_t> last_barrier;  // Releases values[meeting % 2].
  std::atomic<bool> closed;
  std::array<BarrierValue, 2> barrier_values;
  std::atomic<uint64_t> last_error_text;  // Releases that note, and those before it.
  std::array<ErrorText, kErrorTexts> error_texts;
  std::atomic<uint64_t> last_call;      // Its number x kOps + its FERRY_OP_*.
  std::atomic<int64_t> last_heartbeat;  // By this machine's Clock.
  // These two are not copied.
  pthread_mutex_t alive_mutex;  // Its Watch holds this.
  LostRanks lost;

  static constexpr int kOps = 8;
  void heartbeat() { last_heartbeat.store(Clock::now().time_since_epoch().count()); }
  [[nodiscard]] double seconds_of_silence() const;

  void add_error_text(uint64_t number, const ErrorText& error_text);
  void arrive(uint64_t number, const BarrierValue& value);

  // Every rank has a page, with room for a status page of each rank.
  static int64_t segment_bytes(int ranks);
  static StatusPage& of(int rank, const Segment& status_segment) {
    return reinterpret_cast<StatusPage*>(status_segment.data())[rank];
  }
};

// Tells the kernels of the first loss that `own` knows of, and returns whether there is one.
bool report_losses(const StatusPage& own, Report& report);

// Reads and writes the group's bulletins for one rank.
class StatusPages {
 public:
  struct Copy {
    StatusPage* status_page;
    int relay;  // The rank whose page it is on.
  };

  StatusPages() = default;
  // `published` is called after each change to this rank's own.
  StatusPages(int rank, std::vector<Copy> by_rank, double timeout, Interrupted interrupted,
              std::function<void()> on_change);

  // Leaves an error where the other hosts can read it, and returns the number to ask for.
  int64_t write_error_text(const Error& error);
  [[nodiscard]] Error read_error_text(int64_t rank, int64_t number) const;

  [[nodiscard]] const StatusPage& of(int64_t rank) const { return *copies_.at(rank).status_page; }
  // A rank that gives no sign of life, or -1. It is `suspect` if that is one.
  [[nodiscard]] int find_silent(int suspect) const;
  void record_call(uint64_t number, int op) {
    copies_[rank_].status_page->last_call.store(number * StatusPage::kOps + op,
                                                std::memory_order_relaxed);
  }

  // A barrier of the hosts, which gathers a value from each. Meetings are numbered from 1, and a
  // rank that gave up waiting may come to the same one again.
  std::vector<BarrierValue> barrier(uint64_t number, const BarrierValue& value);

 private:
  void require_present(int rank, uint64_t number) const;

  int rank_ = 0;
  std::vector<Copy> copies_;
  double timeout_ = 0;
  Interrupted interrupted_;
  std::function<void()> on_change_;
};

}  // namespace ferry
