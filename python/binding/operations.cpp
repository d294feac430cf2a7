// Dispatch and combine: Python's arguments in, the framework's tensors out.
#include "communicator.h"
#include "core/formats.h"
#include "core/limits.h"
#include "values.h"

namespace ferry::binding {
namespace {

constexpr auto kFormatNames = [] {
  std::array<const char*, kWireFormats.size()> names{};
  std::ranges::transform(kWireFormats, names.begin(), &WireFormat::name);
  return names;
}();

bool is_sequence(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
}

template <class Options>
int32_t num_sms_of(Options options) {
  return options.has("num_sms") ? integer<int32_t>(options["num_sms"], "num_sms", 1) : 0;
}

// Reads the options that are not tensors. In the C API zero means the default, so a zero that the
// caller gave must be refused here.
void read_options(DispatchOptions options, ferry_dispatch_args& args) {
  if (options.has("layout")) {
    args.layout = choice(options["layout"], "layout", kLayoutNames);
    if (options.has("plan")) bad_input("a plan fixes the layout; pass none with it");
  }
  if (options.has("alignment")) {
    args.alignment = integer<int32_t>(options["alignment"], "alignment", 1, kMaxAlignment);
  }
  if (options.has("capacity")) {
    args.capacity = integer<int64_t>(options["capacity"], "capacity", 0, kMaxRows);
    args.has_capacity = 1;
  }
  if (options.has("quantize")) {
    args.quantize = 1 + choice(options["quantize"], "quantize", kFormatNames);
  }
  args.scale_layout =
      choice(options["scale_layout"], "scale_layout", std::array{"row", "column", "swizzled"});
  if (options.has("num_experts")) {
    args.num_experts = integer<int32_t>(options["num_experts"], "num_experts", 1);
  }
  args.outside_heap = truth(options["heap"]) ? 0 : 1;
  args.num_sms = num_sms_of(options);
}

int op_named(nb::handle operation) {
  return read_or_raise("refuse", [&] {
    return 1 + choice(operation, "operation", std::array{"dispatch", "combine"});
  });
}

}  // namespace

const Framework& Communicator::framework_of(nb::handle tensor, const char* name) {
  for (const Framework& framework : known_frameworks_) {
    if (framework.type().is(tensor.type())) return framework;
  }
  const nb::object adapter = frameworks_.attr("find")(tensor);
  if (adapter.is_none()) {
    bad_input(name, " is ", short_repr(tensor),
              ", but must be a torch tensor, a NumPy array or a Paddle tensor");
  }
  return known_frameworks_.emplace_back(tensor.type(), adapter, device_index_);
}

ferry_tensor Communicator::view(PendingOp& pending, nb::handle tensor, const char* name,
                                Framework::Need need) {
  const Framework& framework = framework_of(tensor, name);
  if (!pending.tensors) pending.tensors = std::make_unique<Tensors>(framework, interruption_);
  nb::object kept = nb::borrow(tensor);
  const ferry_tensor described = framework.view(kept, name, need);
  pending.tensors->keep(std::move(kept));
  if (need == Framework::Need::kWritable) pending.tensors->will_write(framework, tensor);
  return described;
}

ferry_tensor Communicator::view_if_given(PendingOp& pending, nb::handle tensor, const char* name,
                                         Framework::Need need) {
  return tensor.is_none() ? ferry_tensor{} : view(pending, tensor, name, need);
}

void Communicator::read_rules(PendingOp& pending, nb::handle given, ferry_dispatch_args& args) {
  if (given.is_none()) return;
  if (!RulesRecord::fits(given)) {
    bad_input("rules is ", short_repr(given), ", but must be a ferry_ep.Rules");
  }
  const RulesRecord rules(given);
  args.to_ranks = view_if_given(pending, rules["to_ranks"], "to_ranks");
  args.counts = view_if_given(pending, rules["counts"], "counts");
  args.rules.all_weights = truth(rules["all_weights"]) ? 1 : 0;
  args.rules.order = choice(rules["order"], "order", std::array{"rank", "last_slot"});
  if (rules.has("block")) args.rules.block = integer<int32_t>(rules["block"], "block", 1);
  if (rules.has("max_tokens")) {
    args.rules.max_tokens = integer<int32_t>(rules["max_tokens"], "max_tokens", 0);
  }
}

void Communicator::read_signals(PendingOp& pending, nb::handle given, ferry_combine_args& args) {
  if (!SignalsRecord::fits(given)) bad_input("signals must be a ferry_ep.Signals");
  const SignalsRecord signals(given);
  args.signals = view(pending, signals["counters"], "signals", Framework::Need::kSignalled);
  args.signal_threshold = integer<int32_t>(signals["threshold"], "the signals' threshold", 1);
  if (signals.has("block_rows"))
    args.signal_rows = integer<int32_t>(signals["block_rows"], "the signals' block_rows", 1);
  if (signals.has("num_sms"))
    args.signal_sms = integer<int32_t>(signals["num_sms"], "the signals' num_sms", 1);
}

const ferry_plan* Communicator::borrow_plan(PendingOp& pending, nb::handle plan) const {
  if (!nb::isinstance<Plan>(plan))
    bad_input("plan is ", short_repr(plan), ", but must come from dispatch");
  const Plan& native = nb::cast<const Plan&>(plan);
  if (native.device_index != device_index_) bad_input("the plan was made on another device");
  if (!native.written) bad_input("the plan's dispatch still awaits its wait() or hook, or failed");
  pending.plan = nb::borrow(plan);
  pending.tensors->keep(native.sent);
  if (!native.received.is_none()) pending.tensors->keep(native.received);
  if (native.streams[0] != pending.stream || native.streams[1] != pending.stream) {
    const Framework& framework = pending.tensors->framework();
    framework.share_with_current_stream(native.sent);
    if (!native.received.is_none()) framework.share_with_current_stream(native.received);
  }
  return &native.plan;
}

ferry_dispatch_args Communicator::dispatch_args(PendingOp& pending, nb::handle x, nb::handle ids,
                                                nb::handle weights, DispatchOptions options,
                                                bool copy) {
  ferry_dispatch_args args{.size = sizeof args};
  read_or_refuse(pending, !options.has("capacity") && !options.has("plan"), [&] {
    read_options(options, args);
    const bool pair = is_sequence(x);
    if (pair && nb::len(x) != 2) {
      bad_input("x is a sequence of ", nb::len(x),
                ", but must be a tensor or a (data, scales) pair");
    }
    const nb::object data = pair ? nb::object(x[0]) : nb::borrow(x);
    args.x = view(pending, data, "x");
    if (args.quantize == FERRY_QUANTIZE_NONE) pending.tensors->inherit_dtype(FERRY_OUTPUT_X, data);
    const nb::object scales = pair ? nb::object(x[1]) : nb::none();
    const auto scales_need = args.scale_layout == FERRY_SCALES_SWIZZLED
                                 ? Framework::Need::kRows
                                 : Framework::Need::kAnyStrides;
    if (!scales.is_none()) {
      args.scales = view(pending, scales, "scales", scales_need);
      if (!framework_of(scales, "scales").adapter().is(pending.tensors->framework().adapter())) {
        bad_input("x and its scales come from different frameworks");
      }
      pending.tensors->inherit_dtype(FERRY_OUTPUT_SCALES, scales);
    }
    const nb::handle global_scale = options["global_scale"];
    args.global_scale =
        view_if_given(pending, global_scale, "global_scale", Framework::Need::kScalarOrVector);
    args.topk_idx = view_if_given(pending, ids, "topk_idx");
    args.topk_weights = view_if_given(pending, weights, "topk_weights");
    read_rules(pending, options["rules"], args);
    args.waited = view_if_given(pending, options["waited"], "waited", Framework::Need::kWritable);
    args.overflow =
        view_if_given(pending, options["overflow"], "overflow", Framework::Need::kWritable);
    args.no_drops = partial_ ? 0 : 1;  // Python flags drops only under a partial placement.
    if (options.has("plan")) args.plan = borrow_plan(pending, options["plan"]);
    args.allocator = pending.tensors->allocator();

    // The caller may change x after the send half, so copy it if the receive half would read it.
    int late = 0;
    if (copy) {  // The status is ignored: the dispatch itself reports bad arguments.
      invoke([&] {
        ferry_dispatch_reads_late(handle_, &args, &late);
        return FERRY_OK;
      });
    }
    if (late == 0) return;
    const nb::object clone = pending.tensors->framework().adapter().attr("clone");
    args.x = view(pending, clone(data), "x");
    if (!scales.is_none()) args.scales = view(pending, clone(scales), "scales", scales_need);
    if (global_scale.is_none()) return;
    const nb::object copied =
        framework_of(global_scale, "global_scale").adapter().attr("clone")(global_scale);
    args.global_scale = view(pending, copied, "global_scale", Framework::Need::kScalarOrVector);
  });
  return args;
}

ferry_combine_args Communicator::combine_args(PendingOp& pending, nb::handle x, nb::handle plan,
                                              CombineOptions options, bool in_halves) {
  ferry_combine_args args{.size = sizeof args};
  read_or_refuse(pending, false, [&] {
    const bool signalled = options.has("signals");
    args.x =
        view(pending, x, "x", signalled ? Framework::Need::kSignalled : Framework::Need::kRows);
    if (signalled) read_signals(pending, options["signals"], args);
    args.plan = borrow_plan(pending, plan);
    args.unweighted = truth(options["weighted"]) ? 0 : 1;
    args.outside_heap = truth(options["heap"]) ? 0 : 1;
    args.num_sms = num_sms_of(options);
    args.snapshot = truth(options["snapshot"]) ? 1 : 0;
    args.extra = view_if_given(pending, options["extra"], "extra");
    args.extra_out =
        view_if_given(pending, options["extra_out"], "extra_out", Framework::Need::kWritable);
    const nb::handle bias = options["bias"];
    const nb::tuple biases = is_sequence(bias) ? nb::tuple(bias) : nb::make_tuple(bias);
    if (biases.size() > 2) bad_input("there are ", biases.size(), " biases, but the limit is 2");
    for (size_t i = 0; i < biases.size(); ++i) {
      if (biases[i].is_none()) continue;
      // A copy made now would miss a bias that is computed between the halves.
      args.bias[i] = view(pending, biases[i], "bias",
                          in_halves ? Framework::Need::kAnyStrides : Framework::Need::kRows);
    }
    if (options.has("out")) {
      args.out = view(pending, options["out"], "out", Framework::Need::kWritable);
      pending.tensors->supply(FERRY_OUTPUT_X, nb::borrow(options["out"]));
    }
    args.topk_idx = view_if_given(pending, options["topk_idx"], "topk_idx");
    args.topk_weights = view_if_given(pending, options["topk_weights"], "topk_weights");
    args.waited = view_if_given(pending, options["waited"], "waited", Framework::Need::kWritable);
    args.allocator = pending.tensors->allocator();
  });
  return args;
}

// `stream` is that of the receive half.
nb::object Communicator::new_plan(const PendingOp& pending, const ferry_plan& plan,
                                  ferry_stream stream) const {
  return nb::cast(Plan{plan,
                       pending.tensors->output(FERRY_OUTPUT_PLAN_SENT),
                       pending.tensors->output(FERRY_OUTPUT_PLAN_RECEIVED),
                       device_index_,
                       {pending.stream, stream}});
}

nb::object Communicator::dispatched(PendingOp& pending, const ferry_dispatch_result& result,
                                    ferry_stream stream) const {
  Tensors& tensors = *pending.tensors;
  Block scales = expose(result.scales_block);  // It is freed even if wrapping `x` raises.
  tensors.adopt(FERRY_OUTPUT_X, expose(result.x_block), result.x);
  tensors.adopt(FERRY_OUTPUT_SCALES, std::move(scales), result.scales);
  nb::object x = tensors.output(FERRY_OUTPUT_X);
  if (result.scales.ndim != 0) x = nb::make_tuple(x, tensors.output(FERRY_OUTPUT_SCALES));
  if (!pending.plan.is_valid()) pending.plan = new_plan(pending, result.plan, stream);
  nb::object host_counts = nb::none();
  if (result.host_counts != nullptr) {
    nb::list counts;
    for (int local = 0; local < result.plan.local_experts; ++local)
      counts.append(result.host_counts[local]);
    host_counts = std::move(counts);
  }
  // The arguments are in the order of kDispatched. Python fills in `dropped`.
  return dispatched_type_(
      x, tensors.output(FERRY_OUTPUT_COUNTS), tensors.output(FERRY_OUTPUT_WEIGHTS),
      tensors.output(FERRY_OUTPUT_TOPK_IDX), pending.plan, nb::none(), host_counts);
}

nb::object Communicator::combined(PendingOp& pending, const ferry_combine_result& result) const {
  pending.tensors->adopt(FERRY_OUTPUT_X, expose(result.out_block), result.out);
  return pending.tensors->output(FERRY_OUTPUT_X);
}

nb::object Communicator::dispatch(nb::handle x, nb::handle ids, nb::handle weights,
                                  nb::handle options) {
  PendingOp pending{FERRY_OP_DISPATCH, stream()};
  const ferry_dispatch_args args =
      dispatch_args(pending, x, ids, weights, DispatchOptions(options));
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      pending, [&] { return ferry_dispatch(handle_, &args, pending.stream, &result); },
      [&] { return dispatched(pending, result, pending.stream); });
}

