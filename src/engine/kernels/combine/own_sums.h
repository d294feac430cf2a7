// A CTA's share of a small batch's sums, in steps between which its caller may wait. If there are
// more CTAs than tokens, several share a token, each with a part of its columns.
#pragma once

#include "engine/kernels/combine/terms.h"

namespace ferry {

template <class Cta>
class OwnSums : CombineBase {
  static constexpr FirstWarp kRouteWarps{10};  // Load the routes, and list their terms.

 public:
  FERRY_DEVICE_FN OwnSums(const Operation<Cta>& op, const CombineBase& base)
      : CombineBase(base),
        terms_(op, base),
        cta_(op.cta),
        fanin_(terms_.fanin()),
        parts(std::clamp(small_quotient(cta_.count(), std::max(plan_.tokens, 1)), 1,
                         int{kMostParts})),
        part(cta_.index() - small_quotient(cta_.index(), parts) * parts),
        all(small_split(plan_.tokens, cta_.count(), small_quotient(cta_.index(), parts))),
        tokens{all.begin, std::min(all.count, small_quotient(kMaxPreloads, fanin_))} {}

  // A barrier must follow before `list`.
  [[nodiscard]] FERRY_DEVICE_FN auto load_routes() const {
    const auto routes = cta_.preload(kRouteWarps, entries(), [this](int i) {
      const int job = small_quotient(i, fanin_);
      const int slot = i - job * fanin_;
      return slot < plan_.topk ? call_.route(tokens.begin + job, slot) : Route{.physical_id = -1};
    });
    terms_.read_bases();
    return routes;
  }

  // Calls use(token, slot, route). The slots past the top-k are the biases'.
  template <class Routes, class Use>
  FERRY_DEVICE_FN void for_each_route(const Routes& routes, Use use) const {
    cta_.for_each_preloaded(routes, entries(), [&](int i, const Route& route) {
      const int job = small_quotient(i, fanin_);
      use(tokens.begin + job, i - job * fanin_, route);
    });
  }

  // Needs the scratch's `inputs`. Syncs.
  template <class Routes>
  FERRY_DEVICE_FN void list(const Routes& routes, std::byte* cells) const {
    for_each_route(routes, [&](int token, int slot, const Route& route) {
      const TaggedEntry entry = summand(call_, token, slot, [&](int, int) {
        return terms_.added_entry(token, slot, route, cells, 0, /*once=*/part == 0);
      });
      const int job = token - tokens.begin;
      fixed_.terms[job * fanin_ + entry.position] = entry.term;
      if (slot == 0) fixed_.to[job] = entry.to;
    });
    cta_.barrier();
  }

  FERRY_DEVICE_FN void add(bool rehearsed = false) const {
    if (entries() == 0) return;
    cta_.gather_part({fixed_.terms, fixed_.to, tokens.count, fanin_, call_.dtype, call_.row_bytes,
                      false, /*flat=*/!call_.grouped},
                     part, parts, rehearsed);
  }

 private:
  // More parts would leave a CTA too few columns to pay for its lists.
  static constexpr int kMostParts = 8;

  [[nodiscard]] FERRY_DEVICE_FN int entries() const { return tokens.count * fanin_; }

  Terms<Cta> terms_;
  Cta& cta_;
  int fanin_;

 public:
  const int parts;
  const int part;
  const Span all;     // This CTA's tokens.
  const Span tokens;  // The first of them, for whose terms it has threads. The steps cover these.
};

}  // namespace ferry
