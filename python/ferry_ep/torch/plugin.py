"""``ep_implementation="ferry"``, a plug-in for transformers' own expert parallelism.

transformers shards the weights, reduces the gradients and saves the model. Ferry runs the fused
layer on those weights where it can, and otherwise only moves the tokens.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementation

from ferry_ep.communicator import Communicator
from ferry_ep.torch.transformers_experts import activation_of, mlps_of

_communicators: WeakKeyDictionary[ProcessGroup, Communicator] = WeakKeyDictionary()


class FerryEP(EPImplementation):  # type: ignore[misc]
    """Runs the fused layer, or the model's own experts between a dispatch and a combine."""

    def __init__(self, experts: Any, *meshes: Any) -> None:
        super().__init__(experts, *meshes)
        experts._plugged_into_ferry = True
        self._module = experts

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = self.num_local_experts * self.ep_mesh.size()
        ep = self._communicator(experts, hidden_states.device)
        x, ids, weights = map(self._own_tokens, (hidden_states, top_k_index, top_k_weights))
        if self._fuses(ep, x, experts):
            y = ep.fused_experts(x, ids, weights, mlps_of(self._module, x.dtype))
        else:
            got = ep.dispatch(x, ids, weights.float(), num_experts=experts)
            assert isinstance(got.x, Tensor)
            y = ep.combine(self._compute(got.x, got.counts), got.plan)
        return self._every_token(y, len(hidden_states))

    def _fuses(self, ep: Communicator, x: Tensor, experts: int) -> bool:
        """Quantised weights, and those of another dtype than the tokens', keep their own code."""
        activation = activation_of(self._module) if experts == ep.num_experts else None
        if activation is None:
            return ep.fuses(x, x.dtype, 0, 0, None)
        down = self._module.down_proj
        plain = down.dtype == x.dtype and type(down) in (Tensor, torch.nn.Parameter)
        return ep.fuses(x, x.dtype, down.shape[1], down.shape[2], activation if plain else None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _communicator(self, experts: int, device: torch.device) -> Any:
        """The communicator that all layers share.

        It is created in the first forward pass, since the layers are built on the meta device.
        """
        group = self.ep_mesh.get_group()
        if group not in _communicators:
            _communicators[group] = Communicator(group, experts, device)
        return _communicators[group]

    def _compute(self, rows: Tensor, counts: Tensor) -> Tensor:
        count = len(rows)
        if count == 0:
            # The experts run on a dummy row, since FSDP's collectives would hang without their
            # backward.
            rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
            ids = counts.new_zeros(1, dtype=torch.long)
        else:
            ids = torch.repeat_interleave(counts.long(), output_size=count)
        results: Tensor = self.experts_forward(rows, ids.unsqueeze(1), rows.new_ones(len(rows), 1))
        return results[:count].to(rows.dtype)

    def _own_tokens(self, shared: Tensor) -> Tensor:
        """The ranks of a tensor-parallel group have one batch, so each sends a slice of it."""
        if self.tp_mesh.size() == 1:
            return shared
        everywhere = DTensor.from_local(shared, self.tp_mesh, [Replicate()])
        return everywhere.redistribute(placements=[Shard(0)]).to_local()

    def _every_token(self, own: Tensor, tokens: int) -> Tensor:
        """The inverse of ``_own_tokens``: gather the slices over the tensor-parallel group."""
        if self.tp_mesh.size() == 1:
            return own
        shape, stride = torch.Size((tokens, own.shape[1])), (own.shape[1], 1)
        sliced = DTensor.from_local(own, self.tp_mesh, [Shard(0)], shape=shape, stride=stride)
        return sliced.full_tensor()
