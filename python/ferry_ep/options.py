"""The named tuples in which a call's options travel from a ``Communicator`` to its engine.

They hold whatever the caller passed: the engine checks it, so that a bad value raises on every
rank. The native module reads them by position, so a new field goes into
``python/binding/records.h`` too. The import fails until it is there.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from ferry_ep._native import require_fields
from ferry_ep.plans import Plan
from ferry_ep.results import Tensor
from ferry_ep.rules import Rules
from ferry_ep.signals import Signals

Operation = Literal["dispatch", "combine"]
Layout = Literal["expert", "rank", "masked"]
Quantize = Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"]
"""For type checkers only. At run time the names come from ``formats.WIRE_FORMATS``."""
ScaleLayout = Literal["row", "column", "swizzled"]
Rows = Tensor | tuple[Tensor, Tensor]
"""A tensor, or a ``(data, scales)`` pair."""


class DispatchOptions(NamedTuple):
    """``Communicator.dispatch`` documents these."""

    layout: Layout | None = None
    alignment: int | None = None
    capacity: int | None = None
    quantize: Quantize | None = None
    scale_layout: ScaleLayout = "row"
    plan: Plan | None = None
    num_experts: int | None = None
    rules: Rules | None = None
    waited: Tensor | None = None
    heap: bool = True
    num_sms: int | None = None
    overflow: Tensor | None = None
    global_scale: Tensor | None = None

    @property
    def host_waits(self) -> bool:
        """Whether the host must wait for the peers' counts to learn the size of the outputs."""
        return self.capacity is None and self.plan is None


class CombineOptions(NamedTuple):
    """``Communicator.combine`` documents all but the last three, which are for the adapters."""

    weighted: bool = True
    bias: Tensor | tuple[Tensor, Tensor] | None = None
    out: Tensor | None = None
    topk_idx: Tensor | None = None
    topk_weights: Tensor | None = None
    waited: Tensor | None = None
    heap: bool = True
    num_sms: int | None = None
    signals: Signals | None = None
    snapshot: bool = False
    """For ``combine_send``: the send half reads all of ``x``, which may then change."""
    extra: Tensor | None = None
    """float32 ``[rows, columns]``, added up without weights in the same launch as ``x``."""
    extra_out: Tensor | None = None
    """float32 ``[tokens, columns]``, which gets the sums of ``extra``."""


class RoutingTables(NamedTuple):
    """The tensors that ``tables.count_routing`` fills, and documents."""

    per_expert: Tensor
    per_rank: Tensor
    to_ranks: Tensor
    per_block: Tensor | None


class PlanTables(NamedTuple):
    """The tensors that ``tables.describe_plan`` fills, and documents."""

    tokens: Tensor | None = None
    sources: Tensor | None = None
    slot_rows: Tensor | None = None
    row_tokens: Tensor | None = None
    runs: Tensor | None = None
    source_ends: Tensor | None = None
    expert_ends: Tensor | None = None
    totals: Tensor | None = None


class DenseRouting(NamedTuple):
    """What ``tables.list_routes`` reads, and documents."""

    routing_map: Tensor | None = None
    topk_idx: Tensor | None = None
    probs: Tensor | None = None
    topk_weights: Tensor | None = None


class Mlps(NamedTuple):
    """A rank's experts, for the fused layer. ``Communicator.experts`` documents the tensors."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_scales: Tensor | None
    down_scales: Tensor | None
    activation: str
    alpha: float
    limit: float


class LayerOptions(NamedTuple):
    """The rest of ``ferry_experts_args``."""

    bias: Tensor | None
    out: Tensor
    capacity: int | None
    max_tokens: int
    keep: bool


class LayerGradients(NamedTuple):
    """The tensors that the fused layer's backward pass fills. Each may be None."""

    x: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor


for _record in (
    DispatchOptions,
    CombineOptions,
    RoutingTables,
    PlanTables,
    DenseRouting,
    Mlps,
    LayerOptions,
    LayerGradients,
):
    require_fields(_record.__name__, _record._fields)
