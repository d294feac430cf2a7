"""Python's checks of the arguments of dispatch and combine.

The authority is C++: ``python/binding/operations.cpp`` and ``src/engine/ops/arguments.cpp``. These
checks repeat its rules and its words for the calls that it never sees, which are those on the
portable and fake engines and those whose tensors have no values. ``tests/support/verdicts.py`` has
the table of calls that keeps the two alike.

``torch.compile`` traces the functions before ``TensorChecker``. They build a message only once a
check has failed, because formatting a symbolic integer would fix its value in the graph.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast, get_args

import torch
from torch import Tensor

from ferry_ep._native import MAX_ALIGNMENT, MAX_ROWS, MAX_TOPK
from ferry_ep.engines.geometry import Geometry
from ferry_ep.errors import UsageError
from ferry_ep.formats import WIRE_FORMATS
from ferry_ep.frameworks.for_torch import DTYPES, dtype_name, has_values, plain
from ferry_ep.options import CombineOptions, DispatchOptions, Layout, ScaleLayout
from ferry_ep.plans import Plan
from ferry_ep.rules import Order, Rules

SUMMABLE = (torch.bfloat16, torch.float16, torch.float32)
DEFAULT_RULES = Rules()

_LAYOUTS, _SCALE_LAYOUTS, _ORDERS = get_args(Layout), get_args(ScaleLayout), get_args(Order)
_FORMATS = tuple(WIRE_FORMATS)
_MAX_INT32 = 2**31 - 1
_LONGEST_REPR = 60


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UsageError(reason)


def _short_repr(value: object) -> str:
    whole = repr(value)
    return whole if len(whole) <= _LONGEST_REPR else f"a {type(value).__name__}"


def integer(value: Any, name: str, least: int, most: int = _MAX_INT32) -> int:
    """Takes whatever has ``__index__``. A symbolic integer stays symbolic."""
    whole: Any = value
    if isinstance(value, bool):
        whole = int(value)
    elif not isinstance(value, (int, torch.SymInt)):
        try:
            whole = operator.index(value)
        except TypeError:
            whole = least - 1
    if not least <= whole <= most:
        raise UsageError(
            f"{name} is {_short_repr(value)}, but must be an integer from {least} to {most}"
        )
    return whole  # type: ignore[no-any-return]


def read_num_sms(value: Any) -> int | None:
    return None if value is None else integer(value, "num_sms", 1)


def truth(value: Any) -> bool:
    try:
        return bool(value)
    except (RuntimeError, ValueError) as error:  # It is a tensor or an array of several values.
        raise UsageError(str(error)) from None


def choice(value: Any, name: str, choices: Sequence[str]) -> Any:
    """Gives the plain string, even for a member of an enum of strings."""
    if isinstance(value, str):
        for each in choices:
            if value == each:
                return each
    names = ", ".join(map(repr, choices))
    raise UsageError(f"{name} is {_short_repr(value)}, but must be one of {names}")


def require_tensor(value: Any, name: str) -> None:
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} is {_short_repr(value)}, but must be a torch tensor")


def require_matrix(tensor: Tensor, name: str) -> None:
    if tensor.dim() != 2:
        raise UsageError(f"{name} has {tensor.dim()} dimensions, but must have 2")


def require_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise UsageError(f"plan is {_short_repr(plan)}, but must come from dispatch")


def split_pair(x: Any) -> tuple[Any, Any]:
    """Gives a dispatch's data, and its scales or None."""
    if not isinstance(x, (tuple, list)):
        return x, None
    if len(x) != 2:
        raise UsageError(
            f"x is a sequence of {len(x)}, but must be a tensor or a (data, scales) pair"
        )
    return x[0], x[1]


def split_biases(bias: Any) -> tuple[Any, Any]:
    """Gives a combine's two biases, either of which may be None."""
    if not isinstance(bias, (tuple, list)):
        return bias, None
    if len(bias) > 2:
        raise UsageError(f"there are {len(bias)} biases, but the limit is 2")
    return bias[0] if bias else None, bias[1] if len(bias) == 2 else None


def _read_rules(given: Any) -> Rules:
    if given is None:
        return DEFAULT_RULES
    if not (isinstance(given, tuple) and len(given) == len(DEFAULT_RULES)):
        raise UsageError(f"rules is {_short_repr(given)}, but must be a ferry_ep.Rules")
    rules = Rules(*given)
    most = None if rules.max_tokens is None else integer(rules.max_tokens, "max_tokens", 0)
    return Rules(
        to_ranks=rules.to_ranks,
        counts=rules.counts,
        all_weights=truth(rules.all_weights),
        order=choice(rules.order, "order", _ORDERS),
        block=None if rules.block is None else integer(rules.block, "block", 1),
        max_tokens=most or None,
    )