nb::object Communicator::combine(nb::handle x, nb::handle plan, nb::handle options) {
  PendingOp pending{FERRY_OP_COMBINE, stream()};
  const ferry_combine_args args = combine_args(pending, x, plan, CombineOptions(options), false);
  ferry_combine_result result{.size = sizeof result};
  return operate(
      pending, [&] { return ferry_combine(handle_, &args, pending.stream, &result); },
      [&] { return combined(pending, result); });
}

ferry_ticket Communicator::keep(ferry_ticket ticket, PendingOp& pending) {
  pending_.emplace(ticket, std::move(pending));
  return ticket;
}

ferry_ticket Communicator::dispatch_send(nb::handle x, nb::handle ids, nb::handle weights,
                                         nb::handle options, bool copy, nb::object guard) {
  PendingOp pending{.op = FERRY_OP_DISPATCH, .stream = stream(), .guard = std::move(guard)};
  const ferry_dispatch_args args =
      dispatch_args(pending, x, ids, weights, DispatchOptions(options), copy);
  ferry_ticket ticket = 0;
  return operate(
      pending, [&] { return ferry_dispatch_send(handle_, &args, pending.stream, &ticket); },
      [&] { return keep(ticket, pending); });
}

ferry_ticket Communicator::combine_send(nb::handle x, nb::handle plan, nb::handle options,
                                        nb::object guard) {
  PendingOp pending{.op = FERRY_OP_COMBINE, .stream = stream(), .guard = std::move(guard)};
  const ferry_combine_args args = combine_args(pending, x, plan, CombineOptions(options), true);
  ferry_ticket ticket = 0;
  return operate(
      pending, [&] { return ferry_combine_send(handle_, &args, pending.stream, &ticket); },
      [&] { return keep(ticket, pending); });
}

