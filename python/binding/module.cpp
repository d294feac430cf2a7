// ferry_ep._native. Its types are written out in _native.pyi.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "communicator.h"
#include "config.h"
#include "declarations.h"
#include "probe.h"
#include "values.h"

namespace ferry::binding {
namespace {

using nb::literals::operator""_a;

ferry_config config_of(nb::handle ranks, const nb::dict& settings) {
  ferry_config config{.size = sizeof config, .ranks = integer<int32_t>(ranks, "world_size", 1)};
  read_settings(settings, config);
  return config;
}

void* pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(*-int-to-ptr)
}

void bind_sizes(nb::module_& module) {
  module.def("memory_needed", [](nb::handle ranks, const nb::dict& settings, nb::handle nodes) {
    const auto [config, node_count] = read_or_raise("memory_needed", [&] {
      return std::tuple{config_of(ranks, settings), integer<int32_t>(nodes, "nodes", 1)};
    });
    ferry_memory memory{.size = sizeof memory};
    int64_t link = 0;
    raise_unless_ok(ferry_memory_needed(&config, &memory));
    raise_unless_ok(ferry_link_memory_needed(&config, node_count, &link));
    nb::dict fields;
    fields["window_bytes"] = memory.window_bytes;
    fields["heap_bytes"] = memory.heap_bytes;
    fields["host_bytes"] = memory.host_bytes;
    fields["link_bytes"] = link;
    return fields;
  });
  module.def("window_needed", [](nb::handle ranks, const nb::dict& settings, nb::handle tokens,
                                 nb::handle row_bytes, nb::handle topk) {
    const auto [config, rows, width, slots] = read_or_raise("window_needed", [&] {
      return std::tuple{config_of(ranks, settings), integer<int64_t>(tokens, "tokens", 0),
                        integer<int64_t>(row_bytes, "row_bytes", 0),
                        integer<int32_t>(topk, "topk", 1)};
    });
    int64_t bytes = 0;
    raise_unless_ok(ferry_window_needed(&config, rows, width, slots, &bytes));
    return bytes;
  });
}

void bind_block(nb::module_& module) {
  nb::class_<Block>(module, "Block")
      .def_prop_ro("address", &Block::address)
      .def("to_dlpack", [](const Block& self, size_t bytes, int device_index, nb::handle owner) {
        return nb::ndarray<>(pointer(self.address()), {bytes}, owner, {}, nb::dtype<uint8_t>(),
                             device_index < 0 ? kDLCPU : kDLCUDA, std::max(device_index, 0));
      });
}

nb::dict info_of(Communicator& self) {
  ferry_info info{.size = sizeof info};
  self.invoke([&] { return ferry_get_info(self.handle(), &info); });
  nb::dict fields;
  fields["local_experts"] = info.local_experts;
  fields["num_sms"] = info.num_sms;
  fields["small_batch_sms"] = info.small_batch_sms;
  fields["copy_engine"] = info.copy_engine;
  fields["window_bytes"] = info.window_bytes;
  fields["heap_bytes"] = info.heap_bytes;
  fields["heap_used"] = info.heap_used;
  fields["host_bytes"] = info.host_bytes;
  fields["identity"] = info.identity;
  fields["refused"] = info.refused;
  fields["stuck"] = info.stuck != 0;
  fields["position"] = info.position;
  fields["rank_layout_sms"] = info.rank_layout_sms;
  fields["link_gb_per_s"] = info.link_gb_per_s;
  fields["heap_committed"] = info.heap_committed;
  fields["asleep"] = info.asleep != 0;
  fields["timeout"] = info.timeout;
  fields["gemm_engine"] = info.gemm_engine;
  nb::dict slow;
  slow["window"] = info.slow_calls.window;
  slow["schedule"] = info.slow_calls.schedule;
  slow["heap"] = info.slow_calls.heap;
  fields["slow_calls"] = nb::module_::import_("ferry_ep.results").attr("SlowCalls")(**slow);
  return fields;
}

ferry_path path_to(Communicator& self, int rank) {
  ferry_path path{.size = sizeof path};
  self.invoke([&] { return ferry_get_path(self.handle(), rank, &path); });
  return path;
}

nb::dict path_of(Communicator& self, int rank) {
  const ferry_path path = path_to(self, rank);
  nb::dict fields;
  fields["transport"] = path.transport;
  fields["via"] = path.via;
  fields["rdma"] = path.rdma != 0;
  return fields;
}

nb::object network_of(Communicator& self) {
  ferry_network network{.size = sizeof network};
  self.invoke([&] { return ferry_get_network(self.handle(), &network); });
  if (network.connections == 0) return nb::none();
  nb::dict fields;
  fields["library"] = network.library;
  fields["fallback"] = network.fallback;
  fields["memory"] = network.memory;
  fields["memory_bytes"] = network.memory_bytes;
  fields["connections"] = network.connections;
  fields["bytes_sent"] = network.bytes_sent;
  fields["messages_sent"] = network.messages_sent;
  fields["chunks_sent"] = network.chunks_sent;
  fields["chunks_received"] = network.chunks_received;
  fields["messages_refused"] = network.messages_refused;
  fields["proxy_seconds"] = network.proxy_seconds;
  fields["messages_put"] = network.messages_put;
  fields["slower"] = network.slower;
  return fields;
}

std::vector<uint8_t> lost_of(Communicator& self) {
  std::vector<uint8_t> lost(self.ranks());
  self.invoke([&] { return ferry_lost_ranks(self.handle(), lost.data()); });
  return lost;
}

// An argument that may be None must be declared so. A missing tensor then gets a UsageError.
void bind_local_kernels(nb::class_<Communicator>& type) {
  const auto plan = "plan"_a.none();
  const auto x = "x"_a.none();
  const auto ids = "topk_idx"_a.none();
  const auto counts = "counts"_a.none();
  const auto out = "out"_a.none();
  type.def("count_routing", &Communicator::count_routing, ids, "outputs"_a, "block"_a)
      .def("describe_plan", &Communicator::describe_plan, plan, counts, "outputs"_a,
           "tokens_per_rank"_a, "alignment"_a)
      .def("keep_own_slots", &Communicator::keep_own_slots, plan, "values"_a.none(), ids, out)
      .def("list_routes", &Communicator::list_routes, "routing"_a, "num_experts"_a, "ids"_a.none(),
           "weights"_a.none())
      .def("spread_routes", &Communicator::spread_routes, ids, "values"_a.none(), out)
      .def("map_arrivals", &Communicator::map_arrivals, plan, counts, "padded_counts"_a.none(),
           "arrivals"_a.none(), "local_map"_a.none())
      .def("gather_slots", &Communicator::gather_slots, plan, x, "tokens"_a.none(),
           "slot_rows"_a.none(), "fillers"_a.none(), out, "tokens_per_rank"_a.none())
      .def("copy_rows", &Communicator::copy_rows, plan, x, out)
      .def("to_int8", &Communicator::to_int8, x, counts, "scales"_a.none(), out)
      .def("weigh_rows", &Communicator::weigh_rows, plan, counts, x, "weights"_a, "others"_a.none(),
           "dots"_a.none())
      .def("zero_unused_rows", &Communicator::zero_unused_rows, plan, counts, x,
           "swizzled"_a = false);
}

void bind_heap(nb::class_<Communicator>& type) {
  type.def("allocate", &Communicator::allocate)
      .def("in_heap", [](Communicator& self, uintptr_t address) {
        return ferry_in_heap(self.handle(), pointer(address)) != 0;
      });
}

void bind_masks(nb::class_<Communicator>& type) {
  type.def("mask",
           [](Communicator& self, int32_t rank) {
             ferry_stream stream = self.stream();
             self.invoke([&] { return ferry_mask(self.handle(), rank, stream); });
           })
      .def("unmask",
           [](Communicator& self, const std::vector<int32_t>& ranks) {
             ferry_stream stream = self.stream();
             const auto count = static_cast<int32_t>(ranks.size());
             self.invoke([&] { return ferry_unmask(self.handle(), ranks.data(), count, stream); });
           })
      .def("masked_ranks", &Communicator::masked_ranks, "out"_a.none());
}

void bind_counters(nb::class_<Communicator>& type) {
  type.def("set_placement", &Communicator::set_placement, "table"_a.none(), "width"_a, "partial"_a)
      .def("expert_load",
           [](Communicator& self, bool reset) {
             std::vector<int64_t> load(self.num_experts());
             ferry_stream stream = self.stream();
             self.invoke([&] {
               return ferry_expert_load(self.handle(), load.data(), reset ? 1 : 0, stream);
             });
             return load;
           })
      .def("link_bytes", [](Communicator& self) {
        std::vector<int64_t> written(self.ranks());
        std::vector<int64_t> read(self.ranks());
        ferry_stream stream = self.stream();
        self.invoke(
            [&] { return ferry_link_bytes(self.handle(), written.data(), read.data(), stream); });
        return nb::make_tuple(written, read);
      });
}

void bind_communicator(nb::module_& module) {
  nb::class_<Communicator> type(module, "Communicator", nb::is_weak_referenceable());
  const auto x = "x"_a.none();
  const auto ids = "topk_idx"_a.none();
  const auto weights = "topk_weights"_a.none();
  const auto plan = "plan"_a.none();
  type.def(nb::init<int, int, nb::object, nb::object, const nb::dict&, nb::object>(), "rank"_a,
           "ranks"_a, "all_gather"_a, "poll"_a.none(), "settings"_a, "frameworks"_a)
      .def_prop_ro("device_index", &Communicator::device_index)
      .def("dispatch", &Communicator::dispatch, x, ids, weights, "options"_a)
      .def("dispatch_send", &Communicator::dispatch_send, x, ids, weights, "options"_a, "copy"_a,
           "guard"_a.none())
      .def("dispatch_reserve", &Communicator::dispatch_reserve)
      .def("dispatch_receive", &Communicator::dispatch_receive)
      .def("combine", &Communicator::combine, x, plan, "options"_a)
      .def("combine_send", &Communicator::combine_send, x, plan, "options"_a, "guard"_a.none())
      .def("combine_receive", &Communicator::combine_receive)
      .def("combine_release", &Communicator::combine_release)
      .def("experts", &Communicator::experts)
      .def("experts_backward", &Communicator::experts_backward, "gradient"_a, plan, "rows"_a.none(),
           "gate_and_up"_a, "mlps"_a, "gradients"_a)
      .def("refuse", &Communicator::refuse)
      .def("refuse_combine_send",
           [](Communicator& self, nb::handle reason) {
             self.refuse(nb::str("combine"), reason, false);
           })
      .def("abandon", &Communicator::abandon)
      .def("join_plan", &Communicator::join_plan)
      .def("check", &Communicator::check)
      .def("recover", &Communicator::recover)
      .def("sleep", &Communicator::sleep)
      .def("wake", &Communicator::wake)
      .def("close", &Communicator::close)
      .def("close_if_idle", &Communicator::close_if_idle)
      .def("info", &info_of)
      .def("node_of", [](Communicator& self, int rank) { return path_to(self, rank).node; })
      .def("path", &path_of)
      .def("network", &network_of)
      .def("lost", &lost_of);
  bind_local_kernels(type);
  bind_heap(type);
  bind_masks(type);
  bind_counters(type);
}

}  // namespace
}  // namespace ferry::binding

NB_MODULE(_native, module) {
  // torch keeps tensors, and so blocks, alive past the interpreter's end.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = ferry_version();
  module.def("has_cuda", [] { return ferry_has_cuda() != 0; });
  ferry::binding::bind_declarations(module);
  ferry::binding::bind_sizes(module);
  ferry::binding::bind_plans(module);
  ferry::binding::bind_block(module);
  ferry::binding::bind_probe(module);
  ferry::binding::bind_communicator(module);
}
