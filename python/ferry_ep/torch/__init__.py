"""Expert-parallel layers for torch, and what training and serving them needs."""

from torch import __version__ as _torch_version

from ferry_ep import errors as _errors
from ferry_ep.operators.grouped import grouped_linear
from ferry_ep.torch import trainer
from ferry_ep.torch.checkpoint import load_checkpoint, save_checkpoint
from ferry_ep.torch.ddp import hide_experts_from_ddp
from ferry_ep.torch.experts import Experts
from ferry_ep.torch.gathering import gather_state_dict
from ferry_ep.torch.generation import uneven_steps
from ferry_ep.torch.gradients import (
    clip_grad_norm_,
    dense_parameters,
    expert_parameters,
    reduce_gradients,
)
from ferry_ep.torch.moe import MoE, Router
from ferry_ep.torch.pretrained import from_pretrained
from ferry_ep.torch.sharding import shard_experts
from ferry_ep.torch.shards import Shard, local_state

__all__ = [
    "Experts",
    "MoE",
    "Router",
    "Shard",
    "clip_grad_norm_",
    "dense_parameters",
    "expert_parameters",
    "from_pretrained",
    "gather_state_dict",
    "grouped_linear",
    "hide_experts_from_ddp",
    "load_checkpoint",
    "local_state",
    "reduce_gradients",
    "save_checkpoint",
    "shard_experts",
    "uneven_steps",
]

if _torch_version < "2.6":  # It compares as a version, and not as text.
    raise _errors.EnvironmentError(
        f"ferry_ep.torch does not work with torch {_torch_version}: install 2.11 or later. A "
        "Communicator, with its experts(), needs only 2.4"
    )
trainer.install()
