"""Adapts transformers' Trainer, and the trainers built on it, to a model with sharded experts.

Trainer leaves the gradients to DDP, and the saving to rank 0 alone. No callback can change either,
so a trainer that is given a sharded model gets ``_ShardedTrainer`` mixed into its class.
"""

from __future__ import annotations

import functools
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from ferry_ep_hooks import when_imported
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ferry_ep.errors import UsageError
from ferry_ep.groups import as_group
from ferry_ep.torch import checkpoint, gradients
from ferry_ep.torch.adapters import is_adapter
from ferry_ep.torch.ddp import hide_experts_from_ddp
from ferry_ep.torch.experts import held_by
from ferry_ep.torch.gathering import gather_state_dict
from ferry_ep.torch.mixins import mix_in
from ferry_ep.torch.pretrained import load_local_weights
from ferry_ep.torch.sharded import parts_of
from ferry_ep.torch.shards import is_dtensor, local_state
from ferry_ep.torch.weight_files import Checkpoint, has_weights

_OPTIMIZER = "optimizer"
"""The optimizer's folder in each checkpoint.

The name makes a Trainer without Ferry fail on it, and not resume silently with no optimizer state.
"""
_SCHEDULER = "scheduler.pt"
_WHOLE_TENSOR_OPTIMIZERS = ("adafactor", "apollo", "galore", "lomo", "muon", "stable_adamw")


class _ShardedTrainer:
    """The methods of Trainer that Ferry overrides."""

    def create_accelerator_and_postprocess(self: Any) -> None:
        """Patch clipping again, since a hyperparameter search makes an accelerator per trial."""
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        self.accelerator.clip_grad_norm_ = functools.partial(_clip, self)

    def _wrap_model(self: Any, model: nn.Module, training: bool = True, **options: Any) -> Any:
        hide_experts_from_ddp(self.model)
        if training and not any(p.requires_grad for p in gradients.dense_parameters(self.model)):
            # DDP would have nothing to reduce. accelerate prepares no model twice, so preparing it
            # for evaluation first keeps DDP away.
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super()._wrap_model(model, training, **options)  # type: ignore[misc]

    def training_step(self: Any, *args: Any, **options: Any) -> Any:
        loss = super().training_step(*args, **options)  # type: ignore[misc]
        if self.accelerator.sync_gradients:
            # A model has no DDP if accelerate had prepared it before training, as for an
            # evaluation.
            wrappers = self.model_wrapped.modules()
            under_ddp = any(isinstance(each, DistributedDataParallel) for each in wrappers)
            gradients.reduce_gradients(self.model, dense=not under_ddp)
        return loss

    def save_model(self: Any, *args: Any, **options: Any) -> None:
        # Trainer calls save_model again from within, through push_to_hub.
        outer = getattr(self, "_gathered", None)
        adapted = any(map(is_adapter, self.model.modules())) and hasattr(self.model, "peft_config")
        self._gathered = gather_state_dict(self.model, adapters_only=adapted)
        try:
            super().save_model(*args, **options)  # type: ignore[misc]
        finally:
            self._gathered = outer

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict or getattr(self, "_gathered", None))  # type: ignore[misc]

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        checkpoint.save_optimizer(Path(output_dir, _OPTIMIZER), self.model, _inner(self.optimizer))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    def _load_optimizer_and_scheduler(self: Any, folder: str | None) -> None:
        if folder is None or not Path(folder, _OPTIMIZER).is_dir():
            # An unsharded run saved the state of all experts. The first step cuts it to this
            # rank's.
            super()._load_optimizer_and_scheduler(folder)  # type: ignore[misc]
            return
        checkpoint.load_optimizer(Path(folder, _OPTIMIZER), self.model, _inner(self.optimizer))
        self.lr_scheduler.load_state_dict(torch.load(Path(folder, _SCHEDULER), weights_only=True))

    def _load_from_checkpoint(self: Any, folder: str, *args: Any, **options: Any) -> None:
        if not _load_weights(self.model, folder):
            super()._load_from_checkpoint(folder, *args, **options)  # type: ignore[misc]

    def _load_best_model(self: Any) -> None:
        if not _load_weights(self.model, self.state.best_model_checkpoint):
            super()._load_best_model()  # type: ignore[misc]


def _clip(trainer: Any, _: object, max_norm: float, norm_type: float = 2) -> Tensor:
    if norm_type != 2:
        raise UsageError(f"Trainer: Ferry clips by the 2-norm, and not the {norm_type}-norm")
    trainer.accelerator.unscale_gradients()
    return gradients.clip_grad_norm_(trainer.model, max_norm)


