"""The operators in ``torch.ops.ferry``: what each runs, and the shapes that it gives.

A plan passes through them as three tensors, so that it lives exactly as long as its last user. Two
strings hold what is constant: ``ep`` names the engine (see ``registry.py``), and ``how`` holds the
call's options (see ``encoding.py``). An output that a call lacks is an empty tensor. Rows that are
yet to be quantised have no scales of their own, so ``scales`` is then their global scale.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ferry_ep import spare
from ferry_ep._native import plan_bytes
from ferry_ep.edits import EDITED_WEIGHTS, differ_in_value
from ferry_ep.engines import fake
from ferry_ep.engines.checks import split_pair
from ferry_ep.engines.host_plan import rows_needed
from ferry_ep.engines.interface import Engine
from ferry_ep.engines.outputs import Extent, Outputs, allocate
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.operators import checkpointing, join_plan
from ferry_ep.operators.encoding import (
    CombineConstants,
    DispatchConstants,
    RedispatchConstants,
    decode,
)
from ferry_ep.operators.registry import engine_of, geometry_of
from ferry_ep.options import CombineOptions, DispatchOptions
from ferry_ep.results import Dispatched
from ferry_ep.rules import Rules

UNORDERED = (
    f"Ferry cannot make the compiler of torch {torch.__version__} keep collectives in order. So "
    "each dispatch and combine breaks the graph, and fullgraph=True fails. To compile them, "
    "install a torch from 2.11 to 2.16"
)

Decorator = Callable[[Callable[..., Any]], None]
Tables = tuple[Tensor, Tensor, Tensor]
"""A plan's header, the table of what this rank sent, and the table of what it received."""


