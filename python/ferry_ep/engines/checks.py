"""Checks the arguments of an operation on a route in torch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ferry_ep.engines import Geometry
from ferry_ep.engines.host_plan import HostPlan
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import has_values, plain
from ferry_ep.plans import Recorded
from ferry_ep.rules import Rules

LAYOUTS = ("expert", "rank", "masked")
QUANTIZE = (None, "fp8", "fp8_pow2", "fp8_ue8m0")
SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)
MOST_TOPK = 256
MOST_ROWS = 2**31 - 2


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UsageError(reason)


def integer(value: Any, name: str, least: int, most: int = MOST_ROWS) -> int:
    whole = operator.index(value) if hasattr(value, "__index__") else least - 1
    require(
        least <= whole <= most,
        f"{name} is {value!r}, but must be an integer from {least} to {most}",
    )
    return whole


def choice(value: Any, name: str, choices: Sequence[str | None]) -> Any:
    names = ", ".join(repr(each) for each in choices if each)
    valid = (value is None or isinstance(value, str)) and value in choices
    require(valid, f"{name} is {value!r}, but must be one of {names}")
    return value


@dataclass(frozen=True)
class Checker:
    device: torch.device | None
    """None takes any."""

    def __call__(
        self,
        value: Any,
        name: str,
        shape: Sequence[int | None],
        dtypes: Sequence[torch.dtype] = (),
        written: bool = False,
    ) -> Tensor:
        if not isinstance(value, Tensor):
            raise UsageError(f"{name} is a {type(value).__name__}, but must be a torch tensor")
        value = plain(value, name, written)
        require(self.device is None or has_values(value), f"{name} is a fake or meta tensor")
        require(
            self.device in (None, value.device),
            f"{name} is on {value.device}, but the communicator is on {self.device}",
        )
        require(
            value.dim() == len(shape),
            f"{name} has {value.dim()} dimensions, but must have {len(shape)}",
        )
        wanted = [
            own if length is None else length
            for own, length in zip(value.shape, shape, strict=True)
        ]
        require(
            list(value.shape) == wanted,
            f"{name} has the shape {list(value.shape)}, but must have {wanted}",
        )
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        require(
            not dtypes or value.dtype in dtypes, f"{name} is {value.dtype}, but must be {names}"
        )
        return cast(Tensor, value.detach())

    def routing(
        self, ids: Any, weights: Any, shape: Sequence[int | None]
    ) -> tuple[Tensor | None, Tensor | None]:
        if ids is not None:
            ids = self(ids, "topk_idx", shape, (torch.int32, torch.int64))
            shape = ids.shape
            require(
                1 <= ids.shape[1] <= MOST_TOPK,
                f"top-k is {shape[1]}, but must be from 1 to {MOST_TOPK}",
            )
        if weights is not None:
            weights = self(weights, "topk_weights", shape, (torch.float32,))
        return ids, weights


def _own_plan(plan: Any, geometry: Geometry) -> HostPlan:
    if isinstance(plan, Recorded):  # It has no values, and is only checked for its shape.
        return cast(HostPlan, plan)
    if not isinstance(plan, HostPlan):
        raise UsageError(
            f"plan is a {type(plan).__name__}, but must come from a dispatch on this route"
        )
    require(
        (plan.rank, plan.ranks) == (geometry.rank, geometry.ranks),
        f"the plan was made by rank {plan.rank} of {plan.ranks}, but this is rank {geometry.rank} "
        f"of {geometry.ranks}",
    )
    return plan


def _require_no_waits(waited: Any, geometry: Geometry) -> None:
    require(
        waited is None or geometry.route != "portable",
        "the portable route cannot tell which rank it waits for, so it takes no waited=",
    )


class Sending:
    """A dispatch's arguments."""

    def __init__(
        self,
        check: Checker,
        geometry: Geometry,
        inputs: tuple[Any, Any, Any],
        options: tuple[Any, ...],
    ) -> None:
        x, ids, weights = inputs
        layout, alignment, capacity, quantize, scale_layout, plan, experts, rules, waited, _ = (
            options
        )
        _require_no_waits(waited, geometry)
        pair = isinstance(x, tuple | list)
        require(not pair or len(x) == 2, "x must be a tensor or a (data, scales) pair")
        self.plan = None if plan is None else _own_plan(plan, geometry)
        self.x = check(x[0] if pair else x, "x", (self.plan.tokens if self.plan else None, None))
        self.scales = check(x[1], "scales", (len(self.x), None)) if pair else None
        self.quantize: str | None = choice(quantize, "quantize", QUANTIZE)
        self.scale_layout: str = choice(scale_layout, "scale_layout", ("row", "column"))
        require(
            not quantize or (self.x.dtype == torch.bfloat16 and not pair),
            f"quantize needs x alone and in bfloat16, but it is {self.x.dtype}",
        )
        routing = (ids, weights, layout, alignment, capacity, experts, rules)
        require(
            plan is None or all(part is None for part in routing),
            "a plan fixes topk_idx, topk_weights, layout, alignment, capacity, num_experts and the "
            "rules; pass none of them with it",
        )
        require(rules is None or isinstance(rules, Rules), "rules must be a ferry_ep.Rules")
        self.rules: Rules = rules or Rules()
        self.ids, self.weights = check.routing(ids, weights, (len(self.x), None))
        if self.rules.to_ranks is not None:
            check(self.rules.to_ranks, "to_ranks", (len(self.x), geometry.ranks), (torch.bool,))
            require(layout == "rank", "to_ranks needs the rank layout")
        elif plan is None:
            require(ids is not None, "there is neither topk_idx nor a plan")
        self.layout: str = choice("expert" if layout is None else layout, "layout", LAYOUTS)
        alignment = integer(1 if alignment is None else alignment, "alignment", 1, 1 << 20)
        self.alignment = 1 if layout == "rank" else alignment
        self.capacity = None if capacity is None else integer(capacity, "capacity", 0)
        require(layout != "masked" or capacity is not None, "the masked layout needs a capacity")
        self.num_experts = integer(
            geometry.num_experts if experts is None else experts, "num_experts", 1
        )
        require(
            not geometry.table_width or self.num_experts == geometry.num_experts,
            f"num_experts is {experts}, but the placement table is for {geometry.num_experts}",
        )


