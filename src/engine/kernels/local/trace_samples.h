// How a traced launch begins and ends. trace/ledger.h has the reasons.
#pragma once

#include <atomic>

#include "engine/protocol/args.h"

namespace ferry {

// A store that orders nothing, and wakes nobody.
FERRY_SHARED void jot(uint64_t& word, uint64_t value) {
#ifdef __CUDA_ARCH__
  *static_cast<volatile uint64_t*>(&word) = value;
#else
  std::atomic_ref(word).store(value, std::memory_order_relaxed);
#endif
}

// Where word i of a reading comes from. The first two come from nowhere, so any address will do.
FERRY_SHARED const uint64_t* source_of_word(const Context& context, int i) {
  using Layout = ReadingLayout;
  const Ledger& ledger = *context.probe.ledger;
  const Layout& layout = context.probe.layout;
  const State& state = context.control().state;
  if (i >= layout.load) return &ledger.load[i - layout.load];
  if (i >= layout.read) return &state.link_bytes[1][i - layout.read];
  if (i >= layout.written) return &state.link_bytes[0][i - layout.written];
  if (i >= layout.sent) return &ledger.sent[i - layout.sent];
  if (i >= Layout::kWaited) return &ledger.waited[i - Layout::kWaited];
  if (i >= Layout::kLabel) return &context.probe.label.field[i - Layout::kLabel];
  if (i >= Layout::kPrintHalves) return &ledger.prints[(i - Layout::kPrintHalves) / 2];
  if (i == Layout::kLoaded) return &ledger.loaded;
  if (i == Layout::kHalted) return &state.progress.halted;
  if (i == Layout::kGeneration) return &state.progress.generation;
  if (i != Layout::kSequence) return &ledger.ended;
  return (context.steps & kSend) != 0 ? &state.progress.next.sequence
                                      : &state.tickets[context.ticket].sequence;
}

// One team calls this before it does anything else. The sequence cannot move until that team has
// arrived at the post. If another team adds to a counter first, that counts for the launch before.
template <class Team>
FERRY_SHARED_COLD void take_reading(const Team team, const Context& context) {
  using Layout = ReadingLayout;
  const Probe& probe = context.probe;
  const uint64_t now = team.now();
  const uint64_t first = probe.ledger->cursor;
  team.each(probe.length, [&](int i) {
    uint64_t value = *source_of_word(context, i);
    if (i == Layout::kLength) value = probe.length;
    if (i == Layout::kNow) value = now;
    if (i >= Layout::kPrintHalves && i < Layout::kLabel) {
      value = static_cast<uint32_t>(value >> 32 * ((i - Layout::kPrintHalves) % 2));
    }
    const uint64_t position = first + i;
    jot(probe.ring[position & ((uint64_t{1} << probe.ring_bits) - 1)],
        (value & RingWord::kValue) | (i == 0 ? RingWord::kOpens : 0) |
            RingWord::lap_of(position, probe.ring_bits));
  });
  team.spread(1, [&](int) { probe.ledger->cursor = first + probe.length; });
}

// The team that ends the launch calls this.
template <class Team>
FERRY_SHARED void note_end(const Team& team, const Context& context) {
  team.spread(1, [&](int) { jot(context.probe.ledger->ended, team.now()); });
}

}  // namespace ferry
