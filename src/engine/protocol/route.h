// A route says where one top-k slot of one token goes. A token's routes travel with its row, and
// stay in its owner's plan.
#pragma once

#include <cstdint>

#include "core/limits.h"

namespace ferry {

// This plus n is the id that marks a token of a dense routing whose n routes are more than its
// slots. No dispatch takes it.
inline constexpr int32_t kTooManyRoutes = INT32_MIN;

// One top-k slot of one token, as the token's owner planned it.
struct Route {
  // The slot's position among the owner's slots for the same physical expert. Rules::by_mask gives
  // this field another use.
  int32_t ordinal;
  int32_t arrival;  // The token's position among the owner's tokens that go to the same rank.
  int32_t order;    // The slot's position in the token's grouped sum. Unused slots come last.
  float weight;
  int32_t physical_id;  // rank x experts_per_rank + local expert, or negative for an unused slot.
  // The slot's position among the token's slots on the same rank. The one at 0 is the *lead* slot,
  // which carries the row there.
  int32_t index_on_rank;
  int32_t others_on_rank;  // How many other slots the token has on that rank.
};

// A Route as it lies in memory. Whole words make it one load on a GPU, where bit fields take five.
class alignas(16) PackedRoute {
 public:
  PackedRoute() = default;
  constexpr explicit PackedRoute(const Route& route)
      : ordinal_(route.ordinal),
        arrival_(bits(route.arrival, 0) | bits(route.order, 24)),
        weight_(route.weight),
        physical_id_(bits(route.physical_id & 0xffff, 0) | bits(route.index_on_rank, 16) |
                     bits(route.others_on_rank, 24)) {}

  [[nodiscard]] constexpr int physical_id() const { return static_cast<int16_t>(physical_id_); }
  // The physical id if this is a lead slot. For any other slot, it is a number that no rank holds.
  [[nodiscard]] constexpr int lead_physical_id() const {
    return static_cast<int>(physical_id_ & 0xffffff);
  }
  [[nodiscard]] constexpr Route unpacked() const {
    return {ordinal_,
            static_cast<int>(arrival_ & 0xffffff),
            static_cast<int>(arrival_ >> 24),
            weight_,
            physical_id(),
            static_cast<int>(physical_id_ >> 16 & 0xff),
            static_cast<int>(physical_id_ >> 24)};
  }

 private:
  static constexpr uint32_t bits(int value, int shift) {
    return static_cast<uint32_t>(value) << shift;
  }

  int32_t ordinal_;
  uint32_t arrival_;  // `arrival` in 24 bits, then `order`.
  float weight_;
  uint32_t physical_id_;  // `physical_id` in 16 bits, then index_on_rank and others_on_rank.
};
static_assert(sizeof(PackedRoute) == 16 && kMaxTokens < 1 << 24 && kMaxTopk <= 256);

// Identifies the row that a checksum is for.
struct alignas(8) Tag {
  uint32_t token : 24;
  uint32_t slot : 8;
  int16_t sender;  // Negative for a row that has no checksum.
  int16_t owner;

  static constexpr Tag of(int sender, int owner, int token, int slot) {
    return {static_cast<uint32_t>(token), static_cast<uint32_t>(slot), static_cast<int16_t>(sender),
            static_cast<int16_t>(owner)};
  }
  static constexpr Tag own(int owner, int token) { return of(owner, owner, token, 0); }
  static constexpr Tag none() { return of(-1, 0, 0, 0); }
};

}  // namespace ferry
