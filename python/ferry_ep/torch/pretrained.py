"""Load a transformers checkpoint with each rank reading only its own experts."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ferry_ep.communicator import Communicator
from ferry_ep.errors import EnvironmentError, UsageError  # noqa: A004
from ferry_ep.torch.experts import held_by
from ferry_ep.torch.fp8_experts import Fp8Experts, load_scales, make_room_for_fp8, why_not_in_fp8
from ferry_ep.torch.mixins import mix_in
from ferry_ep.torch.sharding import connect, convert, drop_remote_experts, find_experts
from ferry_ep.torch.weight_files import Checkpoint

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


def from_pretrained(
    name: str | os.PathLike[str],
    group: Any = None,
    *,
    device: Any = None,
    model_class: Any = None,
    dtype: torch.dtype | str | None = None,
    attn_implementation: str | None = None,
    capacity: int | None = None,
    fold_weights: bool = False,
    keep_fp8: bool = False,
    **options: Any,
) -> tuple[Any, Communicator]:
    """Load a transformers model that no one rank could hold. Every rank must call it.

    The result is that of ``model_class.from_pretrained`` followed by ``shard_experts``. FP8 and
    MXFP4 weights are converted to ``dtype`` as they are read.

    Args:
        name: A folder with safetensors weights, or a model's name on the Hugging Face Hub.
        device: By default ``"cuda"``, or that of the communicator or mesh that is ``group``.
        model_class: By default ``AutoModelForCausalLM``, or ``AutoModelForImageTextToText`` for an
            architecture that has only that.
        dtype, attn_implementation: As transformers takes them.
        group, capacity, fold_weights: As for ``shard_experts``.
        keep_fp8: Leaves an FP8 checkpoint's routed experts in FP8, and freezes the model.
        options: Settings of the communicator, values for the model's config, and the Hub's
            ``revision``, ``token``, ``cache_dir``, ``local_files_only`` and ``force_download``.

    Returns:
        The model and its communicator.
    """
    try:
        import transformers
    except ImportError as error:
        raise EnvironmentError("from_pretrained: pip install 'transformers>=5'") from error

    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    of_communicator = inspect.signature(Communicator).parameters.keys() - {"num_experts"}
    settings = {key: options.pop(key) for key in of_communicator & options.keys()}
    config = transformers.AutoConfig.from_pretrained(name, **hub)
    _override(config, options)
    if model_class is None:
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        seeing = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = "ImageTextToText" if seeing and not causal else "CausalLM"
        model_class = getattr(transformers, f"AutoModelFor{kind}")
    holders = config, config.get_text_config()
    declared = [vars(holder).pop("quantization_config", None) for holder in holders]
    quantization = next(filter(None, declared), None)
    checkpoint = Checkpoint(name, quantization, keep_fp8=keep_fp8, **hub)
    generation = None
    if (checkpoint.folder / "generation_config.json").is_file():
        generation = transformers.GenerationConfig.from_pretrained(checkpoint.folder)
    with torch.device("meta"):
        meta_model = getattr(model_class, "from_config", model_class)(config)
    if device is None and not isinstance(group, Communicator | DeviceMesh):
        device = "cuda"
    layers = find_experts(meta_model)
    for path, layer in layers.items():
        if keep_fp8 and (reason := why_not_in_fp8(layer)):
            raise UsageError(f"from_pretrained: {path} {reason}, so leave out keep_fp8")
    ep = connect(layers, group, device, settings)

    dtype = config.dtype if dtype in (None, "auto") else dtype
    model, originals = load_local_weights(checkpoint, meta_model, ep, dtype, attn_implementation)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if generation is not None:
        model.generation_config = generation
    convert(model, originals, ep, capacity, fold_weights)
    if keep_fp8:
        for layer in originals.values():
            mix_in(Fp8Experts, layer)
        model.requires_grad_(False)
    return model, ep


def _override(config: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        holders = [each for each in (config, config.get_text_config()) if hasattr(each, key)]
        if not holders:
            raise UsageError(
                f"from_pretrained: {key} is neither a setting of a communicator nor a value of "
                f"{type(config).__name__}"
            )
        for holder in holders:
            setattr(holder, key, value)


def load_local_weights(
    checkpoint: Checkpoint,
    meta_model: Any,
    ep: Communicator,
    dtype: torch.dtype | str | None,
    attn_implementation: str | None = None,
    like: torch.nn.Module | None = None,
) -> tuple[Any, dict[str, Any]]:
    """Load ``meta_model``'s architecture into host memory, with only this rank's experts.

    Returns the model, and its expert modules by name. If ``like`` is given, the tensors get the
    shapes and dtypes that they have in it.
    """
    whole = type(meta_model)
    originals: dict[str, Any] = {}

    # transformers does the loading, since it knows each architecture's names on disk and how to
    # fuse them. This constructor drops the other ranks' experts before any weight is read.
    def construct(model: Any, *args: Any, **options: Any) -> None:
        whole.__init__(model, *args, **options)
        originals.update(find_experts(model))
        drop_remote_experts(originals, ep)
        for layer in originals.values() if checkpoint.keep_fp8 else ():
            make_room_for_fp8(layer)
        wanted = like.state_dict(keep_vars=True) if like is not None else {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name in wanted:
                tensor.data = torch.empty_like(wanted[name], device=tensor.device)

    # transformers takes a class from any other module for custom code, and does not convert its
    # weights' names.
    members = {"__init__": construct, "__module__": whole.__module__}
    sharded: Any = type(whole.__name__, (whole,), members)
    model, report = sharded.from_pretrained(
        None,
        config=checkpoint.config_for(meta_model),
        state_dict=checkpoint.local_tensors(meta_model, held_by(ep), ep.num_experts),
        dtype=dtype or (torch.bfloat16 if checkpoint.method else None),
        attn_implementation=attn_implementation,
        output_loading_info=True,
    )
    model.__class__ = whole
    state = model.state_dict()
    # A rank that holds no expert has nothing to read for them.
    if missing := sorted(key for key in report["missing_keys"] if state[key].numel()):
        raise UsageError(
            f"from_pretrained: {checkpoint.name} lacks {len(missing)} tensors: {missing[:3]}"
        )
    if checkpoint.keep_fp8:
        load_scales(model, originals, checkpoint.kept_scales)
    return model, originals
