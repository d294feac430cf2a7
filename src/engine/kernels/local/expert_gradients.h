// The small gradients of the experts' backward pass: those of the biases and the routing weights.
// Each sum is one thread's, in a fixed order.
#pragma once

#include "engine/kernels/experts/vectors.h"
#include "engine/kernels/local/gradients.h"

namespace ferry {

// Calls body(i) for this CTA's share of `count` items. Successive calls begin at different CTAs.
template <class Cta, class Body>
FERRY_DEVICE_FN void share_out(Cta& cta, int64_t count, int& turn, Body body) {
  constexpr int kItems = 512;
  const int first = (cta.index() + cta.count() - turn) % cta.count();
  for (int64_t begin = first * kItems; begin < count; begin += cta.count() * kItems) {
    cta.for_each(static_cast<int>(std::min<int64_t>(kItems, count - begin)),
                 [&](int i) { body(begin + i); });
  }
  turn = static_cast<int>((turn + ceil_div<int64_t>(count, kItems)) % cta.count());
}

template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const BiasGradient& call) {
  int turn = 0;
  Bf16* out = call.out;
  for_each_expert(call.experts, [&](Span rows) {
    share_out(cta, call.columns / kVectorColumns, turn, [&](int64_t vector) {
      struct Term {
        Bf16Vector values;
        float factor;
      };
      const Bf16* top = call.x + int64_t{rows.begin} * call.columns + vector * kVectorColumns;
      float sums[kVectorColumns] = {};
      repeat_loaded(
          rows.count,
          [&](int r) -> Term {
            return {Bf16Vector::at(top + int64_t{r} * call.columns),
                    call.factors != nullptr ? call.factors[rows.begin + r] : 1};
          },
          [&](int /*r*/, const Term& term) {
            for (int i = 0; i < kVectorColumns; ++i)
              sums[i] = std::fma(term.factor, term.values[i], sums[i]);
          });
      Bf16Vector::of<PortableMath>([&](int i) {
        return sums[i];
      }).store(out + vector * kVectorColumns);
    });
    out += call.columns;
  });
}

template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const BiasDots& call) {
  static_assert(kBiasDots * kVectorColumns == kGemmBlock);
  int turn = 0;
  const Bf16* bias = call.bias;
  for_each_expert(call.experts, [&](Span rows) {
    share_out(cta, int64_t{rows.count} * kBiasDots, turn, [&](int64_t item) {
      const int64_t row = rows.begin + item / kBiasDots;
      const int part = static_cast<int>(item % kBiasDots);
      float dot = 0;
      repeat(call.columns / kGemmBlock, [&](int block) {
        const int column = block * kGemmBlock + part * kVectorColumns;
        const Bf16Vector left = Bf16Vector::at(call.x + row * call.columns + column);
        const Bf16Vector right = Bf16Vector::at(bias + column);
        for (int i = 0; i < kVectorColumns; ++i) dot = std::fma(left[i], right[i], dot);
      });
      call.dots[row * call.pitch + part] = dot;
    });
    bias += call.columns;
  });
}

template <class Cta>
FERRY_DEVICE_FN void fill(Cta& cta, const SlotGradients& call) {
  const Plan& plan = call.plan;
  const Span own = split(plan.arrivals_from(0, plan.ranks).count, cta.count(), cta.index());
  in_pieces(own, kSmallDividends / kMaxTopk, [&](Span piece) {
    cta.for_each(piece.count * plan.topk, [&](int i) {
      const int arrival = small_quotient(i, plan.topk);
      const int index = i - arrival * plan.topk;
      if (index >= plan.arrivals()[piece.begin + arrival].local_slots) return;
      const LocalSlot slot = plan.local_slots(piece.begin + arrival)[index];
      const float* dots = call.dots + int64_t{slot.row} * call.parts;
      float sum = 0;
      repeat_loaded(
          call.parts, [&](int part) { return dots[part]; },
          [&](int /*part*/, float dot) { sum += dot; });
      float* out = call.out + int64_t{slot.row} * plan.topk;
      for (int k = 0; k < plan.topk; ++k) out[k] = k == slot.slot ? sum : 0;
    });
  });
}

}  // namespace ferry
