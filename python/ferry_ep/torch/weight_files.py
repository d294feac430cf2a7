"""Reads one rank's tensors from a transformers checkpoint on disk."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from ferry_ep.errors import UsageError
from ferry_ep.torch.conversions import Conversions
from ferry_ep.torch.fp8_weights import FP8_METHODS, Scaled, with_scales

_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts)\.(?P<id>\d+)\.(?P<matrix>.+)")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def has_weights(folder: str | os.PathLike[str]) -> bool:
    return any(Path(folder, name).is_file() for name in (_SINGLE, _INDEX))


def _read_index(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes())["weight_map"])
    except (ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"from_pretrained: {path} is not JSON with a weight_map: {error!r}"
        ) from error


def _transforms_at_run_time(quantization: dict[str, Any]) -> set[str]:
    """Where compressed-tensors applies rotations that it could not merge into the weights."""
    groups = (quantization.get("transform_config") or {}).get("config_groups", {})
    places = {each["location"] for group in groups.values() for each in group["apply"]}
    return places - {"weight_input", "weight_output"}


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
        if quantization and self.method not in (*FP8_METHODS, "mxfp4"):
            raise UsageError(
                f"from_pretrained: {name} is quantised by {self.method}, but Ferry reads only FP8 "
                "and MXFP4; use a bf16 copy of it"
            )
        if places := _transforms_at_run_time(self.quantization):
            raise UsageError(
                f"from_pretrained: the transform_config of {name} rotates its layers' "
                f"{min(places)} as they run, which Ferry does not do; use a bf16 copy of it"
            )
        self.keep_fp8 = keep_fp8
        self.kept_scales: dict[str, Tensor] = {}
        """With ``keep_fp8``, those of the experts' matrices that ``local_tensors`` left in FP8."""
        if keep_fp8 and self.method not in FP8_METHODS:
            raise UsageError(f"from_pretrained: {name} is not in FP8, so leave out keep_fp8")
        self.folder = Path(name)
        if not self.folder.is_dir():
            wanted = ["model*.safetensors*", "generation_config.json"]
            self.folder = Path(snapshot_download(self.name, allow_patterns=wanted, **hub))
        sharded = (self.folder / _INDEX).is_file() and not (self.folder / _SINGLE).is_file()
        self._file_of = _read_index(self.folder / _INDEX) if sharded else {}
        self.files = sorted(set(self._file_of.values())) or [_SINGLE]
        for file in self.files:
            if not (self.folder / file).is_file():
                raise UsageError(f"from_pretrained: {name} has no {file}")

    def config_for(self, meta_model: Any) -> Any:
        """The config to load with, which has transformers dequantize MXFP4 but not FP8.

        transformers' FP8 code refuses or misreads a matrix with a partial block, so ``Scaled``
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
        conversions = Conversions(meta_model)

        def is_stacked(key: str, tensor: Tensor) -> bool:
            # Of vectors, only scales have an element for each expert.
            if tensor.ndim < (1 if "_scale" in key else 2) or len(tensor) != experts:
                return False
            return ".experts." in conversions.target_of(key)[0]

        routed, dense = {}, {}
        for key, read in self._readers().items():
            if one := _ONE_EXPERT.fullmatch(key):
                # ERNIE numbers its image experts after its text experts, in one sequence.
                kind, expert = divmod(int(one["id"]), experts)
                if expert in held:
                    index = kind * len(held) + held.index(expert)
                    routed[f"{one['layer']}.{index}.{one['matrix']}"] = read(key)
            elif is_stacked(key, tensor := read(key)):
                routed[key] = tensor[held.start : held.stop]
            else:
                dense[key] = tensor
        if self.method is None:
            self._refuse_undeclared_quantisation(dense | routed, meta_model)
        if self.method not in FP8_METHODS:
            return dense | routed
        tensors = with_scales(self.name, dense | routed, self.quantization)
        for key in routed if self.keep_fp8 else ():
            if isinstance(kept := tensors.get(key), Scaled):
                tensors[key], self.kept_scales[key] = kept.weight, kept.block_scales(key)
        return tensors

    def _readers(self) -> dict[str, Callable[[str], Tensor]]:
        """What reads each tensor. If two files have one, the index decides."""
        from safetensors import SafetensorError, safe_open

        readers: dict[str, Callable[[str], Tensor]] = {}
        for name in self.files:
            try:
                file: Any = safe_open(self.folder / name, "pt")
            except SafetensorError as error:
                size = (self.folder / name).stat().st_size
                raise UsageError(
                    f"from_pretrained: {name} of {self.name} is not a whole safetensors file, at "
                    f"{size} bytes. It may be an unfinished download or a Git LFS pointer: {error}"
                ) from error
            for key in file.keys():  # noqa: SIM118 - it is no dict
                if key not in readers or self._file_of.get(key) == name:
                    readers[key] = file.get_tensor
        return readers

    def _refuse_undeclared_quantisation(self, tensors: dict[str, Tensor], model: Any) -> None:
        """transformers would convert such a weight, and drop its scales."""
        state, conversions = model.state_dict(), Conversions(model)
        for key, tensor in tensors.items():
            wanted = state.get(conversions.target_of(key)[0]) if tensor.itemsize == 1 else None
            if wanted is not None and wanted.is_floating_point():
                raise UsageError(
                    f"from_pretrained: {key} of {self.name} is {tensor.dtype}, but config.json has "
                    'no quantization_config. For FP8 with scales, add {"quant_method": "fp8"} '
                    "under that name, with the weight_block_size if that is not [128, 128]"
                )
