// Dispatch and combine: Python's arguments in, the framework's tensors out.
#include "communicator.h"
#include "values.h"

namespace ferry::binding {
namespace {

// Positions in the tuples of options that communicator.py builds.
constexpr int kLayout = 0, kAlignment = 1, kCapacity = 2, kQuantize = 3, kScaleLayout = 4,
              kPlan = 5, kNumExperts = 6, kRules = 7, kDispatchWaited = 8, kHeap = 9;
constexpr int kWeighted = 0, kBias = 1, kOut = 2, kIds = 3, kWeights = 4, kCombineWaited = 5,
              kCombineHeap = 6;
// And in a ferry_ep.Rules.
constexpr int kToRanks = 0, kCounts = 1, kAllWeights = 2, kOrder = 3, kBlock = 4, kMaxTokens = 5,
              kRuleCount = 6;

bool is_sequence(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
}

void read_options(const nb::tuple& options, ferry_dispatch_args& args) {
  const auto given = [&](int index) { return !options[index].is_none(); };
  if (given(kLayout))
    args.layout = choice(options[kLayout], "layout", {"expert", "rank", "masked"});
  if (given(kLayout) && given(kPlan)) bad_input("a plan fixes the layout; pass none with it");
  if (given(kAlignment)) args.alignment = integer<int32_t>(options[kAlignment], "alignment", 1);
  if (given(kCapacity)) args.capacity = integer<int64_t>(options[kCapacity], "capacity", 0);
  args.has_capacity = given(kCapacity) ? 1 : 0;
  if (given(kQuantize)) {
    args.quantize = 1 + choice(options[kQuantize], "quantize", {"fp8", "fp8_pow2", "fp8_ue8m0"});
  }
  args.outside_heap = static_cast<bool>(nb::bool_(options[kHeap])) ? 0 : 1;
  args.scale_layout = choice(options[kScaleLayout], "scale_layout", {"row", "column"});
  if (given(kNumExperts))
    args.num_experts = integer<int32_t>(options[kNumExperts], "num_experts", 1);
}

int op_named(nb::handle operation) {
  return local("refuse",
               [&] { return 1 + choice(operation, "operation", {"dispatch", "combine"}); });
}

}  // namespace

const Framework& Communicator::framework_of(nb::handle tensor, const char* name) {
  for (const Framework& framework : known_) {
    if (framework.type().is(tensor.type())) return framework;
  }
  const nb::object adapter = frameworks_.attr("find")(tensor);
  if (adapter.is_none()) {
    bad_input(name, " is ", shown(tensor),
              ", but must be a torch tensor, a NumPy array or a Paddle tensor");
  }
  return known_.emplace_back(tensor.type(), adapter, device_index_);
}

ferry_tensor Communicator::view(Flight& flight, nb::handle tensor, const char* name,
                                Framework::Need need) {
  const Framework& framework = framework_of(tensor, name);
  if (!flight.tensors) flight.tensors = std::make_unique<Tensors>(framework, interruption_);
  nb::object kept = nb::borrow(tensor);
  const ferry_tensor seen = framework.view(kept, name, need);
  flight.tensors->keep(std::move(kept));
  if (need == Framework::Need::kWritable) flight.tensors->will_write(framework, tensor);
  return seen;
}

ferry_tensor Communicator::view_if_given(Flight& flight, nb::handle tensor, const char* name,
                                         Framework::Need need) {
  return tensor.is_none() ? ferry_tensor{} : view(flight, tensor, name, need);
}

void Communicator::read_rules(Flight& flight, nb::handle given, ferry_dispatch_args& args) {
  if (given.is_none()) return;
  if (!nb::isinstance<nb::tuple>(given) || nb::len(given) != kRuleCount) {
    bad_input("rules is ", shown(given), ", but must be a ferry_ep.Rules");
  }
  const auto rules = nb::borrow<nb::tuple>(given);
  args.to_ranks = view_if_given(flight, rules[kToRanks], "to_ranks");
  args.counts = view_if_given(flight, rules[kCounts], "counts");
  args.rules.all_weights = static_cast<bool>(nb::bool_(rules[kAllWeights])) ? 1 : 0;
  args.rules.order = choice(rules[kOrder], "order", {"rank", "last_slot"});
  if (!rules[kBlock].is_none()) args.rules.block = integer<int32_t>(rules[kBlock], "block", 1);
  if (!rules[kMaxTokens].is_none())
    args.rules.max_tokens = integer<int32_t>(rules[kMaxTokens], "max_tokens", 0);
}

const ferry_plan* Communicator::borrow_plan(Flight& flight, nb::handle plan) const {
  if (!nb::isinstance<Plan>(plan))
    bad_input("plan is ", shown(plan), ", but must come from dispatch");
  const Plan& native = nb::cast<const Plan&>(plan);
  if (native.device_index != device_index_) bad_input("the plan was made on another device");
  flight.plan = nb::borrow(plan);
  flight.tensors->keep(native.sent);
  if (!native.received.is_none()) flight.tensors->keep(native.received);
  if (native.streams[0] != flight.stream || native.streams[1] != flight.stream) {
    const nb::object share =
        flight.tensors->framework().adapter().attr("share_with_current_stream");
    share(native.sent);
    if (!native.received.is_none()) share(native.received);
  }
  return &native.plan;
}

// Whatever is wrong with this rank's arguments, its peers must not be left waiting.
template <class Read>
void Communicator::read_or_refuse(const Flight& flight, bool host_waits, Read read) {
  std::string reason;
  try {
    return read();
  } catch (const BadInput& error) {
    reason = error.what();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    reason = words_of(error.value());
  }
  invoke([&] {
    return ferry_refuse(handle_, flight.op, host_waits ? 1 : 0, reason.c_str(), flight.stream);
  });
}

ferry_dispatch_args Communicator::dispatch_args(Flight& flight, nb::handle x, nb::handle ids,
                                                nb::handle weights, const nb::tuple& options,
                                                bool copy) {
  ferry_dispatch_args args{.size = sizeof args};
  read_or_refuse(flight, options[kCapacity].is_none() && options[kPlan].is_none(), [&] {
    read_options(options, args);
    const bool pair = is_sequence(x);
    if (pair && nb::len(x) != 2) {
      bad_input("x is a sequence of ", nb::len(x),
                ", but must be a tensor or a (data, scales) pair");
    }
    const nb::object data = pair ? nb::object(x[0]) : nb::borrow(x);
    args.x = view(flight, data, "x");
    if (args.quantize == FERRY_QUANTIZE_NONE) flight.tensors->inherit_dtype(FERRY_OUTPUT_X, data);
    if (pair) {
      const nb::object scales = x[1];
      args.scales = view(flight, scales, "scales", Framework::Need::kAnyStrides);
      if (!framework_of(scales, "scales").adapter().is(flight.tensors->framework().adapter())) {
        bad_input("x and its scales come from different frameworks");
      }
      flight.tensors->inherit_dtype(FERRY_OUTPUT_SCALES, scales);
    }
    args.topk_idx = view_if_given(flight, ids, "topk_idx");
    args.topk_weights = view_if_given(flight, weights, "topk_weights");
    read_rules(flight, options[kRules], args);
    args.waited =
        view_if_given(flight, options[kDispatchWaited], "waited", Framework::Need::kWritable);
    args.no_drops = partial_ ? 0 : 1;  // Python flags drops only under a partial placement.
    if (!options[kPlan].is_none()) args.plan = borrow_plan(flight, options[kPlan]);
    args.allocator = flight.tensors->allocator();

    int late = 0;
    if (copy) {  // If the arguments are bad, the dispatch itself says so.
      invoke([&] {
        ferry_dispatch_reads_late(handle_, &args, &late);
        return FERRY_OK;
      });
    }
    if (late == 0) return;
    const nb::object clone = flight.tensors->framework().adapter().attr("clone");
    args.x = view(flight, clone(data), "x");
    if (pair) args.scales = view(flight, clone(x[1]), "scales", Framework::Need::kAnyStrides);
  });
  return args;
}

ferry_combine_args Communicator::combine_args(Flight& flight, nb::handle x, nb::handle plan,
                                              const nb::tuple& options, bool in_halves) {
  ferry_combine_args args{.size = sizeof args};
  read_or_refuse(flight, false, [&] {
    args.x = view(flight, x, "x");
    args.plan = borrow_plan(flight, plan);
    args.unweighted = static_cast<bool>(nb::bool_(options[kWeighted])) ? 0 : 1;
    args.outside_heap = static_cast<bool>(nb::bool_(options[kCombineHeap])) ? 0 : 1;
    const nb::object bias = options[kBias];
    const nb::tuple biases = is_sequence(bias) ? nb::tuple(bias) : nb::make_tuple(bias);
    if (biases.size() > 2) bad_input("there are ", biases.size(), " biases, but the limit is 2");
    for (size_t i = 0; i < biases.size(); ++i) {
      if (biases[i].is_none()) continue;
      // A copy made now would miss a bias that is computed between the halves.
      args.bias[i] = view(flight, biases[i], "bias",
                          in_halves ? Framework::Need::kAnyStrides : Framework::Need::kRows);
    }
    if (!options[kOut].is_none()) {
      args.out = view(flight, options[kOut], "out", Framework::Need::kWritable);
      flight.tensors->supply(FERRY_OUTPUT_X, options[kOut]);
    }
    args.topk_idx = view_if_given(flight, options[kIds], "topk_idx");
    args.topk_weights = view_if_given(flight, options[kWeights], "topk_weights");
    args.waited =
        view_if_given(flight, options[kCombineWaited], "waited", Framework::Need::kWritable);
    args.allocator = flight.tensors->allocator();
  });
  return args;
}

nb::tuple Communicator::dispatched(Flight& flight, const ferry_dispatch_result& result,
                                   ferry_stream stream) const {
  Tensors& tensors = *flight.tensors;
  Block scales = expose(result.scales_block);  // Freed even if wrapping `x` raises.
  tensors.adopt(FERRY_OUTPUT_X, expose(result.x_block), result.x);
  tensors.adopt(FERRY_OUTPUT_SCALES, std::move(scales), result.scales);
  nb::object x = tensors.output(FERRY_OUTPUT_X);
  if (result.scales.ndim != 0) x = nb::make_tuple(x, tensors.output(FERRY_OUTPUT_SCALES));
  if (!flight.plan.is_valid()) {
    flight.plan = nb::cast(Plan{result.plan,
                                tensors.output(FERRY_OUTPUT_PLAN_SENT),
                                tensors.output(FERRY_OUTPUT_PLAN_RECEIVED),
                                device_index_,
                                {flight.stream, stream}});
  }
  nb::object host_counts = nb::none();
  if (result.host_counts != nullptr) {
    nb::list counts;
    for (int local = 0; local < result.plan.local_experts; ++local)
      counts.append(result.host_counts[local]);
    host_counts = std::move(counts);
  }
  return nb::make_tuple(x, tensors.output(FERRY_OUTPUT_COUNTS),
                        tensors.output(FERRY_OUTPUT_WEIGHTS), tensors.output(FERRY_OUTPUT_TOPK_IDX),
                        flight.plan, host_counts);
}

nb::object Communicator::combined(Flight& flight, const ferry_combine_result& result) const {
  flight.tensors->adopt(FERRY_OUTPUT_X, expose(result.out_block), result.out);
  return flight.tensors->output(FERRY_OUTPUT_X);
}

nb::tuple Communicator::dispatch(nb::handle x, nb::handle ids, nb::handle weights,
                                 const nb::tuple& options) {
  Flight flight{FERRY_OP_DISPATCH, stream()};
  const ferry_dispatch_args args = dispatch_args(flight, x, ids, weights, options);
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      flight, [&] { return ferry_dispatch(handle_, &args, flight.stream, &result); },
      [&] { return dispatched(flight, result, flight.stream); });
}