void Communicator::refuse(nb::handle operation, nb::handle reason, bool host_waits) {
  const int op = op_named(operation);
  const std::string text = text_of(reason);
  ferry_stream current = stream();
  invoke([&] { return ferry_refuse(handle_, op, host_waits ? 1 : 0, text.c_str(), current); });
}

void Communicator::abandon(nb::handle operation, nb::handle reason) {
  const int op = op_named(operation);
  const std::string text = text_of(reason);
  ferry_stream current = stream();
  invoke([&] { return ferry_abandon(handle_, op, 0, text.c_str(), current); });
}

// Takes an operation out of `pending_` for its next half, which runs on `stream`.
Communicator::PendingOp Communicator::resume(ferry_ticket ticket, ferry_stream stream) {
  require_no_signal_handler();
  auto found = pending_.extract(ticket);
  if (found.empty()) {
    raise(FERRY_ERROR_USAGE, "wait: this operation has failed, or its communicator is closed");
  }
  PendingOp& pending = found.mapped();
  if (const nb::object reason = pending.guard.is_none() ? nb::none() : pending.guard();
      !reason.is_none()) {
    const std::string text = text_of(reason);
    invoke([&] { return ferry_abandon(handle_, pending.op, ticket, text.c_str(), stream); });
  }
  pending.tensors->forget_allocator();
  if (pending.stream != stream) pending.tensors->share_with_current_stream();
  if (!pending.received) pending.tensors->mark_written();
  return std::move(pending);
}