def changes_routing_or_sums(rules: Rules) -> bool:
    """Whether checked rules ask for anything but ``max_tokens``."""
    masked = rules.to_ranks is not None or rules.counts is not None
    return masked or rules.all_weights or rules.order != "rank" or rules.block is not None


def read_dispatch_options(
    topk_idx: Any, topk_weights: Any, given: DispatchOptions
) -> tuple[DispatchOptions, Rules]:
    """Check the options that are not tensors, and give them as plain ints, strings and bools."""
    layout, alignment, capacity = given.layout, given.alignment, given.capacity
    quantize, experts, rules = given.quantize, given.num_experts, _read_rules(given.rules)
    options = DispatchOptions(
        layout=None if layout is None else choice(layout, "layout", _LAYOUTS),
        alignment=None if alignment is None else integer(alignment, "alignment", 1, MAX_ALIGNMENT),
        capacity=None if capacity is None else integer(capacity, "capacity", 0, MAX_ROWS),
        quantize=None if quantize is None else choice(quantize, "quantize", _FORMATS),
        scale_layout=choice(given.scale_layout, "scale_layout", _SCALE_LAYOUTS),
        plan=given.plan,
        num_experts=None if experts is None else integer(experts, "num_experts", 1),
        rules=rules,
        waited=given.waited,
        heap=truth(given.heap),
        num_sms=read_num_sms(given.num_sms),
        overflow=given.overflow,
        global_scale=given.global_scale,
    )
    scaled = options.quantize is not None and WIRE_FORMATS[options.quantize].has_global_scale
    require(
        scaled == (given.global_scale is not None),
        "nvfp4 needs a global_scale, and no other format takes one",
    )
    require(given.overflow is None or capacity is not None, "overflow needs a capacity")
    if given.plan is not None:
        routing = (topk_idx, topk_weights, layout, alignment, capacity, experts)
        require(
            all(each is None for each in routing),
            "a plan fixes topk_idx, topk_weights, layout, alignment, capacity and num_experts; "
            "pass none of them with it",
        )
        require(
            not changes_routing_or_sums(rules) and rules.max_tokens is None,
            "a plan fixes the rules; pass none with it",
        )
    return options, rules


def require_quantizable(x: Tensor, scales: Tensor | None, quantize: str) -> None:
    wire = WIRE_FORMATS[quantize]
    dtype = DTYPES[wire.source_dtype]
    if x.dtype != dtype or scales is not None:
        raise UsageError(
            f"quantize needs x alone and in {dtype_name(dtype)}, but it is "
            f"{dtype_name(x.dtype)}{'' if scales is None else ' with scales'}"
        )
    if x.shape[1] % wire.packing != 0:
        raise UsageError(
            f"x has {x.shape[1]} columns, but {wire.name} needs a multiple of {wire.packing}"
        )


def _require_dtype(tensor: Tensor, name: str, *dtypes: torch.dtype) -> None:
    if tensor.dtype not in dtypes:
        *others, last = map(dtype_name, dtypes)
        names = f"{', '.join(others)} or {last}" if others else last
        raise UsageError(f"{name} is {dtype_name(tensor.dtype)}, but must be {names}")


def _require_shape(tensor: Tensor, name: str, *shape: int) -> None:
    if tensor.shape != shape:
        raise UsageError(f"{name} has the shape {list(tensor.shape)}, but must have {list(shape)}")


