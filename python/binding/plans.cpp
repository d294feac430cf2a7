// A plan as plain data, which is how it passes through torch's operators.
#include <algorithm>
#include <cstring>

#include "communicator.h"
#include "values.h"

namespace ferry::binding {
namespace {

// The part of a plan that lies on the host. An operation that runs on the stream which allocated
// the tables need not record that stream with the framework.
struct PlanHeader {
  ferry_plan plan;
  int32_t device_index;
  int32_t written;
  std::array<ferry_stream, 2> streams;
};

std::array<int64_t, 2> table_bytes(const ferry_plan& plan) {
  int64_t sent = 0;
  int64_t received = 0;
  raise_unless_ok(ferry_plan_bytes(&plan, &sent, &received));
  return {sent, received};
}

nb::tuple parts_of(const Plan& self) {
  const PlanHeader head{self.plan, self.device_index, self.written ? 1 : 0, self.streams};
  return nb::make_tuple(nb::bytes(&head, sizeof head), self.sent, self.received);
}

}  // namespace

// The tables may have been copied since `parts_of`, as when activations are offloaded.
std::optional<Plan> Communicator::join_plan(const nb::bytes& bytes, nb::handle sent,
                                            nb::handle received) {
  PlanHeader head{};
  if (bytes.size() != sizeof head) return std::nullopt;
  std::memcpy(&head, bytes.data(), sizeof head);
  Plan joined{head.plan,         nb::borrow(sent), nb::borrow(received),
              head.device_index, head.streams,     head.written != 0};
  if (joined.device_index != device_index_) return joined;  // borrow_plan will refuse it.

  const auto [sent_bytes, received_bytes] = table_bytes(head.plan);
  // Without a capacity, the second table was allocated later and is a tensor of its own.
  const bool apart = head.plan.capacity < 0;
  PendingOp pending{0, nullptr};
  const auto address = [&](nb::handle table, int64_t size) {
    const ferry_tensor described = view(pending, table, "the plan");
    if (described.dtype != FERRY_UINT8 || described.ndim != 1 || described.shape[0] != size ||
        (size > 1 && described.strides[0] != 1) ||
        reinterpret_cast<uintptr_t>(described.data) % 16 != 0) {
      bad_input("a table is not as dispatch left it");
    }
    return static_cast<std::byte*>(described.data);
  };
  read_or_raise("plan", [&] {
    std::byte* first = address(sent, sent_bytes + (apart ? 0 : received_bytes));
    joined.plan.sent = first;
    joined.plan.received = apart ? address(received, received_bytes) : first + sent_bytes;
  });
  if (joined.plan.sent != head.plan.sent || joined.plan.received != head.plan.received) {
    joined.streams.fill(this);  // The copies' stream is unknown, and this equals none.
  }
  if (!apart) joined.received = nb::none();
  return joined;
}

void bind_plans(nb::module_& module) {
  nb::class_<Plan>(module, "Plan", "Where every row of one dispatch went.",
                   nb::is_weak_referenceable())
      .def_prop_ro("tokens", [](const Plan& self) { return self.plan.tokens; })
      .def_prop_ro("rows", [](const Plan& self) { return self.plan.rows; })
      .def_prop_ro("arrivals", [](const Plan& self) { return self.plan.arrivals; })
      .def_prop_ro("topk", [](const Plan& self) { return self.plan.columns; })
      .def_prop_ro("layout", [](const Plan& self) { return kLayoutNames.at(self.plan.layout); })
      .def_prop_ro("capacity",
                   [](const Plan& self) {
                     return self.plan.capacity < 0 ? nb::none() : nb::cast(self.plan.capacity);
                   })
      .def_prop_ro("local_experts", [](const Plan& self) { return self.plan.local_experts; })
      .def_prop_ro("has_weights", [](const Plan& self) { return self.plan.has_weights != 0; })
      .def_prop_ro("wide_ids",
                   [](const Plan& self) { return self.plan.index_dtype == FERRY_INT64; })
      .def_rw("returned_weights", &Plan::returned_weights)
      .def_rw("zeroed", &Plan::zeroed, nb::for_setter(nb::arg("value").none()))
      .def("detach", [](nb::handle self) { return nb::borrow(self); })
      .def("_with_rows",
           [](Plan self, int64_t rows) {
             self.plan.rows = std::clamp<int64_t>(rows, 0, self.plan.rows);
             return self;
           })
      .def("parts", &parts_of);
  module.def("plan_bytes",
             [](int ranks, int width, bool by_rank, int topk, int64_t tokens, int64_t arrivals) {
               const auto [sent, received] =
                   table_bytes({.tokens = tokens,
                                .arrivals = arrivals,
                                .ranks = ranks,
                                .topk = topk,
                                .experts_per_rank = width,
                                .layout = by_rank ? FERRY_LAYOUT_RANK : FERRY_LAYOUT_EXPERT});
               return nb::make_tuple(sizeof(PlanHeader), sent + received);
             });
}

}  // namespace ferry::binding
