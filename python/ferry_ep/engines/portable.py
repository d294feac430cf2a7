"""The engine over a process group's ``all_to_all_single``, for any device that torch has.

In every operation the ranks first exchange a header, so that one rank's bad input raises on all.
A new dispatch then exchanges counts, and then ids and weights, from which each rank makes its plan
on the host. The rows move last.
"""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import socket
import zlib
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from ferry_ep.engines import arithmetic
from ferry_ep.engines.arithmetic import add_up, as_bytes, on_device_of, table_of
from ferry_ep.engines.base import TorchEngine, dispatched
from ferry_ep.engines.checks import (
    CheckedCombine,
    CheckedDispatch,
    TensorChecker,
    changes_routing_or_sums,
    require,
)
from ferry_ep.engines.exchange import Exchange, Header, require_alike
from ferry_ep.engines.host_plan import HostPlan, host_copy, planned_slots, rows_needed, sent_rows
from ferry_ep.engines.outputs import Extent, allocate
from ferry_ep.engines.rendezvous import PORTABLE_PREFIX, gather_rank_info
from ferry_ep.errors import UsageError
from ferry_ep.frameworks.for_torch import is_capturing, writing_to
from ferry_ep.groups import Group, backend_name
from ferry_ep.options import CombineOptions, DispatchOptions
from ferry_ep.reference import Indices
from ferry_ep.results import Dispatched

_NO_WAITED = "the portable route cannot tell which rank it waits for, so it takes no waited="
_NO_OVERFLOW = "the portable route always waits for the counts, so it takes no overflow="


