// What the hosts of a group tell each other: the text of errors, and that they have met.
#pragma once

#include <atomic>
#include <functional>

#include "engine/card.h"

namespace ferry {

// Returns true to end a wait.
using Interrupted = std::function<bool()>;

// One rank's news, in host memory that is all zeros at first. A rank writes its own, and its relays
// keep copies that their peers read.
struct Bulletin {
  static constexpr int kNotes = 2 * kMaxInFlight;
  enum Absence : uint64_t { kPresent, kClosed, kUnreachable };

  std::atomic<uint64_t> meeting;  // Releases values[meeting % 2].
  std::atomic<Absence> absence;
  std::array<uint64_t, 2> values;
  std::atomic<uint64_t> last_note;  // Releases that note, and those before it.
  std::array<Note, kNotes> notes;

  void add_note(uint64_t number, const Note& note);
  void attend(uint64_t number, uint64_t value);

  // Every rank has a page, with room for a bulletin of each rank.
  static int64_t page_bytes(int ranks);
  static Bulletin& of(int rank, const Segment& page) {
    return reinterpret_cast<Bulletin*>(page.data())[rank];
  }
};

// Reads and writes the group's bulletins for one rank.
class Bulletins {
 public:
  struct Copy {
    Bulletin* bulletin;
    int keeper;  // The rank whose page it is on.
  };

  Bulletins() = default;
  // `published` is called after each change to this rank's own.
  Bulletins(int rank, std::vector<Copy> by_rank, double timeout, Interrupted interrupted,
            std::function<void()> published);

  // Leaves an error where the other hosts can read it, and returns the number to ask for.
  int64_t write_note(const Error& error);
  [[nodiscard]] Error read_note(int64_t rank, int64_t number) const;

  // A barrier of the hosts, which gathers a value from each. Meetings are numbered from 1, and a
  // rank that gave up waiting may come to the same one again.
  std::vector<uint64_t> meet(uint64_t meeting, uint64_t value);

 private:
  void require_present(int rank, uint64_t meeting) const;

  int rank_ = 0;
  std::vector<Copy> copies_;
  double timeout_ = 0;
  Interrupted interrupted_;
  std::function<void()> published_;
};

}  // namespace ferry
