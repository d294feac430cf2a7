// How the hosts agree on which ranks are masked. It needs no store and no leader.
//
// Each host publishes a MaskView in its status page, and reads everyone else's.
//
//   accuse    A host raises its record of a rank that its caller masks, or that its kernels are
//             waiting for and that has ended or is late. The others adopt the accusation, unless
//             they have accused its author.
//   agree     A host lets its kernels pass over the accused once a majority has adopted that. Ranks
//             that have ended, left or been masked do not count, and the lowest rank breaks a tie.
//             Two majorities share a rank, which has then accused both sides, so two groups never
//             go on.
//   leave     A host that finds itself accused, or finds no majority in time, is left out.
//   welcome   Unmasking raises a rank's term, and is never adopted: each caller does it for itself.
//             A host that has missed the accusation takes the higher term as one.
//   return    A rank that is left out copies the others' records, and takes their sequence number,
//             once all of them have welcomed it before the same operation.
//
// Hosts need not agree on the operation from which a rank is masked. Each rank lays out the rows
// that it receives by itself, and a masked rank's own results are void.
#pragma once

#include <mutex>
#include <optional>

#include "engine/group/status_page.h"

namespace ferry {

// Any thread may call these members.
class Masks {
 public:
  struct Setup {
    int rank;
    int ranks;
    double timeout;
    const StatusPages& pages;
    MaskReport& report;
    Interrupted interrupted;
    std::function<void()> on_change;  // Wakes the kernels and the proxy.
  };
  explicit Masks(Setup setup);

  // Reads the other hosts' views and the kernels' report, and acts on them.
  void step();

  [[nodiscard]] bool left_out() const;
  // The rank's record if the group has agreed to mask it, and otherwise 0.
  [[nodiscard]] MaskRecord agreed(int rank) const;
  // Equal on ranks that have the same ranks masked.
  [[nodiscard]] uint64_t digest() const;
  [[nodiscard]] bool ended(int rank) const;

  void accuse(int rank, uint64_t from);
  // Waits until every accusation is agreed, or this rank is left out.
  void await_agreement();
  // Gives a masked rank a moment to find that out, so that its caller can ask to return at once.
  void await_leaving(int rank);
  // This rank's kernels must be idle, and must have barred these ranks.
  void welcome(std::span<const int> ranks, const ResumePoint& at);

  struct Welcome {
    ResumePoint at;
    uint64_t term;
  };
  // For a rank that is left out. Gives nothing if the others do not all welcome it in time.
  // Otherwise the caller moves its device to that point, and then calls `rejoin`.
  std::optional<Welcome> await_welcome();
  void rejoin();

  // For the proxy. `deliver` runs unless a post of the rank is to be ignored. That cannot change
  // meanwhile, so once a kernel has seen a mask, the rank's epochs are final.
  void filter_post(int rank, uint64_t operation, const std::function<void()>& deliver) const;

 private:
  // For how long the kernels have been waiting for a rank.
  struct Wait {
    uint64_t operation = 0;
    bool excused = false;  // The rank is itself waiting for another.
    Clock::time_point since;
  };

  void read_views();
  [[nodiscard]] bool gone(int rank) const;
  [[nodiscard]] bool current(int rank) const;
  [[nodiscard]] bool accused_by_others() const;
  void adopt_accusations();
  void accuse_awaited();
  void restart_clocks();
  void raise(int rank, MaskRecord record);
  [[nodiscard]] bool has_majority() const;
  void agree();
  void leave();
  [[nodiscard]] bool follow_welcome();
  void publish();
  bool poll(double seconds, const std::function<bool()>& done);

  Setup setup_;
  mutable std::mutex mutex_;
  MaskView own_;
  MaskView published_;
  uint64_t term_ = 0;  // The last in which this rank was a member.
  std::vector<MaskView> views_;
  std::vector<uint64_t> versions_;
  std::vector<Wait> waits_;
  double patience_;  // In seconds.
  Clock::time_point stepped_at_;
  Clock::time_point accused_at_;  // When a record last rose.
};

}  // namespace ferry
