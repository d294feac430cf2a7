"""How transformers turns a checkpoint's tensors into a model's parameters."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor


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

    def apply_beside(self, companions: dict[str, Tensor], suffix: str) -> dict[str, Tensor]:
        """Convert tensors as those that they are named after, for parameters with this suffix."""
        by_pattern = {at: each for each in self._converters for at in each.source_patterns}
        done, converters = {}, {}
        for key in sorted(companions, key=self._loading.dot_natural_key):
            target, pattern = self.target_of(key)
            if (name := target + suffix) not in self._state:
                continue
            if pattern is None:
                done[name] = companions[key]
                continue
            if name not in converters:
                converters[name] = copy.deepcopy(by_pattern[pattern])
            converters[name].add_tensor(name, key, pattern, companions[key])
        for name, converter in converters.items():
            done |= converter.convert(name, self._model, self._model.config)
        return done