nb::object Communicator::combine(nb::handle x, nb::handle plan, const nb::tuple& options) {
  Flight flight{FERRY_OP_COMBINE, stream()};
  const ferry_combine_args args = combine_args(flight, x, plan, options, false);
  ferry_combine_result result{.size = sizeof result};
  return operate(
      flight, [&] { return ferry_combine(handle_, &args, flight.stream, &result); },
      [&] { return combined(flight, result); });
}

ferry_ticket Communicator::keep(ferry_ticket ticket, Flight& flight) {
  flights_.emplace(ticket, std::move(flight));
  return ticket;
}

ferry_ticket Communicator::dispatch_send(nb::handle x, nb::handle ids, nb::handle weights,
                                         const nb::tuple& options, bool copy, nb::object guard) {
  Flight flight{.op = FERRY_OP_DISPATCH, .stream = stream(), .guard = std::move(guard)};
  const ferry_dispatch_args args = dispatch_args(flight, x, ids, weights, options, copy);
  ferry_ticket ticket = 0;
  return operate(
      flight, [&] { return ferry_dispatch_send(handle_, &args, flight.stream, &ticket); },
      [&] { return keep(ticket, flight); });
}

ferry_ticket Communicator::combine_send(nb::handle x, nb::handle plan, const nb::tuple& options,
                                        nb::object guard) {
  Flight flight{.op = FERRY_OP_COMBINE, .stream = stream(), .guard = std::move(guard)};
  const ferry_combine_args args = combine_args(flight, x, plan, options, true);
  ferry_ticket ticket = 0;
  return operate(
      flight, [&] { return ferry_combine_send(handle_, &args, flight.stream, &ticket); },
      [&] { return keep(ticket, flight); });
}

