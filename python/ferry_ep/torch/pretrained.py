"""Load a transformers checkpoint with each rank reading only its own experts."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ferry_ep.communicator import Communicator
from ferry_ep.errors import EnvironmentError, UsageError  # noqa: A004
from ferry_ep.torch.experts import held_by
from ferry_ep.torch.sharding import MATRICES, adapt_methods, connect, find_experts, replace_experts

_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts)\.(?P<id>\d+)\.(?P<matrix>.+)")
# The last two are Granite's names on disk.
_ALL_EXPERTS = re.compile(r".+\.(experts\.(gate_up|down)_proj|\w*moe\.(in|out)put_linear\.weight)")


def from_pretrained(
    name: str | os.PathLike[str],
    group: Any = None,
    *,
    device: Any = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    capacity: int | None = None,
    fold_weights: bool = False,
    **settings: Any,
) -> tuple[Any, Communicator]:
    """Load a causal language model that no one rank could hold. Every rank must call it.

    The result is that of ``AutoModelForCausalLM.from_pretrained`` followed by ``shard_experts``.

    Args:
        name: A folder with safetensors weights, or a model's name on the Hugging Face Hub.
        device: By default ``"cuda"``, or that of the communicator which is given as ``group``.
        dtype, revision, attn_implementation: As transformers takes them.
        group, capacity, fold_weights, settings: As for ``shard_experts``.

    Returns:
        The model and its communicator.
    """
    try:
        import transformers
    except ImportError as error:
        raise EnvironmentError("from_pretrained: pip install 'transformers>=5'") from error

    config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    if getattr(config, "quantization_config", None):
        raise UsageError(f"from_pretrained: {name} is quantised; use a bf16 copy of it")
    with torch.device("meta"):
        outline: Any = transformers.AutoModelForCausalLM.from_config(config)
    originals = find_experts(outline)
    files = _weight_files(name, revision)
    if device is None and not isinstance(group, Communicator):
        device = "cuda"
    ep = connect(originals, group, device, settings)

    # transformers knows each architecture's names on disk and how to fuse them. So it does the
    # loading, into a model that has shed the other ranks' experts by the time it is filled.
    whole: Any = type(outline)

    def construct(model: Any, *args: Any, **options: Any) -> None:
        whole.__init__(model, *args, **options)
        replace_experts(model, ep, capacity, fold_weights)

    # With another module's name it would pass for custom code, whose names are not converted.
    members = {"__init__": construct, "__module__": whole.__module__}
    sharded: Any = type(whole.__name__, (whole,), members)
    model, report = sharded.from_pretrained(
        None,
        config=config,
        state_dict=_share(files, held_by(ep), originals),
        dtype=dtype,
        attn_implementation=attn_implementation,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"from_pretrained: {name} lacks {len(missing)} tensors: {missing[:3]}")
    model.__class__ = whole
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    with suppress(OSError):  # A checkpoint need not have one.
        model.generation_config = transformers.GenerationConfig.from_pretrained(files[0].parent)
    model.to(ep.device)
    adapt_methods(model)
    return model, ep


def _weight_files(name: str | os.PathLike[str], revision: str | None) -> list[Path]:
    from huggingface_hub import snapshot_download

    folder = Path(name)
    if not folder.is_dir():
        wanted = ["model*.safetensors*", "generation_config.json"]
        folder = Path(snapshot_download(os.fspath(name), revision=revision, allow_patterns=wanted))
    names = ["model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.is_file() and not (folder / names[0]).is_file():
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    for file in names:
        if not (folder / file).is_file():
            raise UsageError(f"from_pretrained: {name} has no {file}")
    return [folder / file for file in names]


def _share(files: list[Path], held: range, originals: dict[str, Any]) -> dict[str, Tensor]:
    """A checkpoint that has just these experts. Its tensors map the files, and are not yet read."""
    from safetensors import safe_open

    share = {}
    fused = False
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 - it is no dict
                if one := _ONE_EXPERT.fullmatch(key):
                    if int(one["id"]) in held:
                        place = held.index(int(one["id"]))
                        share[f"{one['layer']}.{place}.{one['matrix']}"] = file.get_tensor(key)
                elif _ALL_EXPERTS.fullmatch(key):
                    share[key], fused = file.get_tensor(key)[held.start : held.stop], True
                else:
                    share[key] = file.get_tensor(key)
    if not held and not fused:
        for layer, original in originals.items():
            for matrix in MATRICES:
                share[f"{layer}.{matrix}"] = torch.empty(0, *getattr(original, matrix).shape[1:])
    return share