@dataclass(frozen=True)
class TensorChecker:
    """Each method checks one tensor, and gives a detached one whose memory holds its values."""

    device: torch.device | None
    """Where the tensors must be. With None they may be anywhere, and need have no values."""

    def any_shape(self, value: Any, name: str, written: bool = False) -> Tensor:
        require_tensor(value, name)
        tensor = plain(value, name, written)
        if self.device is not None:
            require(has_values(tensor), f"{name} is a fake or meta tensor")
            require(
                tensor.device == self.device,
                f"{name} is on {tensor.device}, but the communicator is on {self.device}",
            )
        return tensor.detach()

    def matrix(self, value: Any, name: str, written: bool = False) -> Tensor:
        tensor = self.any_shape(value, name, written)
        require_matrix(tensor, name)
        return tensor

    def vector(self, value: Any, name: str, dtype: torch.dtype, length: int) -> Tensor:
        tensor = self.any_shape(value, name)
        _require_dtype(tensor, name, dtype)
        require(tensor.shape == (length,), f"{name} must have the shape [{length}]")
        return tensor

    def ids(self, value: Any) -> Tensor:
        ids = self.matrix(value, "topk_idx")
        _require_dtype(ids, "topk_idx", torch.int32, torch.int64)
        if not 1 <= ids.shape[1] <= MAX_TOPK:
            raise UsageError(f"top-k is {ids.shape[1]}, but must be from 1 to {MAX_TOPK}")
        return ids

    def global_scale(self, value: Any) -> Tensor:
        scale = self.any_shape(value, "global_scale")
        _require_dtype(scale, "global_scale", torch.float32)
        require(
            scale.dim() <= 1 and scale.numel() >= 1,
            "global_scale must be one number, or a vector of copies of it",
        )
        return scale

    def weights(self, value: Any, tokens: int, topk: int) -> Tensor:
        weights = self.matrix(value, "topk_weights")
        _require_dtype(weights, "topk_weights", torch.float32)
        _require_shape(weights, "topk_weights", tokens, topk)
        return weights


class CheckedDispatch:
    """A dispatch's arguments, once they have passed every check that needs no tensor's values."""

    def __init__(
        self,
        check: TensorChecker,
        geometry: Geometry,
        x: Any,
        topk_idx: Any,
        topk_weights: Any,
        given: DispatchOptions,
    ) -> None:
        options, self.rules = read_dispatch_options(topk_idx, topk_weights, given)
        self.plan, self.capacity = options.plan, options.capacity
        self.quantize, self.scale_layout = options.quantize, options.scale_layout
        self.layout: str = options.layout or "expert"
        self.alignment = 1 if self.layout == "rank" else options.alignment or 1
        self.num_experts = options.num_experts or geometry.num_experts

        data, scales = split_pair(x)
        self.x = check.matrix(data, "x")
        self.scales = None if scales is None else check.matrix(scales, "scales")
        scale = options.global_scale
        self.global_scale = None if scale is None else check.global_scale(scale)
        self.ids = None if topk_idx is None else check.ids(topk_idx)
        self.weights: Tensor | None = None
        if self.plan is not None:
            require_plan(self.plan)
            self._check_rows("the plan", self.plan.tokens)
        else:
            source, tokens = self._check_routing(check, geometry, topk_weights)
            self._check_layout_and_rules(geometry, tokens)
            self._check_rows(source, tokens)
        if options.waited is not None:
            check.vector(options.waited, "waited", torch.int64, geometry.ranks)
        if options.overflow is not None:
            check.vector(options.overflow, "overflow", torch.int32, 1)

    def _check_routing(
        self, check: TensorChecker, geometry: Geometry, weights: Any
    ) -> tuple[str, int]:
        """Gives the name of the tensor that routes the tokens, and their number."""
        ids, rules = self.ids, self.rules
        if geometry.table_width:
            require(rules.to_ranks is None, "to_ranks cannot be used with a placement table")
            require(
                self.num_experts == geometry.num_experts,
                f"num_experts is {self.num_experts}, but the placement table is for "
                f"{geometry.num_experts}",
            )
        if rules.to_ranks is None:
            require(ids is not None, "there is neither topk_idx nor a plan")
            require(rules.counts is None, "there are counts but no to_ranks")
        else:
            require(self.layout == "rank", "to_ranks needs the rank layout")
            require(rules.order == "rank", "to_ranks has no slots to order the sums by")
            require(ids is not None or weights is None, "there are topk_weights but no topk_idx")
            mask = check.matrix(rules.to_ranks, "to_ranks")
            _require_dtype(mask, "to_ranks", torch.bool)
            tokens = (mask if ids is None else ids).shape[0]
            _require_shape(mask, "to_ranks", tokens, geometry.ranks)
            if rules.counts is not None:
                check.vector(rules.counts, "counts", torch.int32, self.num_experts)
        if ids is None:
            return "to_ranks", tokens
        if weights is not None:
            self.weights = check.weights(weights, *ids.shape)
        return "topk_idx", ids.shape[0]

    def _check_layout_and_rules(self, geometry: Geometry, tokens: int) -> None:
        rules = self.rules
        if self.layout == "masked":
            most = MAX_ROWS // geometry.experts_per_rank(self.num_experts)
            if self.capacity is None:
                raise UsageError("the masked layout needs a capacity")
            if self.capacity > most:
                raise UsageError(f"capacity is {self.capacity}, but must be from 0 to {most}")
        if rules.max_tokens is not None and tokens > rules.max_tokens:
            raise UsageError(f"there are {tokens} tokens, but max_tokens is {rules.max_tokens}")
        if rules.block is not None and rules.block < geometry.ranks:
            require(
                self.layout == "rank" and rules.order == "rank",
                f"block is {rules.block}, but one smaller than the group needs the rank layout and "
                "the order of ranks",
            )

    def _check_rows(self, source: str, tokens: int) -> None:
        x, scales = self.x, self.scales
        if x.shape[0] != tokens:
            raise UsageError(f"x has {x.shape[0]} rows, but {source} has {tokens} tokens")
        if self.quantize is not None:
            require_quantizable(x, scales, self.quantize)
        if scales is None:
            return
        if scales.shape[0] != tokens:
            raise UsageError(f"scales has {scales.shape[0]} rows, but x has {tokens}")
        size, columns = scales.element_size(), scales.shape[1]
        if self.scale_layout == "swizzled" and not (size == 4 or (size == 1 and columns % 4 == 0)):
            raise UsageError(
                f"scales has {columns} columns of {dtype_name(scales.dtype)}, but swizzling needs "
                "elements of 4 bytes, or of 1 byte padded to a multiple of 4 columns"
            )


