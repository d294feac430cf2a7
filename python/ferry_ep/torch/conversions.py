"""How transformers turns a checkpoint's tensors into a model's parameters."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor

from ferry_ep.errors import UsageError

_KEEP_BLOCKS = {"Concatenate", "MergeModulelist", "Transpose"}
"""The operations that move whole blocks of a matrix, and so can be applied to its scales too."""


class Conversions:
    """An architecture's renamings, and its converters, which stack, join and transpose tensors."""

    def __init__(self, model: Any) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        mapping = get_model_conversion_mapping(model)
        self._model, self._loading, self._state = model, loading, model.state_dict()
        self._renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]

    def target_of(self, key: str) -> tuple[str, str | None]:
        """The parameter that a stored tensor goes into, and its converter's pattern, if any."""
        found: tuple[str, str | None] = self._loading.rename_source_key(
            key, self._renamings, self._converters, self._model.base_model_prefix, self._state
        )
        return found

    def apply_to_scales(self, scales: dict[str, Tensor], suffix: str) -> dict[str, Tensor]:
        """Convert scales, given by their matrices' names, for the parameters with this suffix."""
        by_pattern = {at: each for each in self._converters for at in each.source_patterns}
        done, converters = {}, {}
        for key in sorted(scales, key=self._loading.dot_natural_key):
            target, pattern = self.target_of(key)
            if (name := target + suffix) not in self._state:
                continue
            if pattern is None:
                done[name] = scales[key]
                continue
            kinds = {type(operation).__name__ for operation in by_pattern[pattern].operations}
            if others := kinds - _KEEP_BLOCKS:
                raise UsageError(
                    f"from_pretrained: transformers applies {min(others)} to {key}, which would "
                    "part its values from their scales, so leave out keep_fp8"
                )
            if name not in converters:
                converters[name] = copy.deepcopy(by_pattern[pattern])
            converters[name].add_tensor(name, key, pattern, scales[key])
        for name, converter in converters.items():
            done |= converter.convert(name, self._model, self._model.config)
        return done