void Communicator::refuse(nb::handle operation, nb::handle reason, bool host_waits) {
  const int op = op_named(operation);
  const std::string words = words_of(reason);
  ferry_stream current = stream();
  invoke([&] { return ferry_refuse(handle_, op, host_waits ? 1 : 0, words.c_str(), current); });
}

void Communicator::abandon(nb::handle operation, nb::handle reason) {
  const int op = op_named(operation);
  const std::string words = words_of(reason);
  ferry_stream current = stream();
  invoke([&] { return ferry_abandon(handle_, op, 0, words.c_str(), current); });
}

Communicator::Flight Communicator::resume(ferry_ticket ticket, ferry_stream stream) {
  require_no_signal_handler();
  auto found = flights_.extract(ticket);
  if (found.empty()) {
    raise(FERRY_ERROR_USAGE, "wait: this operation has failed, or its communicator is closed");
  }
  Flight& flight = found.mapped();
  if (const nb::object reason = flight.guard.is_none() ? nb::none() : flight.guard();
      !reason.is_none()) {
    const std::string words = words_of(reason);
    invoke([&] { return ferry_abandon(handle_, flight.op, ticket, words.c_str(), stream); });
  }
  if (flight.stream != stream) flight.tensors->share_with_current_stream();
  if (!flight.received) flight.tensors->mark_written();
  return std::move(flight);
}