nb::object Communicator::dispatch_reserve(ferry_ticket ticket) {
  ferry_stream current = stream();
  PendingOp pending = resume(ticket, current);
  PendingOp& kept = pending_.emplace(ticket, std::move(pending)).first->second;
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      kept, [&] { return ferry_dispatch_reserve(handle_, ticket, current, &result); },
      [&] {
        const bool plans = !kept.plan.is_valid();
        kept.reserved = dispatched(kept, result, current);
        if (plans) nb::cast<Plan&>(kept.plan).written = false;
        return kept.reserved;
      });
}

nb::object Communicator::dispatch_receive(ferry_ticket ticket) {
  ferry_stream current = stream();
  PendingOp pending = resume(ticket, current);
  ferry_dispatch_result result{.size = sizeof result};
  return operate(
      pending, [&] { return ferry_dispatch_receive(handle_, ticket, current, &result); },
      [&] {
        if (!pending.reserved.is_valid()) return dispatched(pending, result, current);
        nb::cast<Plan&>(pending.plan).written = true;
        return pending.reserved;
      });
}

nb::object Communicator::combine_receive(ferry_ticket ticket, bool keep_input) {
  // An earlier wait has received it, and was then interrupted.
  if (const auto kept = pending_.find(ticket); kept != pending_.end() && kept->second.received) {
    return kept->second.tensors->output(FERRY_OUTPUT_X);
  }
  ferry_stream current = stream();
  PendingOp pending = resume(ticket, current);
  ferry_combine_result result{.size = sizeof result};
  return operate(
      pending,
      [&] { return ferry_combine_receive(handle_, ticket, keep_input ? 1 : 0, current, &result); },
      [&] {
        nb::object out = combined(pending, result);
        pending.received = true;
        if (keep_input) keep(ticket, pending);
        return out;
      });
}

void Communicator::combine_release(ferry_ticket ticket) {
  if (!pending_.contains(ticket)) return;
  ferry_stream current = stream();
  const PendingOp pending = resume(ticket, current);
  invoke([&] { return ferry_combine_release(handle_, ticket, current); });
}

}  // namespace ferry::binding
