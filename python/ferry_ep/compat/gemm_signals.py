"""The keywords with which SGLang overlaps ``low_latency_combine`` with the GEMM before it."""

from __future__ import annotations

from typing import NamedTuple

from ferry_ep.compat.refusals import require
from ferry_ep.results import Tensor
from ferry_ep.signals import Signals

# What SGLang leaves to the combine on Blackwell, unless it is told otherwise.
_MOST_SPARE_SMS = 32


class GemmSignals(NamedTuple):
    """The first four are for DeepGEMM, and the last two for FlashInfer's masked GEMM."""

    comp_signal: Tensor | None
    block_m: int
    threshold: int
    num_sms: int
    src_signals: Tensor | None
    src_signal_expect_value: int

    def native(self, device_index: int) -> Signals:
        require(
            (self.comp_signal is None) != (self.src_signals is None),
            "overlap needs either comp_signal or src_signals",
        )
        if self.comp_signal is not None:
            return Signals(self.comp_signal, self.block_m, self.threshold, self.num_sms)
        expected = self.src_signal_expect_value
        return Signals(self.src_signals, None, expected, _spare_sms(device_index, expected))


def _spare_sms(device_index: int, expected: int) -> int | None:
    """Each SM of FlashInfer's GEMM raises every counter once, so the value says how many it has."""
    if device_index < 0:
        return None
    import torch

    sms: int = torch.cuda.get_device_properties(device_index).multi_processor_count
    return max(min(sms - expected, _MOST_SPARE_SMS), 1)
