// How a traced launch begins and ends. protocol/trace_counters.h explains the design.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// Where word i of a sample is copied from. take_sample replaces the first two, so any address will
// do for them.
FERRY_DEVICE_FN const uint64_t* source_of_word(const Context& context, int i) {
  using Layout = SampleLayout;
  const TraceCounters& counters = *context.trace.counters;
  const Layout& layout = context.trace.layout;
  const State& state = context.control().state;
  if (i >= layout.load) return &counters.load[i - layout.load];
  if (i >= layout.read) return &state.link_bytes[1][i - layout.read];
  if (i >= layout.written) return &state.link_bytes[0][i - layout.written];
  if (i >= layout.sent) return &counters.sent[i - layout.sent];
  if (i >= Layout::kWaited) return &counters.waited[i - Layout::kWaited];
  if (i >= Layout::kLabel) return &context.trace.label.field[i - Layout::kLabel];
  if (i >= Layout::kFingerprintHalves)
    return &counters.fingerprints[(i - Layout::kFingerprintHalves) / 2];
  if (i == Layout::kLoaded) return &counters.loaded;
  if (i == Layout::kHalted) return &state.progress.halted;
  if (i == Layout::kGeneration) return &state.progress.generation;
  if (i != Layout::kSequence) return &counters.ended;
  return (context.phases & kSend) != 0 ? &state.progress.next.number
                                       : &state.tickets[context.ticket].number;
}

// One CTA calls this before it does anything else. The sequence number cannot advance until that
// CTA has arrived at the post. If another CTA adds to a counter first, that counts for the launch
// before.
template <class Cta>
FERRY_DEVICE_COLD void take_sample(const Cta cta, const Context& context) {
  using Layout = SampleLayout;
  const TraceHandle& trace = context.trace;
  const uint64_t now = cta.now();
  const uint64_t first = trace.counters->cursor;
  cta.for_each_sync(trace.length, [&](int i) {
    uint64_t value = *source_of_word(context, i);
    if (i == Layout::kLength) value = trace.length;
    if (i == Layout::kNow) value = now;
    if (i >= Layout::kFingerprintHalves && i < Layout::kLabel) {
      value = static_cast<uint32_t>(value >> 32 * ((i - Layout::kFingerprintHalves) % 2));
    }
    const uint64_t position = first + i;
    cta.store_unordered(trace.ring[position & ((uint64_t{1} << trace.ring_bits) - 1)],
                        (value & RingWord::kValue) | (i == 0 ? RingWord::kOpens : 0) |
                            RingWord::lap_of(position, trace.ring_bits));
  });
  cta.for_each(1, [&](int) { trace.counters->cursor = first + trace.length; });
}

// The CTA that ends the launch calls this.
template <class Cta>
FERRY_DEVICE_FN void record_end(const Cta& cta, const Context& context) {
  cta.for_each(1, [&](int) { cta.store_unordered(context.trace.counters->ended, cta.now()); });
}

}  // namespace ferry