def _inner(optimizer: Any) -> Any:
    """The optimizer beneath accelerate's wrappers, of which each call of ``train`` adds one."""
    return _inner(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def _load_weights(model: Any, folder: str) -> bool:
    """Load a folder that ``save_pretrained`` wrote, and return whether it was one.

    Trainer's own loading would skip the experts, which have other names on disk.
    """
    import transformers

    if not (isinstance(model, transformers.PreTrainedModel) and has_weights(folder)):
        return False
    ep = next(iter(parts_of(model).values())).holder.ep
    files = Checkpoint(folder)
    # Making a model draws from the generator, which a resumed run must find as it was.
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            meta_model = type(model)(model.config)
        saved, _ = load_local_weights(files, meta_model, ep, model.dtype, like=model)
    state = saved.state_dict()
    # What the program has added to the model is not in its config.
    if added := model.state_dict().keys() - state.keys():
        tensors = files.local_tensors(meta_model, held_by(ep), ep.num_experts)
        state |= {name: tensors[name] for name in added & tensors.keys()}
    model.load_state_dict(state)
    return True


def _refusal(trainer: Any) -> str | None:
    """Say why this trainer cannot train sharded experts, or return None if it can."""
    replaced = [name for name, value in vars(_ShardedTrainer).items() if callable(value)]
    if missing := [name for name in replaced if not hasattr(trainer, name)]:
        return f"Ferry cannot adapt a version that has no {missing[0]}. It is tested with 5.27"
    sharding = trainer.is_deepspeed_enabled or trainer.args.fsdp or trainer.is_fsdp_enabled
    if sharding or any(map(is_dtensor, trainer.model.parameters())):
        return (
            "its fsdp and deepspeed options, and fully_shard, cannot go with Ferry's experts here. "
            "Leave them out, or load the model with transformers' DistributedConfig(fsdp_size=, "
            'ep_size=, ep_implementation="ferry")'
        )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        return (
            "Ferry's experts go with data parallelism only here. For tensor parallelism, load the "
            'model with DistributedConfig(tp_size=, ep_size=, ep_implementation="ferry")'
        )
    if any(name in trainer.args.optim.value for name in _WHOLE_TENSOR_OPTIMIZERS):
        return (
            f"{trainer.args.optim.value} takes statistics over a whole tensor, of which each rank "
            "has only its own experts. Use an optimizer that goes element by element, as AdamW does"
        )
    if trainer.args.save_on_each_node:
        return "save_on_each_node would leave each node part of the experts. Use a shared folder"
    ranks = next(iter(parts_of(trainer.model).values())).holder.ep.world_size
    if trainer.args.world_size % ranks:
        return (
            f"it sees {trainer.args.world_size} process(es), but the experts are on {ranks}. "
            "Start the job with torchrun, and on the CPU pass use_cpu=True"
        )
    return None


def _adopt(trainer: Any) -> None:
    """Mix Ferry's methods into a trainer if its model is sharded, and leave any other as it is."""
    if not any(part.holder.ep.world_size > 1 for part in parts_of(trainer.model).values()):
        return
    if refusal := _refusal(trainer):
        raise UsageError(f"Trainer: {refusal}")
    mix_in(_ShardedTrainer, trainer)
    trainer.accelerator.clip_grad_norm_ = functools.partial(_clip, trainer)


def _adapt_trainer(module: ModuleType) -> None:
    usual_init, usual_train = module.Trainer.__init__, module.Trainer.train

    @functools.wraps(usual_init)
    def construct(trainer: Any, *args: Any, **options: Any) -> None:
        usual_init(trainer, *args, **options)
        _adopt(trainer)

    @functools.wraps(usual_train)
    def train(trainer: Any, *args: Any, **options: Any) -> Any:
        _adopt(trainer)  # Its model may have been sharded since.
        return usual_train(trainer, *args, **options)

    module.Trainer.__init__, module.Trainer.train = construct, train


def _adapt_hash(module: Any) -> None:
    """Make TRL's hash of a model cover every rank's experts.

    TRL names its cache of a reference model's log-probabilities by that hash.
    """
    usual: Any = getattr(module, "hash_module", None)

    def hash_module(model: nn.Module) -> Any:
        if not parts_of(model):
            return usual(model)
        own = usual(SimpleNamespace(state_dict=lambda: local_state(model.state_dict())))
        return b"".join(as_group(None).all_gather(own.encode())).decode()

    module.hash_module = hash_module


def install() -> None:
    when_imported("transformers.trainer", _adapt_trainer)
    for name in ("dpo", "kto"):
        when_imported(f"trl.trainer.{name}_trainer", _adapt_hash)
