// Reads samples word by word. A word's lap tells whether it is unwritten, current or overwritten.
#include "engine/trace/ring.h"

#include <atomic>

namespace ferry {

SampleRing::Age SampleRing::load(uint64_t position, uint64_t& word) const {
  const uint64_t lap = uint64_t{1} << bits_;
  word = std::atomic_ref(words_[position & (lap - 1)]).load(std::memory_order_relaxed);
  const uint64_t written_in = word >> RingWord::kLapShift << RingWord::kLapShift;
  if (written_in == RingWord::lap_of(position, bits_)) return Age::kCurrent;
  const uint64_t lap_before = RingWord::lap_of(position, bits_) - RingWord::lap_of(0, bits_);
  return written_in == lap_before ? Age::kUnwritten : Age::kOverwritten;
}

std::span<const uint64_t> SampleRing::next() {
  values_.clear();
  for (uint64_t word = 0; values_.empty() || values_.size() < values_[SampleLayout::kLength];) {
    const Age age = load(position_ + values_.size(), word);
    if (age == Age::kUnwritten) return {};
    if (age == Age::kOverwritten) {
      // That word has been written again, so the device is at least this far.
      position_ += values_.size() + (uint64_t{1} << bits_);
      values_.clear();
      overrun_ = true;
    } else if (values_.empty() && (word & RingWord::kOpens) == 0) {
      ++position_;
    } else {
      values_.push_back(word & RingWord::kValue);
    }
  }
  position_ += values_.size();
  return values_;
}

}  // namespace ferry
