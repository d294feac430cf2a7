// Lets a kernel be compiled without masking.h. Even where it never runs, that code takes registers,
// and would slow a small batch by 4%.
#pragma once

#include "engine/protocol/args.h"

namespace ferry {

// The Cta of such a kernel.
template <class Cta>
struct WithoutMasks : Cta {
  using Cta::Cta;
};

template <class Cta>
FERRY_DEVICE_FN bool has_masks(const Cta& /*CTA*/, const Context& context) {
  return context.masks;
}
template <class Cta>
FERRY_DEVICE_FN bool has_masks(const WithoutMasks<Cta>& /*CTA*/, const Context& /*context*/) {
  return false;
}

}  // namespace ferry