class CheckedCombine:
    """A combine's arguments, once they have passed every check that needs no tensor's values."""

    def __init__(
        self, check: TensorChecker, geometry: Geometry, x: Any, plan: Any, options: CombineOptions
    ) -> None:
        rows = check.any_shape(x, "x")
        require_plan(plan)
        read_num_sms(options.num_sms)
        self.x = self._flat_rows(rows, plan)
        """``[rows, hidden]``, even in the masked layout."""
        self.by_slot = geometry.exact and plan.layout != "rank"
        """Whether each slot's row returns, in place of one sum from each rank."""
        self.weighted = truth(options.weighted) and plan.layout != "rank"

        ids, weights = options.topk_idx, options.topk_weights
        require(
            self.by_slot or (ids is None and weights is None),
            "a combine takes topk_idx or topk_weights only under the exact reduction, and not in "
            "the rank layout",
        )
        self.ids = None if ids is None else check.ids(ids)
        if self.ids is not None:
            _require_shape(self.ids, "topk_idx", plan.tokens, plan.topk)
        self.weights = None if weights is None else check.weights(weights, plan.tokens, plan.topk)
        require(
            not self.weighted or plan.has_weights or weights is not None,
            "the dispatch had no topk_weights; pass them there, or weighted=False here",
        )

        biases = split_biases(options.bias)
        self.biases = [check.matrix(each, "bias") for each in biases if each is not None]
        for bias in self.biases:
            self._require_like_sums(bias, "bias", plan.tokens)
        self.out = cast(Tensor | None, options.out)
        if self.out is not None:
            self._require_like_sums(check.matrix(self.out, "out", written=True), "out", plan.tokens)
            require(not _overlaps_itself(self.out), "the rows of out overlap each other")
        if options.waited is not None:
            check.vector(options.waited, "waited", torch.int64, geometry.ranks)

    @staticmethod
    def _flat_rows(x: Tensor, plan: Plan) -> Tensor:
        if plan.layout == "masked" and x.dim() == 3:
            if x.shape[:2] != (plan.local_experts, plan.capacity):
                raise UsageError(
                    f"x has {x.shape[0]} experts of {x.shape[1]} rows, but its dispatch had "
                    f"{plan.local_experts} of {plan.capacity}"
                )
            x = x.flatten(0, 1)
        require_matrix(x, "x")
        _require_dtype(x, "x", *SUMMABLE)
        if x.shape[0] != plan.rows:
            raise UsageError(f"x has {x.shape[0]} rows, but its dispatch had {plan.rows}")
        return x

    def _require_like_sums(self, tensor: Tensor, name: str, tokens: int) -> None:
        if tensor.dtype != self.x.dtype:
            raise UsageError(
                f"{name} is {dtype_name(tensor.dtype)}, but x is {dtype_name(self.x.dtype)}"
            )
        _require_shape(tensor, name, tokens, self.x.shape[1])


def _overlaps_itself(matrix: Tensor) -> bool:
    (rows, columns), (pitch, step) = matrix.shape, matrix.stride()
    if rows == 0 or columns == 0:
        return False
    return (columns > 1 and step == 0) or (rows > 1 and pitch < (columns if step == 1 else 1))
