// What the hosts of a group tell each other through shared host memory, with no help from the
// device: the text of errors, their arrival at barriers, and who is alive.
#pragma once

#include <pthread.h>

#include <atomic>
#include <functional>

#include "engine/group/mask_view.h"
#include "engine/group/memory_status.h"
#include "engine/group/rank_info.h"

namespace ferry {

// Returns true to end a wait.
using Interrupted = std::function<bool()>;

// The ranks that have died or cannot be reached, in the order in which that became known. It only
// grows. Any thread may add to it.
class LostRanks {
 public:
  // Returns false if the rank was in the list already.
  bool add(int rank);
  [[nodiscard]] bool has(int rank) const { return known_.at(rank).load(); }
  // The list, without its first `count` entries.
  [[nodiscard]] std::vector<int> since(size_t count) const;

 private:
  std::array<std::atomic<bool>, kMaxRanks> known_;
  std::atomic<int> count_;
  // An entry is a rank plus one, or 0 until it is written.
  std::array<std::atomic<int16_t>, kMaxRanks> ranks_;
};

// What a rank brings to a barrier of the hosts.
struct BarrierValue {
  // In the bootstrap, how many peers the rank could not map. In a recovery, its sequence number.
  uint64_t value;
  // The other fields are for a recovery, and come from CallTracker::barrier_value.
  uint64_t stopped_at = 0;  // The caller's position in the order of operations.
  uint64_t calls = 0;       // Equal on ranks that have made as many calls.
  int64_t step = -1;        // The caller's own number for where it is, if it gave one.
  uint64_t masks = 0;       // Masks::digest, since a barrier gives no value of a masked rank.

  bool operator==(const BarrierValue&) const = default;
};

// One rank's status, in host memory that is all zeros at first. A rank writes its own page. On each
// other node, its relay keeps a copy for that node's ranks to read.
struct StatusPage {
  static constexpr int kErrorTexts = 2 * kMaxInFlight;

  // The last barrier that the rank has reached. Its value is barrier_values[last_barrier % 2].
  std::atomic<uint64_t> last_barrier;
  std::atomic<bool> closed;
  std::atomic<bool> died;  // Its process has ended for certain, and is not merely out of reach.
  std::array<BarrierValue, 2> barrier_values;
  // The number of the latest error text. Text n is error_texts[n % kErrorTexts].
  std::atomic<uint64_t> last_error_text;
  std::array<ErrorText, kErrorTexts> error_texts;
  std::atomic<uint64_t> last_call;      // The call's number x kOps + its FERRY_OP_*.
  std::atomic<int64_t> last_heartbeat;  // When the rank last showed life, by this machine's Clock.
  SharedMaskView masks;
  MemoryStatus memory;
  // The last two fields are used only in a rank's own page, and not in a relay's copy.
  pthread_mutex_t alive_mutex;  // The rank's Watchdog holds this robust mutex.
  LostRanks lost;

  static constexpr int kOps = 8;
  void heartbeat() { last_heartbeat.store(Clock::now().time_since_epoch().count()); }
  [[nodiscard]] double seconds_of_silence() const;

  void add_error_text(uint64_t number, const ErrorText& error_text);
  void arrive(uint64_t number, const BarrierValue& value);

  // Every rank has a status segment, with room for a page of each rank of the group.
  static int64_t segment_bytes(int ranks);
  static StatusPage& of(int rank, const Segment& status_segment) {
    return reinterpret_cast<StatusPage*>(status_segment.data())[rank];
  }
};

// Tells the kernels of the first loss that `own` knows of, and returns whether there is one.
bool report_losses(const StatusPage& own, Report& report);

// One rank's view of the whole group's status pages. It writes its own, and reads the others'.
class StatusPages {
 public:
  struct Copy {
    StatusPage* status_page;
    int relay;  // The rank of this node whose status segment holds the page.
  };

  StatusPages() = default;
  // `on_change` is called after each change to this rank's own page, so that the proxy forwards it.
  StatusPages(int rank, std::vector<Copy> by_rank, double timeout, Interrupted interrupted,
              std::function<void()> on_change);

  // Leaves an error where the other hosts can read it, and returns the number to ask for.
  int64_t write_error_text(const Error& error);
  [[nodiscard]] Error read_error_text(int64_t rank, int64_t number) const;

  [[nodiscard]] const StatusPage& of(int64_t rank) const { return *copies_.at(rank).status_page; }
  [[nodiscard]] StatusPage& own() const { return *copies_.at(rank_).status_page; }
  // Returns a rank whose heartbeat has stopped, or -1. The search starts at `suspect`.
  [[nodiscard]] int find_silent(int suspect) const;
  void record_call(uint64_t number, int op) {
    copies_[rank_].status_page->last_call.store(number * StatusPage::kOps + op,
                                                std::memory_order_relaxed);
  }

  // A barrier of the hosts, which gathers a value from each. Barriers are numbered from 1, and a
  // rank that gave up waiting may enter the same one again. A rank that is `masked` need not come,
  // and counts as having brought this rank's value.
  using Masked = std::function<bool(int rank)>;
  std::vector<BarrierValue> barrier(
      uint64_t number, const BarrierValue& value,
      const Masked& masked = [](int /*rank*/) { return false; });

 private:
  void require_present(int rank, uint64_t number, const Masked& masked) const;

  int rank_ = 0;
  std::vector<Copy> copies_;
  double timeout_ = 0;
  Interrupted interrupted_;
  std::function<void()> on_change_;
};

}  // namespace ferry
