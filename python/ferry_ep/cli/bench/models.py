"""The mixture-of-experts shapes of published models."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_ep.cli.errors import InputError


@dataclass(frozen=True)
class Model:
    """A layer's shape. Grouped routing keeps each token to ``topk_groups`` of the ``groups``."""

    name: str
    hidden: int
    experts: int
    topk: int
    groups: int = 1
    topk_groups: int = 1
    intermediate: int = 0
    """An expert's inner width, which only ``--layer`` uses."""


PRESETS = (
    Model(
        "DeepSeek-V3", hidden=7168, intermediate=2048, experts=256, topk=8, groups=8, topk_groups=4
    ),
    Model("Qwen3-30B-A3B", hidden=2048, intermediate=768, experts=128, topk=8),
    Model("GLM-4.5", hidden=5120, intermediate=1536, experts=160, topk=8),
    Model("Mixtral", hidden=4096, intermediate=14336, experts=8, topk=2),  # 8x7B
    Model("gpt-oss", hidden=2880, intermediate=2880, experts=128, topk=4),  # 120b
)
PRESET_NAMES = ", ".join(model.name for model in PRESETS)


def preset(name: str) -> Model:
    """Find a preset by its name, or the start of it, in any case."""
    matches = [model for model in PRESETS if model.name.lower().startswith(name.lower())]
    if len(matches) != 1:
        raise InputError(f"--preset is {name!r}, but must be one of {PRESET_NAMES}")
    return matches[0]