def _node_name(node_id: Any) -> str:
    """Sums are grouped by node, so this must tell nodes apart just as the native engine does."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = boot.read_text() if boot.exists() else socket.gethostname()
    network = Path("/proc/self/ns/net")
    location = machine, network.stat().st_ino if network.exists() else 0, os.geteuid()
    chosen = os.environ.get("FERRY_NODE_ID", "") if node_id is None else node_id
    return hashlib.sha256(repr((location, chosen)).encode()).hexdigest()


class PortableEngine(TorchEngine):
    def __init__(self, members: Group, settings: dict[str, Any], refusal: str | None) -> None:
        mine: dict[str, Any] = {
            "node": _node_name(settings["node_id"]),
            "lot": secrets.randbits(63),  # Rank 0's becomes the identity.
        }
        group = getattr(members, "process_group", None)
        try:
            if refusal is not None:
                raise UsageError(refusal)
            for name, off, lack in (
                ("FERRY_VERIFY", ("", "0"), "checks no row"),
                ("FERRY_TRACE", ("",), "writes no trace"),
            ):
                require(
                    os.environ.get(name, "") in off,
                    f"{name} is set, but the portable route {lack}. Unset it, or take the native "
                    "route",
                )
            super().__init__("portable", members, settings)
            self.device = torch.empty(0, device=settings["device"]).device
            self.transport = f"{backend_name(group, self.device)} all-to-all"
            mine["shape"] = {
                "num_experts": self.geometry.num_experts,
                "reduction": settings["reduction"],
            }
        except (RuntimeError, AssertionError, ImportError) as error:
            mine["refusal"] = str(error).partition("\n")[0]
        posted = gather_rank_info(members, PORTABLE_PREFIX + json.dumps(mine).encode())
        everyone = [json.loads(each.removeprefix(PORTABLE_PREFIX)) for each in posted]
        require_alike(
            "create",
            [
                Header("create", each.get("shape", {}), None, each.get("refusal"))
                for each in everyone
            ],
        )
        names = list(dict.fromkeys(each["node"] for each in everyone))
        self.nodes = tuple(names.index(each["node"]) for each in everyone)
        self.identity = everyone[0]["lot"]
        self._exchange = Exchange(group, self.device)
        self.checker = TensorChecker(self.device)
        self._operations = 0

    def _agree(
        self, operation: str, shape: dict[str, Any], capacity: int | None = None
    ) -> list[Header]:
        everyone = self._exchange.agree(
            Header(operation, {"the communicator": self.identity} | shape, capacity)
        )
        self._operations += 1
        return everyone

    def _begin(self, operation: str) -> None:
        self.require_open(operation)
        require(
            not is_capturing(self.device),
            f"{operation}: on the portable route the host waits, which a CUDA graph cannot capture",
        )

    def refuse(self, operation: str, reason: str, host_waits: bool = False, /) -> NoReturn:
        self._begin(operation)
        self._exchange.agree(Header(operation, {}, refusal=reason))
        raise AssertionError("the ranks agreed on a refusal")

    def check(self, held: list[Any], /) -> None:
        self._begin("check")
        self._agree("check", {})

    def recover(self, at: int, /) -> int:
        self._begin("recover")
        return min(theirs.capacity or 0 for theirs in self._agree("recover", {}, at))

    def _send(self, rows: Tensor, sent: Indices, received: Indices, spare: int = 0) -> Tensor:
        self.written += sent * rows.shape[1] * rows.element_size()
        self.written[self.geometry.rank] = 0
        return self._exchange.rows(rows, sent, received, spare)

    def dispatch(
        self, x: Any, topk_idx: Any, topk_weights: Any, options: DispatchOptions
    ) -> Dispatched:
        self._begin("dispatch")
        try:
            require(options.waited is None, _NO_WAITED)
            call = CheckedDispatch(self.checker, self.geometry, x, topk_idx, topk_weights, options)
            require(options.overflow is None, _NO_OVERFLOW)
            require(
                not changes_routing_or_sums(call.rules),
                "the portable route takes no rules but max_tokens. DeepEP's interfaces need them",
            )
            earlier = None if call.plan is None else self.own_plan(call.plan)
            if call.ids is not None:
                weights = None if call.weights is None else host_copy(call.weights)
                physical = self.physical_experts(host_copy(call.ids), weights, call.num_experts)
        except Exception as error:  # Whatever it is, the peers must not be left waiting.
            self.refuse("dispatch", str(error))
        everyone = self._agree("dispatch", self._shape(call, earlier), call.capacity)
        plan = earlier or self._plan(call, physical, weights, everyone)

        outputs = allocate(call.x, call.scales, Extent.of(plan), call.quantize, call.scale_layout)
        parts = (
            arithmetic.quantize(call.x, call.quantize, call.global_scale)
            if call.quantize
            else (call.x, call.scales)
        )
        rank, token = sent_rows(plan.to_rank, plan.ranks)
        sent = np.bincount(rank, minlength=plan.ranks)
        tokens, arrivals = on_device_of(call.x, token), on_device_of(call.x, plan.row_arrivals())
        for part, out in zip(parts, (outputs.x, outputs.scales), strict=True):
            if part is not None and out is not None:
                # Gaps and unused rows are copied from the spare row of zeros.
                got = self._send(as_bytes(part).index_select(0, tokens), sent, plan.arrived, 1)
                if out is outputs.scales and call.scale_layout == "swizzled":
                    rows = got.index_select(0, arrivals)
                    arithmetic.swizzle(rows.view(*Extent.of(plan).leading, got.shape[1]), out)
                    continue
                dense = out if out.is_contiguous() else out.new_empty(out.shape)
                torch.index_select(got, 0, arrivals, out=as_bytes(dense))
                out.copy_(dense)
        outputs.counts.copy_(torch.from_numpy(plan.counts))
        for out, by_slot, fill in (
            (outputs.weights, plan.local_weights, 0),
            (outputs.topk_idx, plan.local_ids, -1),
        ):
            if out is not None:
                out.copy_(torch.from_numpy(plan.by_row(by_slot, fill)).view(out.shape))
        return dispatched(outputs, plan, options)

    def _shape(self, call: CheckedDispatch, earlier: HostPlan | None) -> dict[str, Any]:
        """What must be the same on every rank, under the names that an error gives it."""
        scales = call.scales
        return {
            "the plan": earlier and earlier.dispatch_id,
            "the most tokens a rank": call.rules.max_tokens,
            "the dtype": str(call.x.dtype),
            "hidden": call.x.shape[1],
            "scales": None if scales is None else f"{scales.shape[1]} of {scales.dtype}",
            "quantize": call.quantize,
            "scale_layout": call.scale_layout,
            "layout": call.layout,
            "alignment": call.alignment,
            "top-k": None if call.ids is None else call.ids.shape[1],
            "the use of topk_weights": call.weights is not None,
            "num_experts": call.num_experts,
            "the placement": None
            if earlier or self.table is None
            else zlib.crc32(self.table.tobytes()),
        }

    def _plan(
        self, call: CheckedDispatch, physical: Indices, weights: Any, everyone: list[Header]
    ) -> HostPlan:
        me, ranks = self.geometry.rank, self.geometry.ranks
        width = self.geometry.experts_per_rank(call.num_experts)
        local = self.geometry.local_experts(call.num_experts)
        to_rank = physical // width
        rank, token = sent_rows(to_rank, ranks)
        sent = np.bincount(rank, minlength=ranks)

        # With everyone's counts, all ranks reach the same verdict on each capacity.
        mine = np.concatenate([sent, np.bincount(physical[physical >= 0], minlength=ranks * width)])
        counted = self._exchange.arrays(np.tile(mine.astype(np.int32), (ranks, 1))).astype(np.int64)
        received, totals = counted[:, me], counted.sum(axis=0)
        counts = totals[ranks:].reshape(ranks, width)
        for peer, theirs in enumerate(everyone):
            needed = rows_needed(call.layout, call.alignment, counts[peer], int(totals[peer]))
            if theirs.capacity is not None and needed > theirs.capacity:
                what = "rows for one expert" if call.layout == "masked" else "rows"
                raise UsageError(
                    f"dispatch: rank {peer} needs {needed} {what}, but its capacity is "
                    f"{theirs.capacity}. Raise the capacity"
                )
        self.count_load(counts.ravel())

        if weights is None:
            weights = np.ones(physical.shape, np.float32)
        ids = np.where(to_rank[token] == rank[:, None], physical[token] % width, -1).astype(
            np.int32
        )
        posted = self._exchange.arrays(
            np.hstack([ids, weights[token].view(np.int32)]), sent, received
        )
        local_ids, local_weights = np.hsplit(posted, 2)
        return HostPlan(
            dispatch_id=self.identity + self._operations,
            rank=me,
            ranks=ranks,
            layout=call.layout,
            alignment=call.alignment,
            capacity=call.capacity,
            has_weights=call.weights is not None,
            wide_ids=call.ids is not None and call.ids.dtype == torch.int64,
            to_rank=to_rank,
            weights=weights,
            arrived=received,
            local_ids=local_ids.astype(np.int64),
            local_weights=local_weights.copy().view(np.float32),
            counts=counts[me, :local].copy(),
            experts=host_copy(call.ids),
        )

    def combine(self, x: Any, plan: Any, options: CombineOptions) -> Tensor:
        self._begin("combine")
        try:
            require(options.waited is None, _NO_WAITED)
            require(options.extra is None, "the portable route adds up no extra columns")
            self.await_signals(x, plan, options)
            call = CheckedCombine(self.checker, self.geometry, x, plan, options)
            own = self.own_plan(plan)
            slots = None
            if call.ids is not None and own.experts is not None:
                slots = planned_slots(host_copy(call.ids), own.experts)
        except Exception as error:
            self.refuse("combine", str(error))
        shape = {
            "the plan": own.dispatch_id,
            "the dtype": str(call.x.dtype),
            "hidden": call.x.shape[1],
            "weighted": call.weighted,
        }
        self._agree("combine", shape)
        total = self._add_slots(call, own, slots) if call.by_slot else self._add_ranks(call, own)
        if call.out is None:
            return total
        with writing_to(call.out):
            return call.out.copy_(total)

    def _add_slots(self, call: CheckedCombine, plan: HostPlan, slots: Indices | None) -> Tensor:
        """The exact reduction: every slot's row returns, and its token's rank adds them up."""
        here, used = plan.local_ids >= 0, plan.to_rank >= 0
        sources = np.repeat(np.repeat(np.arange(plan.ranks), plan.arrived), here.sum(axis=1))
        got = self._send(
            call.x.index_select(0, on_device_of(call.x, plan.rows_of_slots()[here])),
            np.bincount(sources, minlength=plan.ranks),
            np.bincount(plan.to_rank[used], minlength=plan.ranks),
        )
        table = np.full(used.shape, -1)
        table[used] = np.argsort(np.argsort(plan.to_rank[used], kind="stable"))
        weights = plan.weights
        if slots is not None:
            table = np.where(slots < 0, -1, np.take_along_axis(table, slots, axis=1))
            weights = np.take_along_axis(weights, slots, axis=1)
        if call.weights is not None:
            weights = host_copy(call.weights)
        return add_up(got, table, weights if call.weighted else None, call.biases)

    def _add_ranks(self, call: CheckedCombine, plan: HostPlan) -> Tensor:
        """Each rank returns one sum for a token. Those are added by node, and then over nodes."""
        if plan.layout == "rank":
            sums = call.x[: len(plan.local_ids)]
        else:
            sums = add_up(
                call.x, plan.rows_of_slots(), plan.local_weights if call.weighted else None
            )
        rank, token = sent_rows(plan.to_rank, plan.ranks)
        got = self._send(sums, plan.arrived, np.bincount(rank, minlength=plan.ranks))
        if (nodes := max(self.nodes) + 1) > 1:
            pairs, pair = np.unique(token * nodes + np.array(self.nodes)[rank], return_inverse=True)
            got, token = add_up(got, table_of(pair, len(pairs))), pairs // nodes
        return add_up(got, table_of(token, plan.tokens), None, call.biases)

    def weigh_rows(
        self,
        plan: HostPlan,
        counts: Tensor,
        x: Tensor,
        weights: Tensor,
        others: Tensor | None,
        dots: Tensor | None,
    ) -> None:
        rows = x.view(plan.rows, x.shape[-1])
        used = on_device_of(x, plan.rows_of_slots()[plan.local_ids >= 0])
        own = rows.index_select(0, used)
        if dots is not None and others is not None:
            dots.index_copy_(
                0, used, arithmetic.dot(own, others.flatten(0, -2).index_select(0, used))
            )
        rows.index_copy_(0, used, arithmetic.scale(own, weights.index_select(0, used)))

    def keep_own_slots(
        self, plan: HostPlan, values: Tensor, topk_idx: Tensor | None, out: Tensor
    ) -> None:
        if plan.layout == "rank":
            own = plan.by_row(plan.local_ids, -1) >= 0
        else:
            slots = plan.by_row(np.broadcast_to(np.arange(plan.topk), plan.local_ids.shape), -1)
            own, values = slots[:, None] == np.arange(plan.topk), values.reshape(plan.rows, 1)
        out.copy_(values).masked_fill_(on_device_of(out, ~own), 0)

    def _lacks(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError("the portable route lacks the tables that DeepEP's interfaces need")

    count_routing = describe_plan = to_int8 = _lacks
    list_routes = spread_routes = map_arrivals = gather_slots = _lacks
