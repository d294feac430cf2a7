#include "engine/group/masks.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <thread>
#include <utility>

namespace ferry {
namespace {

double seconds_since(Clock::time_point then) {
  return std::chrono::duration<double>(Clock::now() - then).count();
}

// These pair with the kernels' accesses in kernels/sync/masking.h.
uint64_t load(uint64_t& word) { return std::atomic_ref(word).load(); }
void store(uint64_t& word, uint64_t value) { std::atomic_ref(word).store(value); }

}  // namespace

Masks::Masks(Setup setup)
    : setup_(std::move(setup)),
      views_(setup_.ranks),
      versions_(setup_.ranks),
      waits_(setup_.ranks),
      patience_(1e-9 *
                static_cast<double>(patience_ns(static_cast<uint64_t>(setup_.timeout * 1e9)))) {}

void Masks::step() {
  const std::scoped_lock lock(mutex_);
  read_views();
  // If this process has been stopped, it is not the others who are late.
  if (seconds_since(std::exchange(stepped_at_, Clock::now())) > 0.5) restart_clocks();
  if (own_.standing != MaskView::kMember) return;
  if (accused_by_others()) {
    leave();
  } else {
    adopt_accusations();
    accuse_awaited();
    if (own_.disputed != 0 && has_majority()) agree();
    if (own_.disputed != 0 && seconds_since(accused_at_) > patience_) leave();
  }
  publish();
}

bool Masks::left_out() const { return load(setup_.report.left_out) != 0; }

MaskRecord Masks::agreed(int rank) const { return {load(setup_.report.masked[rank])}; }

uint64_t Masks::digest() const {
  uint64_t digest = 0;
  for (int rank = 0; rank < setup_.ranks; ++rank) {
    if (agreed(rank).masked()) digest = digest * 1'000'003 + rank + 1;
  }
  return digest;
}

bool Masks::ended(int rank) const {
  return setup_.pages.of(rank).closed.load() || setup_.pages.of(rank).died.load();
}

void Masks::read_views() {
  for (int rank = 0; rank < setup_.ranks; ++rank) {
    if (rank == setup_.rank) continue;
    setup_.pages.of(rank).masks.read_if_newer(views_[rank], versions_[rank]);
    if (ended(rank)) store(setup_.report.ended[rank], 1);
  }
}

// Whether the rank is sure to be in no group that goes on. One that merely cannot be reached is
// not. One that is returning needs this host's welcome, or this host to be masked.
bool Masks::gone(int rank) const {
  const MaskView& view = views_[rank];
  if (ended(rank) || (view.standing == MaskView::kLeftOut && current(rank))) return true;
  return view.standing == MaskView::kReturning &&
         view.records.at(rank).term() > own_.records.at(rank).term();
}

// Whether the rank's view is from the term that this rank knows it to be in.
bool Masks::current(int rank) const {
  return views_[rank].records.at(rank).term() >= own_.records.at(rank).term();
}

// Of two ranks that accuse each other, the one that has a majority first prevails.
bool Masks::accused_by_others() const {
  return std::ranges::any_of(std::views::iota(0, setup_.ranks), [&](int rank) {
    const MaskView& view = views_[rank];
    if (view.standing != MaskView::kMember || !current(rank)) return false;
    if (own_.records.at(rank).masked() && (view.disputed != 0 || agreed(rank).masked()))
      return false;
    return view.records.at(setup_.rank) > own_.records.at(setup_.rank);
  });
}

void Masks::adopt_accusations() {
  for (int author = 0; author < setup_.ranks; ++author) {
    const MaskView& view = views_[author];
    if (view.accuses == 0 || view.standing != MaskView::kMember) continue;
    if (own_.records.at(author).masked() || !current(author)) continue;
    for (int rank = 0; rank < setup_.ranks; ++rank) {
      if (rank == setup_.rank) continue;
      const MaskRecord theirs = view.records.at(rank);
      const MaskRecord own = own_.records.at(rank);
      if (theirs.masked()) {
        raise(rank, theirs);
      } else if (theirs.term() > own.term() + (own.masked() ? 1 : 0)) {
        // This host has missed the accusation, and the rank now waits for its welcome too.
        const MaskRecord missed{(theirs.term() - 1) << MaskRecord::kTermShift};
        raise(rank, missed.masked_from(std::min(view.at.sequence, own.from())));
      }
    }
  }
}

// A rank that is itself waiting has longer, so that the cause of a delay is masked first.
void Masks::accuse_awaited() {
  own_.stalled = 0;
  for (int rank = 0; rank < setup_.ranks; ++rank) {
    Wait& wait = waits_[rank];
    const uint64_t operation = load(setup_.report.awaited[rank]);
    const bool excused = views_[rank].stalled != 0;
    if (operation != wait.operation || (wait.excused && !excused)) wait.since = Clock::now();
    wait.operation = operation;
    wait.excused = excused;
    if (operation == 0) continue;

    const MaskRecord record = own_.records.at(rank);
    const double waited = seconds_since(wait.since);
    const double allowed = record.masked() ? std::min(setup_.timeout, 1.0)
                           : excused       ? patience_
                                           : setup_.timeout;
    // A rank may have sent what is awaited just before it closed. Only the kernels can tell.
    const bool hopeless = setup_.pages.own().lost.has(rank) ||
                          (ended(rank) ? load(setup_.report.missed[rank]) != 0 : gone(rank));
    if (hopeless || waited > allowed) raise(rank, record.masked_from(operation));
    if (waited > setup_.timeout / 2) own_.stalled = 1;
  }
}

void Masks::raise(int rank, MaskRecord record) {
  if (record <= own_.records.at(rank)) return;
  own_.records.at(rank) = record;
  own_.accuses = own_.disputed = 1;
  // Whoever was waiting for that rank can now go on, and must be given the time to.
  restart_clocks();
}

void Masks::restart_clocks() {
  accused_at_ = Clock::now();
  for (Wait& wait : waits_) wait.since = accused_at_;
}

bool Masks::has_majority() const {
  const auto has_adopted = [&](const MaskView& view) {
    if (view.standing != MaskView::kMember) return false;
    return std::ranges::all_of(std::views::iota(0, setup_.ranks), [&](int rank) {
      const MaskRecord own = own_.records.at(rank);
      const MaskRecord theirs = view.records.at(rank);
      // One that has already welcomed the rank back is no obstacle: the rank waits for this one
      // too.
      return !own.masked() || theirs > MaskRecord{own.term() << MaskRecord::kTermShift};
    });
  };
  int lead = 0;
  int tie_break = 0;
  for (int rank = 0; rank < setup_.ranks; ++rank) {
    if (rank != setup_.rank && (gone(rank) || agreed(rank).masked())) continue;
    const bool agrees =
        rank == setup_.rank || (!own_.records.at(rank).masked() && has_adopted(views_[rank]));
    lead += agrees ? 1 : -1;
    if (tie_break == 0) tie_break = lead;
  }
  return 2 * lead + tie_break > 0;
}

void Masks::agree() {
  own_.accuses = own_.disputed = 0;
  for (int rank = 0; rank < setup_.ranks; ++rank) {
    const MaskRecord record = own_.records.at(rank);
    if (record.masked() && !agreed(rank).masked())
      log_warning(text("rank ", setup_.rank, " goes on without rank ", rank, ", which is masked"));
    store(setup_.report.masked[rank], record.masked() ? record.word : 0);
    if (record.masked()) own_.accuses = 1;
  }
}

void Masks::leave() {
  own_.standing = MaskView::kLeftOut;
  own_.stalled = 0;
  store(setup_.report.left_out, 1);
}

void Masks::publish() {
  if (own_ == published_) return;
  published_ = own_;
  setup_.pages.own().masks.write(own_);
  setup_.on_change();
}

void Masks::accuse(int rank, uint64_t from) {
  const std::scoped_lock lock(mutex_);
  if (own_.standing == MaskView::kMember) raise(rank, own_.records.at(rank).masked_from(from));
}

bool Masks::poll(double seconds, const std::function<bool()>& done) {
  for (const auto start = Clock::now(); seconds_since(start) < seconds;) {
    step();
    if (const std::scoped_lock lock(mutex_); done()) return true;
    if (setup_.interrupted()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

// `step` ends every dispute, one way or the other.
void Masks::await_agreement() {
  while (!poll(1, [&] { return own_.disputed == 0 || own_.standing != MaskView::kMember; })) {
  }
}

void Masks::await_leaving(int rank) {
  poll(1, [&] { return gone(rank) || setup_.pages.own().lost.has(rank); });
}

void Masks::welcome(std::span<const int> ranks, const ResumePoint& at) {
  const std::scoped_lock lock(mutex_);
  for (const int rank : ranks) {
    own_.records.at(rank) = own_.records.at(rank).unmasked();
    store(setup_.report.masked[rank], 0);
  }
  own_.at = at;
  publish();
}

// Copies the most advanced member's records, if they welcome this rank. Returns whether every rank
// that they leave unmasked has the same.
bool Masks::follow_welcome() {
  const auto advance = [&](const MaskView& view) {
    const auto records = std::span(view.records).first(setup_.ranks);
    return view.standing != MaskView::kMember
               ? 0
               : std::accumulate(records.begin(), records.end(), uint64_t{0},
                                 [](uint64_t sum, MaskRecord record) {
                                   return sum + 2 * record.term() + (record.masked() ? 1 : 0);
                                 });
  };
  const MaskView& member = *std::ranges::max_element(views_, {}, advance);
  const MaskRecord of_this_rank = member.records.at(setup_.rank);
  if (advance(member) == 0 || of_this_rank.masked() || of_this_rank.term() <= term_) return false;
  own_ = {.at = member.at, .standing = MaskView::kReturning, .records = member.records};
  publish();
  return std::ranges::all_of(std::views::iota(0, setup_.ranks), [&](int rank) {
    return rank == setup_.rank || own_.records.at(rank).masked() ||
           (views_[rank].at == own_.at && views_[rank].records == own_.records);
  });
}

std::optional<Masks::Welcome> Masks::await_welcome() {
  const bool welcomed = poll(setup_.timeout, [&] { return follow_welcome(); });
  const std::scoped_lock lock(mutex_);
  if (welcomed) return Welcome{own_.at, own_.records.at(setup_.rank).term()};
  leave();
  publish();
  return {};
}

void Masks::rejoin() {
  const std::scoped_lock lock(mutex_);
  own_.standing = MaskView::kMember;
  term_ = own_.records.at(setup_.rank).term();
  store(setup_.report.left_out, 0);
  agree();
  publish();
}

void Masks::filter_post(int rank, uint64_t operation, const std::function<void()>& deliver) const {
  const std::scoped_lock lock(mutex_);
  // A member's record lags behind a rank's term only if this rank has been left out meanwhile.
  const MaskRecord record = agreed(rank);
  const bool masked = operation >= record.from() && own_.standing == MaskView::kMember;
  if (current(rank) && !masked) deliver();
}

}  // namespace ferry
