// The fingerprints of a trace. Each is a sum, modulo 2^64, of hash(row) x kRadix ^ its token.
//
// The factor makes two rows that swap places show. A rank's own tokens are numbered from 0, and
// whoever reads the traces multiplies by kRadix ^ (the tokens of the ranks before it). The rows on
// the experts' side are numbered by their tokens in the whole group. Either way, the sum over the
// ranks does not depend on how the batch was divided among them.
#pragma once

#include <bit>

#include "engine/protocol/fingerprint_args.h"
#include "engine/protocol/scratch.h"

namespace ferry {

template <class Cta>
class Fingerprints {
 public:
  FERRY_DEVICE_FN Fingerprints(Cta& cta, const Context& context, const FingerprintCall& call)
      : cta_(cta), counters_(*context.trace.counters), call_(call), plan_(call.plan) {}

  FERRY_DEVICE_FN void run() const {
    if (call_.planned && plan_.head().id == 0) return;
    const Span tokens = split(plan_.tokens, cta_.count(), cta_.index());
    for (int i = 0; i < call_.count; ++i) add_tokens(call_.by_token[i], tokens, i);
    if (call_.routing.ids != nullptr || call_.routing.weights != nullptr) add_routing(tokens);
    if (call_.by_slot.region.rows == 0) return;
    uint64_t first_token = 0;
    for (int source = 0; source < plan_.ranks; ++source) {
      add_slots(source, first_token);
      first_token += plan_.sources()[source].tokens;
    }
  }

 private:
  // This is part of the trace format. It is 5 modulo 8, which gives it the longest period.
  static constexpr uint64_t kRadix = 0x9e3779b97f4a7c15;

  // SplitMix64's step.
  static constexpr uint64_t fold(uint64_t hash, uint64_t value) {
    hash += value + kRadix;
    hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
    hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
    return hash ^ (hash >> 31);
  }

  FERRY_DEVICE_FN void add(Fingerprint fingerprint, uint64_t token, uint64_t hash) const {
    for (uint64_t power = kRadix; token != 0; token >>= 1, power *= power) {
      if ((token & 1) != 0) hash *= power;
    }
    cta_.accumulate(counters_.fingerprints[fingerprint], hash);
  }

  // Whether a token goes to any expert. One that only pads the batch may hold anything.
  [[nodiscard]] FERRY_DEVICE_FN bool routed(int token) const {
    for (int slot = 0; slot < plan_.topk; ++slot) {
      const int64_t to =
          call_.planned ? plan_.routes(token)[slot].physical_id() : call_.routing.id(token, slot);
      if (to >= 0) return true;
    }
    return false;
  }

  FERRY_DEVICE_FN void add_tokens(const FingerprintCall::Rows& rows, Span tokens, int which) const {
    cta_.digest(
        tokens.count, rows.format,
        [&](int i) {
          const int token = tokens.begin + i;
          return !call_.routed_only || routed(token) ? locate(rows.region, token) : Located{};
        },
        [&](int i, uint32_t digest) {
          add(rows.fingerprint, tokens.begin + i, fold(fold(0, which), digest));
        });
  }

  FERRY_DEVICE_FN void add_routing(Span tokens) const {
    const Routing& routing = call_.routing;
    cta_.for_each(tokens.count, [&](int i) {
      const int token = tokens.begin + i;
      uint64_t hash = 0;
      for (int slot = 0; slot < plan_.rules.columns; ++slot) {
        const int64_t id = routing.ids != nullptr ? routing.id(token, slot) : 0;
        const float weight = id >= 0 ? routing.weight(token, slot) : 0.0F;
        hash = fold(hash, static_cast<uint64_t>(id) << 32 | std::bit_cast<uint32_t>(weight));
      }
      add(kRoutingIn, token, hash);
    });
  }

  // This goes by the plan, so that gaps and spare rows are left out. The caller may have
  // overwritten the plan, so its indices are checked.
  FERRY_DEVICE_FN void add_slots(int source, uint64_t first_token) const {
    const FingerprintCall::Rows& rows = call_.by_slot;
    const int first = plan_.sources()[source].first_arrival;
    const int end = plan_.sources()[source + 1].first_arrival;
    if (first < 0 || end <= first || end > plan_.arrival_room) return;
    const Span own = split(end - first, cta_.count(), cta_.index());
    const int width = plan_.width();
    const auto arrival = [&](int i) { return first + own.begin + quotient(i, width); };
    cta_.digest(
        own.count * width, rows.format,
        [&](int i) {
          if (i % width >= plan_.arrivals()[arrival(i)].local_slots) return Located{};
          const int row = plan_.local_slots(arrival(i))[i % width].row;
          return row >= 0 && row < rows.region.rows ? locate(rows.region, row) : Located{};
        },
        [&](int i, uint32_t digest) {
          const LocalSlot local_slot = plan_.local_slots(arrival(i))[i % width];
          uint64_t hash = fold(fold(0, local_slot.slot), digest);
          if (call_.slot_weights != nullptr) {
            hash = fold(hash, std::bit_cast<uint32_t>(call_.slot_weights[local_slot.row]));
          }
          add(rows.fingerprint, first_token + plan_.arrivals()[arrival(i)].token, hash);
        });
  }

  Cta& cta_;
  TraceCounters& counters_;
  const FingerprintCall& call_;
  const Plan& plan_;
};

template <bool kInternode, CtaBackEnd Cta>
FERRY_DEVICE_FN void run(Cta& cta, const Context& context, const FingerprintCall& call) {
  Fingerprints<Cta>(cta, context, call).run();
}

}  // namespace ferry
