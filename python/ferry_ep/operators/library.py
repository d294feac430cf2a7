"""The operators in ``torch.ops.ferry``: what each runs, and the shapes that it gives.

A plan passes through them as three tensors, so that it lives exactly as long as its last user. Two
strings hold what is constant: ``ep`` the communicator's number and ``Geometry``, and ``how`` the
call's options. An output that a call lacks is an empty tensor.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch._higher_order_ops.effects
from torch import Tensor
from torch.utils import checkpoint

from ferry_ep import _native, spare
from ferry_ep.edits import EDITED_WEIGHTS, differ_in_value
from ferry_ep.engines import Geometry, fake
from ferry_ep.engines.host_plan import rows_needed
from ferry_ep.engines.outputs import Extent, Outputs, allocate
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import Torch
from ferry_ep.operators import engine_of, joined
from ferry_ep.rules import Rules

_SAVE = checkpoint.CheckpointPolicy.MUST_SAVE if hasattr(checkpoint, "CheckpointPolicy") else 0

Registers = Callable[[Callable[..., Any]], None]


class Carrying(NamedTuple):
    """The options that a dispatch has with or without a plan."""

    quantize: str | None = None
    scale_layout: str = "row"
    heap: bool = True
    tidy: bool = False
    """Whether unused rows must be zero."""


class Routing(NamedTuple):
    layout: str | None
    alignment: int | None
    num_experts: int | None
    all_weights: bool
    order: str
    block: int | None
    max_tokens: int | None
    traced: bool
    """Whether a compiler is asking for the shapes, which must then hold for any routing."""


parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def engine(ep: str) -> Any:
    return engine_of(parse(ep)[0])


def geometry_of(ep: str) -> Geometry:
    return Geometry(*parse(ep)[1:])


def _define(name: str, schema: str, collective: bool = True) -> Any:
    # Under Inductor's own CUDA graphs each rank would record, and so stop moving rows, on its own.
    tags = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
    torch.library.define(f"ferry::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    operator = getattr(torch.ops.ferry, name).default
    if collective:  # A compiler must keep these, and in their order, whatever uses their results.
        effects: Any = torch._higher_order_ops.effects
        effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    return operator


def _runs(name: str) -> Registers:
    return lambda body: torch.library.impl(f"ferry::{name}", "default", torch.no_grad()(body))


def _shapes(name: str) -> Registers:
    def register(body: Any) -> None:
        def kernel(*args: Any) -> Any:
            # The compiler cannot give a recomputed operator a place in the order of effects. So
            # the node that it is about to make is exempt from any checkpointing around it.
            meta = torch.fx.traceback.get_current_meta()
            if meta.get("recompute") is not None:
                meta["recompute"] = _SAVE
            return body(*args)

        torch.library.register_fake(f"ferry::{name}", kernel)

    return register


_PLAN = "Tensor head, Tensor sent, Tensor received"

# Inductor fails on an operator with an effect that returns a tuple whose sizes depend on data.
dispatch = _define(
    "dispatch",
    "(Tensor x, Tensor? scales, Tensor? topk_idx, Tensor? topk_weights, Tensor? to_ranks, "
    "Tensor? counts, SymInt? capacity, str ep, str how) -> Tensor[]",
)
redispatch = _define(
    "redispatch",
    f"(Tensor x, Tensor? scales, Tensor anchor, {_PLAN}, SymInt[] sizes, str ep, str how) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
combine = _define(
    "combine",
    "(Tensor x, Tensor? bias, Tensor? second_bias, Tensor anchor, Tensor? issued, "
    "Tensor? topk_idx, "
    f"Tensor? topk_weights, {_PLAN}, SymInt tokens, str ep, str how) -> Tensor",
)
combine_backward = _define(
    "combine_backward",
    f"(Tensor gradient, Tensor? x, {_PLAN}, SymInt[] leading, str ep, bool weighted, bool heap) "
    "-> (Tensor, Tensor)",
)
keep_own_slots = _define(
    "keep_own_slots",
    f"(Tensor values, Tensor? topk_idx, {_PLAN}, SymInt rows, SymInt topk, str ep) -> Tensor",
    collective=False,
)


def _filled(outputs: Outputs) -> tuple[Tensor, ...]:
    return tuple(
        outputs.counts.new_empty(0, dtype=torch.float32) if each is None else each
        for each in outputs
    )


def tables_of(plan: Any, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    head, *tables = plan.parts()
    sent, received = (
        like.new_empty(0, dtype=torch.uint8) if each is None else each for each in tables
    )
    return torch.frombuffer(bytearray(head), dtype=torch.uint8).clone(), sent, received


def _carry(
    route: Any, inputs: tuple[Any, ...], carrying: Carrying, planning: tuple[Any, ...]
) -> tuple[Outputs, Any, list[int] | None]:
    x, scales, ids, weights = inputs
    layout, alignment, capacity, plan, experts, rules = planning
    options = (
        layout,
        alignment,
        capacity,
        *carrying[:2],
        plan,
        experts,
        rules,
        None,
        carrying.heap,
    )
    rows, counts, weights, ids, plan, host_counts = route.dispatch(
        x if scales is None else (x, scales), ids, weights, options
    )
    x, scales = rows if isinstance(rows, tuple) else (rows, None)
    if carrying.tidy and plan.capacity is not None:
        spare.zero(route, Torch(route.device_index), plan, counts, rows, weights)
    if weights is not None:
        weights = weights.data  # Its version is 0, whatever has filled it.
    return Outputs(x, scales, counts, weights, ids), plan, host_counts


def dispatch_options(how: str) -> tuple[Carrying, Routing]:
    carrying, routing = parse(how)
    return Carrying(*carrying), Routing(*routing)


@_runs("dispatch")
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
    """Gives the outputs, the plan, and on the host the counts and then the number of arrivals."""
    carrying, routing = dispatch_options(how)
    rules = Rules(to_ranks, counts, *routing[3:7])  # type: ignore[arg-type]
    planning = (routing.layout, routing.alignment, capacity, None, routing.num_experts, rules)
    outputs, plan, host_counts = _carry(
        engine(ep), (x, scales, topk_idx, topk_weights), carrying, planning
    )
    tally = [] if host_counts is None else [*host_counts, plan.arrivals]
    return [
        *_filled(outputs),
        *tables_of(plan, x),
        torch.tensor(tally, dtype=torch.int64, device="cpu"),
    ]


def _table_bytes(geometry: Geometry, width: int, extent: Extent, tokens: int) -> tuple[int, int]:
    """Of the head, and of both tables. They are linear in the sizes, which may be symbolic."""
    shape = (geometry.ranks, width, extent.layout == "rank", int(extent.topk))
    head, fixed = _native.plan_bytes(*shape, 0, 0)
    each_token = _native.plan_bytes(*shape, 1, 0)[1] - fixed
    each_arrival = _native.plan_bytes(*shape, 0, 1)[1] - fixed
    return head, fixed + each_token * tokens + each_arrival * extent.rows


@_shapes("dispatch")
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
    geometry, (carrying, routing) = geometry_of(ep), dispatch_options(how)
    width, local = geometry.places(routing.num_experts)
    layout, topk = routing.layout or "expert", 0 if topk_idx is None else topk_idx.shape[1]
    guess = geometry.route == "alone" and not routing.traced

    def unknown() -> Any:
        return 0 if guess else torch.library.get_ctx().new_dynamic_size()

    if capacity is not None:
        rows = capacity * local if layout == "masked" else capacity
    elif guess:
        load = fake.expected(geometry, routing.num_experts, int(x.shape[0]), int(topk))
        rows = rows_needed(layout, routing.alignment or 1, *load)
    else:
        rows = unknown()
    wide = topk_idx is not None and topk_idx.dtype == torch.int64
    extent = Extent(layout, rows, capacity, local, topk, topk_weights is not None, wide)
    if geometry.route != "native":
        sizes = unknown(), 0, 0
    elif capacity is not None and to_ranks is None:
        sizes = *_table_bytes(geometry, width, extent, x.shape[0]), 0
    else:
        sizes = (
            _native.plan_bytes(1, 1, False, 1, 0, 0)[0],
            unknown(),
            unknown() if capacity is None else 0,
        )
    host = "meta" if x.is_meta else "cpu"  # A meta tensor's plan has no values either.
    return [
        *_filled(allocate(x, scales, extent, *carrying[:2])),
        x.new_empty(sizes[0], dtype=torch.uint8, device=host),
        x.new_empty(sizes[1], dtype=torch.uint8),
        x.new_empty(sizes[2], dtype=torch.uint8),
        x.new_empty(local + 1 if capacity is None else 0, dtype=torch.int64, device=host),
    ]


def again(
    x: Tensor,
    scales: Tensor | None,
    anchor: Tensor,
    tables: Sequence[Tensor],
    extent: Extent,
    ep: str,
    carrying: tuple[Any, ...],
) -> tuple[Tensor, ...]:
    """Calls ``redispatch``."""
    capped = extent.capacity is not None
    sizes = [extent.rows, extent.capacity if capped else 0, extent.local_experts, extent.topk]
    how = f"{(carrying, (extent.layout, capped, extent.has_weights, extent.wide_ids))}"
    return redispatch(x, scales, anchor, *tables, sizes, ep, how)  # type: ignore[no-any-return]


def redispatch_options(sizes: Sequence[int], how: str) -> tuple[Carrying, Extent]:
    carrying, (layout, capped, has_weights, wide) = parse(how)
    rows, capacity, local, topk = sizes
    return Carrying(*carrying), Extent(
        layout, rows, capacity if capped else None, local, topk, has_weights, wide
    )


def _repeat(
    ep: str, tables: Sequence[Tensor], x: Tensor, scales: Tensor | None, carrying: Carrying
) -> tuple[Outputs, Any]:
    route = engine(ep)
    planning = (None, None, None, joined(route, *tables), None, None)
    return _carry(route, (x, scales, None, None), carrying, planning)[:2]


@_runs("redispatch")
def _(x: Tensor, scales: Tensor | None, anchor: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *tables, sizes, ep, how = rest
    return _filled(_repeat(ep, tables, x, scales, redispatch_options(sizes, how)[0])[0])


@_shapes("redispatch")
def _(x: Tensor, scales: Tensor | None, anchor: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, sizes, _, how = rest
    carrying, extent = redispatch_options(sizes, how)
    return _filled(allocate(x, scales, extent, *carrying[:2]))


def _edited(issued: Tensor | None) -> bool:
    return issued is not None and not issued.is_inference() and issued._version > 0


@_runs("combine")
def _(x: Tensor, bias: Tensor | None, second: Tensor | None, anchor: Tensor, *rest: Any) -> Any:
    issued, topk_idx, topk_weights, *tables, _, ep, how = rest
    route, (weighted, heap, *_) = engine(ep), parse(how)
    plan = joined(route, *tables)
    if _edited(issued) or (issued is not None and differ_in_value(issued, anchor, plan)):
        route.refuse("combine", EDITED_WEIGHTS, False)
    options = (weighted, (bias, second), None, topk_idx, topk_weights, None, heap)
    return route.combine(x, plan, options)


@_shapes("combine")
def _(x: Tensor, *rest: Any) -> Tensor:
    _, _, _, issued, *_, tokens, _, _ = rest
    if _edited(issued):  # Only a trace can see this: a compiler turns the edit into a new tensor.
        raise UsageError(f"combine: {EDITED_WEIGHTS}")
    return x.new_empty((tokens, x.shape[-1]))


@_runs("combine_backward")
def _(gradient: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    """Gives the gradient of the rows, and with ``x`` that of their weights."""
    *tables, leading, ep, weighted, heap = rest
    got, plan = _repeat(ep, tables, gradient, None, Carrying(heap=heap, tidy=True))
    dots = gradient.new_zeros(0 if x is None else plan.rows, dtype=torch.float32)
    if weighted and got.weights is not None:
        tensors = (got.counts, got.x, got.weights.view(-1), x, None if x is None else dots)
        engine(ep).weigh_rows(plan, tensors)
    return got.x.view(*leading, gradient.shape[1]), dots


@_shapes("combine_backward")
def _(gradient: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, leading, _, _, _ = rest
    rows = gradient.new_empty((*leading, gradient.shape[1]))
    return rows, gradient.new_empty(0 if x is None else math.prod(leading), dtype=torch.float32)


@_shapes("keep_own_slots")
def _(values: Tensor, topk_idx: Tensor | None, *rest: Any) -> Tensor:
    *_, rows, topk, _ = rest
    return values.new_empty((rows, topk))


@_runs("keep_own_slots")
def _(values: Tensor, topk_idx: Tensor | None, *rest: Any) -> Tensor:
    *tables, rows, topk, ep = rest
    route, out = engine(ep), values.new_empty((rows, topk))
    route.keep_own_slots(joined(route, *tables), (values.contiguous(), topk_idx, out))
    return out
