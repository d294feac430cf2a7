#include "declarations.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <span>

#include "core/formats.h"
#include "core/limits.h"
#include "records.h"

namespace ferry::binding {
namespace {

nb::list wire_formats() {
  nb::list formats;
  for (const WireFormat& format : kWireFormats) {
    nb::dict fields;
    fields["name"] = format.name;
    fields["source_dtype"] = format.source_dtype;
    fields["element_dtype"] = format.element_dtype;
    fields["packing"] = format.packing;
    fields["group"] = format.group;
    fields["scale_dtype"] = format.scale_dtype;
    fields["groups_per_scale"] = format.groups_per_scale;
    fields["unpacked_dtype"] = format.unpacked_dtype;
    fields["has_global_scale"] = format.has_global_scale;
    formats.append(fields);
  }
  return formats;
}

void require_fields(const std::string& record, const std::vector<std::string>& fields) {
  const std::map<std::string, std::span<const char* const>> records{
      {"DispatchOptions", kDispatchOptions},
      {"CombineOptions", kCombineOptions},
      {"RoutingTables", kRoutingTables},
      {"PlanTables", kPlanTables},
      {"DenseRouting", kDenseRouting},
      {"Mlps", kMlps},
      {"LayerOptions", kLayerOptions},
      {"LayerGradients", kLayerGradients},
      {"Rules", kRules},
      {"Signals", kSignals},
      {"Dispatched", kDispatched}};
  const auto found = records.find(record);
  if (found != records.end() && std::ranges::equal(found->second, fields)) return;
  const std::string message = "the fields of " + record +
                              " are not those that ferry_ep._native was built with. Change them "
                              "in python/binding/records.h too, and build it again";
  throw nb::import_error(message.c_str());
}

}  // namespace

void bind_declarations(nb::module_& module) {
  module.attr("MAX_TOPK") = kMaxTopk;
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("GEMM_BLOCK") = kGemmBlock;
  module.attr("MAX_ALIGNMENT") = kMaxAlignment;
  module.attr("MAX_DECODE_TOKENS") = kMaxDecodeTokens;
  module.attr("MAX_SIGNALS") = kMaxSignals;
  module.attr("MAX_IN_FLIGHT") = kMaxInFlight;
  module.def("wire_formats", &wire_formats);
  module.def("require_fields", &require_fields);
}

}  // namespace ferry::binding