class Summing:
    """A combine's arguments. ``x`` has its rows in one dimension."""

    def __init__(
        self,
        check: Checker,
        geometry: Geometry,
        inputs: tuple[Any, Any],
        options: tuple[Any, ...],
        exact: bool,
    ) -> None:
        x, plan = inputs
        weighted, bias, out, ids, weights, waited, _ = options
        _require_no_waits(waited, geometry)
        self.plan = plan = _own_plan(plan, geometry)
        stacked = plan.layout == "masked" and getattr(x, "ndim", 2) == 3
        leading = (plan.local_experts, plan.capacity) if stacked else (plan.rows,)
        self.x = check(x, "x", (*leading, None), SUMMABLE).flatten(0, -2)
        shape, dtype = (plan.tokens, self.x.shape[1]), (self.x.dtype,)
        biases = bias if isinstance(bias, tuple | list) else (bias,)
        require(len(biases) <= 2, f"there are {len(biases)} biases, but the limit is 2")
        self.biases = [check(each, "bias", shape, dtype) for each in biases if each is not None]
        if out is not None:
            check(out, "out", shape, dtype, written=True)
            frozen = out.is_inference() and not torch.is_inference_mode_enabled()
            require(not frozen, "out is an inference tensor, which only that mode may change")
            require(
                all(step or n <= 1 for step, n in zip(out.stride(), shape, strict=True))
                or 0 in shape,
                "the rows of out overlap each other",
            )
        self.out: Tensor | None = out
        self.ids, self.weights = check.routing(ids, weights, (plan.tokens, plan.topk))
        self.by_slot = exact and plan.layout != "rank"
        require(
            self.by_slot or (ids is None and weights is None),
            "a combine takes topk_idx or topk_weights only under the exact reduction, and not in "
            "the rank layout",
        )
        self.weighted = bool(weighted) and plan.layout != "rank"
        require(
            not self.weighted or plan.has_weights or weights is not None,
            "the dispatch had no topk_weights; pass them there, or weighted=False here",
        )
