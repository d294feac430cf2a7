"""A combine's signals on the engines that are written in torch, where the host waits for them all.

The checks repeat those of ``src/engine/ops/signals.cpp``.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np
import torch

from ferry_ep._native import MAX_SIGNALS
from ferry_ep.engines.checks import TensorChecker, integer, require, require_tensor
from ferry_ep.engines.host_plan import HostPlan, host_copy
from ferry_ep.frameworks.for_torch import dtype_name, plain
from ferry_ep.signals import Signals

_POLL_SECONDS = 1e-4


class CheckedSignals:
    def __init__(self, check: TensorChecker, given: Any, x: Any, plan: HostPlan) -> None:
        require(
            isinstance(given, tuple) and len(given) == len(Signals._fields),
            "signals must be a ferry_ep.Signals",
        )
        counters, block_rows, threshold, num_sms = given
        for name, tensor in (("x", x), ("signals", counters)):
            require_tensor(tensor, name)
            require(
                plain(tensor, name) is tensor,
                f"{name} would have to be copied, which cannot wait for signals",
            )
        self._counters, self._plan = check.any_shape(counters, "signals"), plan
        self._threshold = integer(threshold, "the signals' threshold", 1)
        if num_sms is not None:
            integer(num_sms, "the signals' num_sms", 1)
        self._masked = plan.layout == "masked"
        require(
            self._masked or block_rows is not None,
            "the signals need block_rows, except in the masked layout",
        )
        groups = plan.local_experts if self._masked else 1
        self._group_rows = max(plan.rows // max(groups, 1), 1)
        self._block_rows = (
            self._group_rows
            if block_rows is None
            else integer(block_rows, "the signals' block_rows", 1)
        )
        self._blocks = -(-self._group_rows // self._block_rows)
        self._check_counters(groups * self._blocks if plan.rows else 0)

    def _check_counters(self, count: int) -> None:
        counters, blocks = self._counters, f"x has {count} blocks of {self._block_rows} rows"
        require(
            count <= MAX_SIGNALS,
            f"{blocks}, but the limit for signals is {MAX_SIGNALS}. Use longer blocks",
        )
        require(
            counters.dtype in (torch.int32, torch.uint32),
            f"signals is {dtype_name(counters.dtype)}, but must be int32 or uint32",
        )
        require(counters.dim() == 1, f"signals has {counters.dim()} dimensions, but must have 1")
        require(len(counters) >= count, f"signals has {len(counters)} counters, but {blocks}")

    def wait(self, timeout: float) -> None:
        """Return once every block that has rows is ready. Raise after half of ``timeout``."""
        plan, deadline = self._plan, time.monotonic() + timeout / 2
        rows = np.arange(len(plan.local_ids)) if plan.layout == "rank" else plan.rows_of_slots()
        group, row = np.divmod(rows[rows >= 0], self._group_rows)
        needed = np.unique(group * self._blocks + row // self._block_rows)
        while True:
            late = time.monotonic() > deadline
            seen = host_copy(self._counters.view(torch.int32))
            missing = needed[seen[needed] < self._threshold]
            if len(missing) == 0:
                return
            expert, block = divmod(int(missing[0]), self._blocks)
            of = f" of its local expert {expert}" if self._masked else ""
            require(
                not late,
                f"it got no signal for block {block}{of} in half of its timeout: the counter is "
                f"{seen[missing[0]]}, but must reach {self._threshold}",
            )
            time.sleep(_POLL_SECONDS)
