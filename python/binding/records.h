// The named records that cross between Python and the binding.
//
// Python declares each as a named tuple or a dataclass. The binding goes by position, which costs
// no attribute look-up, so the module that declares a record passes its fields to
// `_native.require_fields`. The import fails unless they are those listed here.
#pragma once

#include <array>
#include <string_view>

#include "errors.h"

namespace ferry::binding {

// These are declared in ferry_ep/options.py.
inline constexpr std::array kDispatchOptions{
    "layout", "alignment", "capacity", "quantize", "scale_layout", "plan",        "num_experts",
    "rules",  "waited",    "heap",     "num_sms",  "overflow",     "global_scale"};
inline constexpr std::array kCombineOptions{"weighted",     "bias",     "out",   "topk_idx",
                                            "topk_weights", "waited",   "heap",  "num_sms",
                                            "signals",      "snapshot", "extra", "extra_out"};
inline constexpr std::array kRoutingTables{"per_expert", "per_rank", "to_ranks", "per_block"};
inline constexpr std::array kPlanTables{"tokens", "sources",     "slot_rows",   "row_tokens",
                                        "runs",   "source_ends", "expert_ends", "totals"};
inline constexpr std::array kDenseRouting{"routing_map", "topk_idx", "probs", "topk_weights"};
inline constexpr std::array kMlps{"gate_up",    "down",           "gate_up_bias",
                                  "down_bias",  "gate_up_scales", "down_scales",
                                  "activation", "alpha",          "limit"};
inline constexpr std::array kLayerOptions{"bias", "out", "capacity", "max_tokens", "keep"};
inline constexpr std::array kLayerGradients{"x",    "topk_weights", "gate_up",
                                            "down", "gate_up_bias", "down_bias"};
// This is declared in ferry_ep/rules.py.
inline constexpr std::array kRules{"to_ranks", "counts", "all_weights",
                                   "order",    "block",  "max_tokens"};
// This is declared in ferry_ep/signals.py.
inline constexpr std::array kSignals{"counters", "block_rows", "threshold", "num_sms"};
// This is declared in ferry_ep/results.py. The binding passes the fields to its constructor.
inline constexpr std::array kDispatched{"x",    "counts",  "weights",    "topk_idx",
                                        "plan", "dropped", "host_counts"};

// Reads a named tuple that has these fields. It borrows the tuple, which must outlive it.
template <const auto& kFields>
class Record {
 public:
  // A field's name, turned into its position by the compiler. An unknown name does not compile.
  struct Field {
    consteval Field(const char* field_name)  // NOLINT(google-explicit-constructor)
        : name(field_name) {
      while (std::string_view(kFields.at(index)) != name) ++index;
    }
    const char* name;
    size_t index = 0;
  };

  static bool fits(nb::handle value) {
    return nb::isinstance<nb::tuple>(value) && nb::len(value) == kFields.size();
  }
  explicit Record(nb::handle tuple) : tuple_(tuple) {
    if (!fits(tuple)) throw nb::type_error("a named tuple has the wrong number of fields");
  }

  nb::handle operator[](Field field) const {
    return PyTuple_GetItem(tuple_.ptr(), static_cast<Py_ssize_t>(field.index));
  }
  [[nodiscard]] bool has(Field field) const { return !(*this)[field].is_none(); }

 private:
  nb::handle tuple_;
};

using DispatchOptions = Record<kDispatchOptions>;
using CombineOptions = Record<kCombineOptions>;
using RoutingTables = Record<kRoutingTables>;
using PlanTables = Record<kPlanTables>;
using DenseRouting = Record<kDenseRouting>;
using MlpsRecord = Record<kMlps>;
using LayerOptions = Record<kLayerOptions>;
using LayerGradients = Record<kLayerGradients>;
using RulesRecord = Record<kRules>;
using SignalsRecord = Record<kSignals>;

}  // namespace ferry::binding
