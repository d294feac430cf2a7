"""Reads one rank's tensors from a transformers checkpoint on disk."""

from __future__ import annotations

import copy
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferry_ep.errors import UsageError
from ferry_ep.operators.block_scaled import EDGE
from ferry_ep.torch.conversions import Conversions

_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts)\.(?P<id>\d+)\.(?P<matrix>.+)")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8_METHODS = ("fp8", "compressed-tensors")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def has_weights(folder: str | os.PathLike[str]) -> bool:
    return any(Path(folder, name).is_file() for name in (_SINGLE, _INDEX))


class Checkpoint:
    """The safetensors files of a folder, or of a model on the Hub."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        quantization: dict[str, Any] | None = None,
        *,
        keep_fp8: bool = False,
        **hub: Any,
    ) -> None:
        from huggingface_hub import snapshot_download

        self.name, self.quantization = os.fspath(name), quantization or {}
        self.method: str | None = self.quantization.get("quant_method")
        if quantization and self.method not in (*_FP8_METHODS, "mxfp4"):
            raise UsageError(
                f"from_pretrained: {name} is quantised by {self.method}, but Ferry reads only FP8 "
                "and MXFP4; use a bf16 copy of it"
            )
        self.keep_fp8 = keep_fp8
        self.kept_scales: dict[str, Tensor] = {}
        """With ``keep_fp8``, those of the experts' matrices that ``local_tensors`` left in FP8."""
        if keep_fp8 and self.method not in _FP8_METHODS:
            raise UsageError(f"from_pretrained: {name} is not in FP8, so leave out keep_fp8")
        self.folder = Path(name)
        if not self.folder.is_dir():
            wanted = ["model*.safetensors*", "generation_config.json"]
            self.folder = Path(snapshot_download(self.name, allow_patterns=wanted, **hub))
        self.files = [_SINGLE]
        if (self.folder / _INDEX).is_file() and not (self.folder / _SINGLE).is_file():
            index = json.loads((self.folder / _INDEX).read_bytes())
            self.files = sorted(set(index["weight_map"].values()))
        for file in self.files:
            if not (self.folder / file).is_file():
                raise UsageError(f"from_pretrained: {name} has no {file}")

    def config_for(self, meta_model: Any) -> Any:
        """The config to load with, which has transformers dequantize MXFP4 but not FP8.

        transformers' FP8 code refuses or misreads a matrix with a partial block, so ``_Scaled``
        converts those weights.
        """
        config = copy.deepcopy(meta_model.config)
        if self.method == "mxfp4":
            config.quantization_config = self.quantization | {"dequantize": True}
        return config

    def local_tensors(self, meta_model: Any, held: range, experts: int) -> dict[str, Any]:
        """The checkpoint's state dict as if it had only the ``held`` experts, numbered from 0.

        The tensors are memory-mapped, so nothing is read yet.
        """
        from safetensors import safe_open

        conversions = Conversions(meta_model)

        def is_stacked(key: str, tensor: Tensor) -> bool:
            if tensor.ndim < 2 or len(tensor) != experts:
                return False
            return ".experts." in conversions.target_of(key)[0]

        routed, dense = {}, {}
        for name in self.files:
            with safe_open(self.folder / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - it is no dict
                    if one := _ONE_EXPERT.fullmatch(key):
                        # ERNIE numbers its image experts after its text experts, in one sequence.
                        kind, expert = divmod(int(one["id"]), experts)
                        if expert in held:
                            index = kind * len(held) + held.index(expert)
                            routed[f"{one['layer']}.{index}.{one['matrix']}"] = file.get_tensor(key)
                    elif is_stacked(key, tensor := file.get_tensor(key)):
                        routed[key] = tensor[held.start : held.stop]
                    else:
                        dense[key] = tensor
        if self.method not in _FP8_METHODS:
            return dense | routed
        tensors = self._scaled(dense | routed)
        for key in routed if self.keep_fp8 else ():
            if isinstance(kept := tensors.get(key), _Scaled):
                tensors[key], self.kept_scales[key] = kept.weight, kept.block_scales(key)
        return tensors

    def _scaled(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Put each FP8 weight together with its scales."""
        groups = self.quantization.get("config_groups", {}).values()
        blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
        block = self.quantization.get("weight_block_size") or next(filter(None, blocks), None)
        for key in list(tensors):
            stem = key.removesuffix(".weight")
            names = (f"{key}_scale_inv", f"{key}_scale", f"{stem}.scale", f"{stem}.qscale_weight")
            scales = next((name for name in names if name in tensors), None)
            weight = tensors.get(key)
            if weight is None or weight.ndim < 2:
                continue
            if weight.dtype in _FP8 and scales:
                tensors[key] = _Scaled.checked(key, weight, tensors.pop(scales), block)
            elif (
                weight.dtype in _FP8 or key.endswith("_packed") or (scales and weight.itemsize == 1)
            ):
                raise UsageError(
                    f"from_pretrained: {key} of {self.name} is {weight.dtype}, but not an FP8 "
                    "weight with its scales beside it; use a bf16 copy of the model"
                )
        unused = ("activation_scale", "input_scale")
        return {key: value for key, value in tensors.items() if not key.endswith(unused)}


@dataclass(frozen=True)
class _Scaled:
    """An FP8 weight, which is converted only as transformers reads it."""

    weight: Tensor
    scales: Tensor
    block: tuple[int, ...]

    @staticmethod
    def checked(key: str, weight: Tensor, scales: Tensor, declared: list[int] | None) -> _Scaled:
        """The scales may be for the whole matrix, for each row, or for blocks."""
        if scales.ndim < weight.ndim:
            scales = scales.reshape(*scales.shape, *[1] * (weight.ndim - scales.ndim))
        block = []
        for size, count, edge in zip(
            weight.shape[-2:], scales.shape[-2:], declared or (1, 1), strict=True
        ):
            if -(-size // edge) != count and size % count:
                raise UsageError(
                    f"from_pretrained: {key} is {list(weight.shape)}, which its scales of "
                    f"{list(scales.shape)} do not cover in blocks of {declared}"
                )
            block.append(edge if -(-size // edge) == count else size // count)
        return _Scaled(weight, scales, tuple(block))

    def __getitem__(self, _: object) -> Tensor:
        return self.weight.float().mul_(self._scale_for_every(1))

    def block_scales(self, key: str) -> Tensor:
        """The scales as ``Communicator.experts`` takes them."""
        if self.weight.dtype != torch.float8_e4m3fn or any(edge % EDGE for edge in self.block):
            raise UsageError(
                f"from_pretrained: {key} is {self.weight.dtype} in blocks of {list(self.block)}, "
                f"but keep_fp8 needs float8_e4m3fn in blocks of {EDGE} x {EDGE}"
            )
        return self._scale_for_every(EDGE)

    def _scale_for_every(self, step: int) -> Tensor:
        """A float32 scale for each ``step`` rows and columns."""
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:  # The scales are biased exponents, as in MXFP8.
            scales = (scales - 127).exp2()
        for dim, edge in zip((-2, -1), self.block, strict=True):
            scales = scales.repeat_interleave(edge // step, dim)
            scales = scales.narrow(dim, 0, self.weight.size(dim) // step)
        return scales