def define(name: str, schema: str) -> Any:
    # Each rank decides alone when Inductor records a CUDA graph, and no row moves while it records.
    # So the operators are kept out of those graphs.
    tags = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
    torch.library.define(f"ferry::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    return getattr(torch.ops.ferry, name).default


def keep_in_order(*collectives: Any) -> bool:
    """Makes a compiler keep these operators, and in their order, whatever uses their results.

    torch has no public way to ask for that, so this returns whether the private one is there.
    """
    try:
        from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
    except ImportError as error:
        warnings.warn(f"{UNORDERED} ({error})", stacklevel=1)
        return False
    for each in collectives:
        _register_effectful_op(each, _EffectType.ORDERED)
        checkpointing.hide_from_policy(each)
    return True


def kernel(name: str) -> Decorator:
    def register(body: Any) -> None:
        @torch.no_grad()
        def run(*args: Any) -> Any:
            # Where the graph breaks at an operator, the compiler would go on to trace its body.
            return outside_graph(lambda: body(*args))

        torch.library.impl(f"ferry::{name}", "default", run)

    return register


def fake_kernel(name: str) -> Decorator:
    def register(body: Any) -> None:
        def run(*args: Any) -> Any:
            checkpointing.save_next_node()
            return body(*args)

        torch.library.register_fake(f"ferry::{name}", run)

    return register


PLAN = "Tensor head, Tensor sent, Tensor received"

# Inductor fails on an operator with an effect that returns a tuple whose sizes depend on data.
dispatch = define(
    "dispatch",
    "(Tensor x, Tensor? scales, Tensor? topk_idx, Tensor? topk_weights, Tensor? to_ranks, "
    "Tensor? counts, SymInt? capacity, str ep, str how) -> Tensor[]",
)
redispatch = define(
    "redispatch",
    f"(Tensor x, Tensor? scales, Tensor anchor, {PLAN}, SymInt[] sizes, str ep, str how) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
combine = define(
    "combine",
    "(Tensor x, Tensor? bias, Tensor? second_bias, Tensor anchor, Tensor? returned_weights, "
    f"Tensor? topk_idx, Tensor? topk_weights, {PLAN}, SymInt tokens, str ep, str how) -> Tensor",
)
combine_backward = define(
    "combine_backward",
    f"(Tensor gradient, Tensor? x, {PLAN}, SymInt[] leading, str ep, bool weighted, bool heap, "
    "int? num_sms) -> (Tensor, Tensor)",
)
keep_own_slots = define(
    "keep_own_slots",
    f"(Tensor values, Tensor? topk_idx, {PLAN}, SymInt rows, SymInt topk, str ep) -> Tensor",
)
COMPILABLE = keep_in_order(dispatch, redispatch, combine, combine_backward)


def _filled(outputs: Outputs) -> tuple[Tensor, ...]:
    """Puts an empty tensor in place of each output that the call lacks."""
    return tuple(
        outputs.counts.new_empty(0, dtype=torch.float32) if each is None else each
        for each in outputs
    )


def tables_of(plan: Any, like: Tensor) -> Tables:
    """An engine's plan as tensors. ``join_plan`` is the inverse."""
    head, *tables = plan.parts()
    sent, received = (
        like.new_empty(0, dtype=torch.uint8) if each is None else each for each in tables
    )
    return torch.frombuffer(bytearray(head), dtype=torch.uint8).clone(), sent, received


def split_outputs(outputs: Sequence[Tensor]) -> tuple[Outputs, Tables, Tensor]:
    """Names what ``dispatch`` returns: the outputs, the plan and ``TensorPlan.host_totals``."""
    x, scales, counts, weights, topk_idx, head, sent, received, totals = outputs
    return Outputs(x, scales, counts, weights, topk_idx), (head, sent, received), totals


def _run_dispatch(
    engine: Engine,
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor | None,
    topk_weights: Tensor | None,
    options: DispatchOptions,
    zero_unused: bool,
) -> Dispatched:
    if options.quantize is not None:
        scales, options = None, options._replace(global_scale=scales)
    got = engine.dispatch(x if scales is None else (x, scales), topk_idx, topk_weights, options)
    if zero_unused and got.plan.capacity is not None:
        spare.zero(engine, got, options.scale_layout)
    return got


def _outputs_of(got: Dispatched) -> tuple[Tensor, ...]:
    x, scales = split_pair(got.x)
    # ``data`` has a version counter of its own, which is 0 whatever has written to the weights.
    weights = None if got.weights is None else got.weights.data
    return _filled(Outputs(x, scales, got.counts, weights, got.topk_idx))


@kernel("dispatch")
def _(
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor | None,
    topk_weights: Tensor | None,
    to_ranks: Tensor | None,
    counts: Tensor | None,
    capacity: int | None,
    ep: str,
    how: str,
) -> list[Tensor]:
    constants = decode(DispatchConstants, how)
    rules = Rules(
        to_ranks=to_ranks,
        counts=counts,
        all_weights=constants.all_weights,
        order=constants.order,
        block=constants.block,
        max_tokens=constants.max_tokens,
    )
    options = DispatchOptions(
        layout=constants.layout,
        alignment=constants.alignment,
        capacity=capacity,
        quantize=constants.quantize,
        scale_layout=constants.scale_layout,
        num_experts=constants.num_experts,
        rules=rules,
        heap=constants.heap,
        num_sms=constants.num_sms,
    )
    got = _run_dispatch(
        engine_of(ep), x, scales, topk_idx, topk_weights, options, constants.zero_unused
    )
    totals = [] if got.host_counts is None else [*got.host_counts, got.plan.arrivals]
    return [
        *_outputs_of(got),
        *tables_of(got.plan, x),
        torch.tensor(totals, dtype=torch.int64, device="cpu"),
    ]


def table_bytes(
    ranks: int, width: int, layout: str, topk: int, tokens: int, rows: int
) -> tuple[int, int]:
    """The size of a native plan's header, and that of its two tables together.

    The native module takes no symbolic size. The tables are linear in the sizes, so it is asked for
    the coefficients.
    """
    shape = (ranks, width, layout == "rank", int(topk))
    head, fixed = plan_bytes(*shape, 0, 0)
    each_token = plan_bytes(*shape, 1, 0)[1] - fixed
    each_arrival = plan_bytes(*shape, 0, 1)[1] - fixed
    return head, fixed + each_token * tokens + each_arrival * rows


@fake_kernel("dispatch")
def _(
    x: Tensor,
    scales: Tensor | None,
    topk_idx: Tensor | None,
    topk_weights: Tensor | None,
    to_ranks: Tensor | None,
    counts: Tensor | None,
    capacity: int | None,
    ep: str,
    how: str,
) -> list[Tensor]:
    geometry, constants = geometry_of(ep), decode(DispatchConstants, how)
    experts, layout = constants.num_experts, constants.layout
    width, local = geometry.experts_per_rank(experts), geometry.local_experts(experts)
    topk = 0 if topk_idx is None else topk_idx.shape[1]
    # A fake group's caller wants numbers to size a job with, in place of symbols.
    guess = geometry.is_fake and not constants.traced

    def unknown() -> Any:
        return 0 if guess else torch.library.get_ctx().new_dynamic_size()

    if capacity is not None:
        rows = capacity * local if layout == "masked" else capacity
    elif guess:
        load = fake.expected_load(geometry, experts, int(x.shape[0]), int(topk))
        rows = rows_needed(layout, constants.alignment or 1, *load)
    else:
        rows = unknown()
    wide = topk_idx is not None and topk_idx.dtype == torch.int64
    extent = Extent(layout, rows, capacity, local, topk, topk_weights is not None, wide)
    if geometry.route != "native":  # A HostPlan is all header.
        head, sent, received = unknown(), 0, 0
    elif capacity is not None and to_ranks is None:
        head, sent = table_bytes(geometry.ranks, width, layout, topk, x.shape[0], rows)
        received = 0
    else:
        head, _ = plan_bytes(1, 1, False, 1, 0, 0)
        sent, received = unknown(), unknown() if capacity is None else 0
    host = "meta" if x.is_meta else "cpu"  # A meta tensor's plan has no values either.
    return [
        *_filled(allocate(x, scales, extent, constants.quantize, constants.scale_layout)),
        x.new_empty(head, dtype=torch.uint8, device=host),
        x.new_empty(sent, dtype=torch.uint8),
        x.new_empty(received, dtype=torch.uint8),
        x.new_empty(local + 1 if capacity is None else 0, dtype=torch.int64, device=host),
    ]


def sizes_of(extent: Extent) -> list[int]:
    """The argument ``sizes`` of ``redispatch``. Its constants have the rest of the extent."""
    capacity = 0 if extent.capacity is None else extent.capacity
    return [extent.rows, capacity, extent.local_experts, extent.topk]


def _extent_of(sizes: Sequence[int], constants: RedispatchConstants) -> Extent:
    rows, capacity, local_experts, topk = sizes
    return Extent(
        layout=constants.layout,
        rows=rows,
        capacity=capacity if constants.has_capacity else None,
        local_experts=local_experts,
        topk=topk,
        has_weights=constants.has_weights,
        wide_ids=constants.wide_ids,
    )


@kernel("redispatch")
def _(x: Tensor, scales: Tensor | None, anchor: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *tables, _, ep, how = rest
    engine, constants = engine_of(ep), decode(RedispatchConstants, how)
    options = DispatchOptions(
        quantize=constants.quantize,
        scale_layout=constants.scale_layout,
        plan=join_plan(engine, *tables),
        heap=constants.heap,
        num_sms=constants.num_sms,
    )
    return _outputs_of(_run_dispatch(engine, x, scales, None, None, options, constants.zero_unused))


@fake_kernel("redispatch")
def _(x: Tensor, scales: Tensor | None, anchor: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, sizes, _, how = rest
    constants = decode(RedispatchConstants, how)
    extent = _extent_of(sizes, constants)
    return _filled(allocate(x, scales, extent, constants.quantize, constants.scale_layout))


def _edited(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor.is_inference() and tensor._version > 0


@kernel("combine")
def _(x: Tensor, bias: Tensor | None, second: Tensor | None, anchor: Tensor, *rest: Any) -> Any:
    returned, topk_idx, topk_weights, *tables, _, ep, how = rest
    engine, constants = engine_of(ep), decode(CombineConstants, how)
    plan = join_plan(engine, *tables)
    if returned is not None and (_edited(returned) or differ_in_value(returned, anchor, plan)):
        engine.refuse("combine", EDITED_WEIGHTS, False)
    options = CombineOptions(
        weighted=constants.weighted,
        bias=(bias, second),
        topk_idx=topk_idx,
        topk_weights=topk_weights,
        heap=constants.heap,
        num_sms=constants.num_sms,
    )
    return engine.combine(x, plan, options)


@fake_kernel("combine")
def _(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, returned, _, _, head, _, _, tokens, _, _ = rest
    # Only a trace can see an edit, because a compiler turns it into a new tensor. Inductor later
    # calls this with stand-ins that it has zeroed in place. No caller edits a plan's header, so an
    # edited header marks those.
    if _edited(returned) and not _edited(head):
        raise UsageError(f"combine: {EDITED_WEIGHTS}")
    return x.new_empty((tokens, x.shape[-1]))


@kernel("combine_backward")
def _(gradient: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """Gives the gradient of combine's rows and, if those rows are given, that of their weights."""
    *tables, leading, ep, weighted, heap, num_sms = rest
    engine = engine_of(ep)
    options = DispatchOptions(plan=join_plan(engine, *tables), heap=heap, num_sms=num_sms)
    got = _run_dispatch(engine, gradient, None, None, None, options, zero_unused=True)
    rows: Any = got.x
    dots = gradient.new_zeros(0 if x is None else got.plan.rows, dtype=torch.float32)
    if weighted and got.weights is not None:
        weights = got.weights.view(-1)
        engine.weigh_rows(got.plan, got.counts, rows, weights, x, None if x is None else dots)
    return rows.view(*leading, gradient.shape[1]), dots


@fake_kernel("combine_backward")
def _(gradient: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, leading, _, _, _, _ = rest
    rows = gradient.new_empty((*leading, gradient.shape[1]))
    return rows, gradient.new_empty(0 if x is None else math.prod(leading), dtype=torch.float32)


@fake_kernel("keep_own_slots")
def _(values: Tensor, topk_idx: Tensor | None, *rest: Any) -> Tensor:
    *_, rows, topk, _ = rest
    return values.new_empty((rows, topk))


@kernel("keep_own_slots")
def _(values: Tensor, topk_idx: Tensor | None, *rest: Any) -> Tensor:
    *tables, rows, topk, ep = rest
    engine, out = engine_of(ep), values.new_empty((rows, topk))
    engine.keep_own_slots(join_plan(engine, *tables), values.contiguous(), topk_idx, out)
    return out
