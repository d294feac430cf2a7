// The hosts' barrier, the exchange of error texts, and the list of lost ranks.
#include "engine/group/status_page.h"

#include <thread>

namespace ferry {
namespace {

void sleep_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

}  // namespace

bool LostRanks::add(int rank) {
  if (known_.at(rank).exchange(true)) return false;
  ranks_.at(count_++).store(static_cast<int16_t>(rank + 1));
  return true;
}

std::vector<int> LostRanks::since(size_t count) const {
  std::vector<int> ranks;
  for (; count < ranks_.size(); ++count) {
    const int entry = ranks_.at(count).load();
    if (entry <= 0 || entry > kMaxRanks) break;
    ranks.push_back(entry - 1);
  }
  return ranks;
}

double StatusPage::seconds_of_silence() const {
  const Clock::duration silence =
      Clock::now().time_since_epoch() - Clock::duration(last_heartbeat.load());
  return std::chrono::duration<double>(silence).count();
}

void StatusPage::add_error_text(uint64_t number, const ErrorText& error_text) {
  error_texts.at(number % kErrorTexts) = error_text;
  // This release pairs with the loads of `last_error_text` in `read_error_text` and in
  // Proxy::send_error_texts. It protects the text above.
  last_error_text.store(number);
}

void StatusPage::arrive(uint64_t number, const BarrierValue& value) {
  if (last_barrier.load() >= number) return;
  barrier_values.at(number % 2) = value;
  // This release pairs with the loads of `last_barrier` in StatusPages::barrier and in
  // Proxy::send_pending. It protects the value above.
  last_barrier.store(number);
}

int64_t StatusPage::segment_bytes(int ranks) {
  return round_up(int64_t{sizeof(StatusPage)} * ranks, 4096);
}

bool report_losses(const StatusPage& own, Report& report) {
  const std::vector<int> lost = own.lost.since(0);
  // The slow path of every kernel's wait acquires this, in kernels/sync/halting.h. It protects no
  // data.
  if (!lost.empty()) std::atomic_ref(report.lost).store(lost[0] + 1);
  return !lost.empty();
}

StatusPages::StatusPages(int rank, std::vector<Copy> by_rank, double timeout,
                         Interrupted interrupted, std::function<void()> on_change)
    : rank_(rank),
      copies_(std::move(by_rank)),
      timeout_(timeout),
      interrupted_(std::move(interrupted)),
      on_change_(std::move(on_change)) {}

int64_t StatusPages::write_error_text(const Error& error) {
  const uint64_t number = own().last_error_text.load() + 1;
  own().add_error_text(number, ErrorText(error));
  on_change_();
  return static_cast<int64_t>(number);
}

Error StatusPages::read_error_text(int64_t rank, int64_t number) const {
  if (rank >= 0 && rank < std::ssize(copies_) && number > 0) {
    const StatusPage& status_page = *copies_[rank].status_page;
    const auto age = [&] {
      return static_cast<int64_t>(status_page.last_error_text.load()) - number;
    };
    // News of a halt spreads from rank to rank, and may outrun the error text that it names.
    for (const auto deadline = deadline_after(1); age() < 0 && Clock::now() < deadline;)
      sleep_briefly();
    if (age() >= 0 && age() < StatusPage::kErrorTexts) {
      return status_page.error_texts.at(number % StatusPage::kErrorTexts).blaming(rank);
    }
  }
  return {FERRY_ERROR_USAGE, text("rank ", rank, " refused its input; see its log")};
}

int StatusPages::find_silent(int suspect) const {
  const auto silent = [&](int rank) {
    return !of(rank).closed && of(rank).seconds_of_silence() > 1;
  };
  for (int step = 0; step < std::ssize(copies_); ++step) {
    const int rank = static_cast<int>((suspect + step) % copies_.size());
    // Nothing is heard of a rank whose relay is silent.
    if (silent(rank)) return silent(copies_[rank].relay) ? copies_[rank].relay : rank;
  }
  return -1;
}

std::vector<BarrierValue> StatusPages::barrier(uint64_t number, const BarrierValue& value,
                                               const Masked& masked) {
  own().arrive(number, value);
  on_change_();
  const auto deadline = deadline_after(timeout_);
  std::vector<BarrierValue> values;
  for (int rank = 0; rank < std::ssize(copies_); ++rank) {
    const StatusPage& status_page = *copies_[rank].status_page;
    for (; status_page.last_barrier.load() < number && !masked(rank); sleep_briefly()) {
      require_present(rank, number, masked);
      if (interrupted_()) throw Error(FERRY_ERROR_INTERRUPTED, "interrupted");
      if (Clock::now() > deadline) {
        throw Error(FERRY_ERROR_PEER,
                    text("rank ", rank, " did not arrive within ", timeout_, " s"));
      }
    }
    values.push_back(masked(rank) ? value : status_page.barrier_values.at(number % 2));
  }
  return values;
}

void StatusPages::require_present(int rank, uint64_t number, const Masked& masked) const {
  std::string absence;
  // If the rank's relay has closed, nothing more is heard of the rank either.
  for (const int needed : {copies_[rank].relay, rank}) {
    if (of(needed).closed.load()) absence = text("rank ", needed, " has closed its communicator");
  }
  // A rank that arrived before it was lost must not fail the barrier. Some ranks may have passed
  // the barrier already, so it would fail only the others.
  for (const int lost : of(rank_).lost.since(0)) {
    if (lost >= std::ssize(copies_) || masked(lost)) continue;
    if (lost != copies_[rank].relay && of(lost).last_barrier.load() >= number) continue;
    absence = text("rank ", lost, " has died or cannot be reached");
    break;
  }
  // The rank may have arrived, and then left, since the caller looked.
  if (!absence.empty() && of(rank).last_barrier.load() < number)
    throw Error(FERRY_ERROR_PEER, absence);
}

}  // namespace ferry