nb::tuple Communicator::dispatch_reserve(ferry_ticket ticket) {
  ferry_stream current = stream();
  Flight flight = resume(ticket, current);
  Flight& kept = flights_.emplace(ticket, std::move(flight)).first->second;
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      kept, [&] { return ferry_dispatch_reserve(handle_, ticket, current, &result); },
      [&] { return dispatched(kept, result, current); });
}

nb::tuple Communicator::dispatch_receive(ferry_ticket ticket) {
  ferry_stream current = stream();
  Flight flight = resume(ticket, current);
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      flight, [&] { return ferry_dispatch_receive(handle_, ticket, current, &result); },
      [&] { return dispatched(flight, result, current); });
}

nb::object Communicator::combine_receive(ferry_ticket ticket, bool keep_input) {
  // An earlier wait has received it, and was then interrupted.
  if (const auto kept = flights_.find(ticket); kept != flights_.end() && kept->second.received) {
    return kept->second.tensors->output(FERRY_OUTPUT_X);
  }
  ferry_stream current = stream();
  Flight flight = resume(ticket, current);
  ferry_combine_result result{.size = sizeof result};
  return operate(
      flight,
      [&] { return ferry_combine_receive(handle_, ticket, keep_input ? 1 : 0, current, &result); },
      [&] {
        nb::object out = combined(flight, result);
        flight.received = true;
        if (keep_input) keep(ticket, flight);
        return out;
      });
}

void Communicator::combine_release(ferry_ticket ticket) {
  if (!flights_.contains(ticket)) return;
  ferry_stream current = stream();
  const Flight flight = resume(ticket, current);
  invoke([&] { return ferry_combine_release(handle_, ticket, current); });
}

}  // namespace ferry::binding
