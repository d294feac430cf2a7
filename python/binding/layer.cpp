// The fused layer and its backward pass. Python allocates their results.
#include "communicator.h"
#include "values.h"

namespace ferry::binding {

ferry_mlps Communicator::read_mlps(PendingOp& pending, MlpsRecord mlps) {
  return {.gate_up = view(pending, mlps["gate_up"], "gate_up"),
          .down = view(pending, mlps["down"], "down"),
          .gate_up_bias = view_if_given(pending, mlps["gate_up_bias"], "gate_up_bias"),
          .down_bias = view_if_given(pending, mlps["down_bias"], "down_bias"),
          .gate_up_scales = view_if_given(pending, mlps["gate_up_scales"], "gate_up_scales"),
          .down_scales = view_if_given(pending, mlps["down_scales"], "down_scales"),
          .activation = choice(mlps["activation"], "activation",
                               std::array{"swiglu", "geglu", "geglu_tanh", "clamped_swiglu"}),
          .alpha = nb::cast<float>(mlps["alpha"]),
          .limit = nb::cast<float>(mlps["limit"])};
}

nb::object Communicator::experts(nb::handle x, nb::handle ids, nb::handle weights, nb::handle mlps,
                                 nb::handle given) {
  const LayerOptions options(given);
  PendingOp pending{FERRY_OP_DISPATCH, stream()};
  ferry_experts_args args{.size = sizeof args, .has_capacity = options.has("capacity") ? 1 : 0};
  read_or_refuse(pending, args.has_capacity == 0, [&] {
    args.x = view(pending, x, "x");
    args.topk_idx = view(pending, ids, "topk_idx");
    args.topk_weights = view(pending, weights, "topk_weights");
    args.mlps = read_mlps(pending, MlpsRecord(mlps));
    args.bias = view_if_given(pending, options["bias"], "bias");
    args.out = view(pending, options["out"], "out", Framework::Need::kWritable);
    args.keep = truth(options["keep"]) ? 1 : 0;
    if (args.has_capacity != 0)
      args.capacity = integer<int64_t>(options["capacity"], "capacity", 0);
    args.max_tokens = integer<int32_t>(options["max_tokens"], "max_tokens", 0);
    args.allocator = pending.tensors->allocator();
  });
  ferry_experts_result result{.size = sizeof result};
  return operate(
      pending, [&] { return ferry_experts(handle_, &args, pending.stream, &result); },
      [&]() -> nb::object {
        if (args.keep == 0) return nb::none();
        Tensors& tensors = *pending.tensors;
        tensors.adopt(FERRY_OUTPUT_X, expose(result.rows_block), result.rows);
        return nb::make_tuple(new_plan(pending, result.plan, pending.stream),
                              tensors.output(FERRY_OUTPUT_X),
                              tensors.output(FERRY_OUTPUT_GATE_AND_UP));
      });
}

void Communicator::experts_backward(nb::handle gradient, nb::handle plan, nb::handle rows,
                                    nb::handle gate_and_up, nb::handle mlps, nb::handle given) {
  const LayerGradients wanted(given);
  PendingOp pending{FERRY_OP_DISPATCH, stream()};
  ferry_experts_backward_args args{.size = sizeof args};
  read_or_refuse(pending, false, [&] {
    args.gradient = view(pending, gradient, "gradient");
    args.plan = borrow_plan(pending, plan);
    args.rows = view_if_given(pending, rows, "rows");
    args.gate_and_up = view(pending, gate_and_up, "gate_and_up");
    args.mlps = read_mlps(pending, MlpsRecord(mlps));
    const auto output = [&](LayerGradients::Field field) {
      return view_if_given(pending, wanted[field], field.name, Framework::Need::kWritable);
    };
    args.of_x = output("x");
    args.of_topk_weights = output("topk_weights");
    args.of_gate_up = output("gate_up");
    args.of_down = output("down");
    args.of_gate_up_bias = output("gate_up_bias");
    args.of_down_bias = output("down_bias");
    args.allocator = pending.tensors->allocator();
  });
  operate(
      pending, [&] { return ferry_experts_backward(handle_, &args, pending.stream); },
      [] { return true; });
}

}  // namespace ferry::binding
