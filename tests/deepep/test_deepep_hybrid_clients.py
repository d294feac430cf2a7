"""The HybridEP dispatchers of Megatron, torchtitan and NeMo, unmodified, against dense experts.

They need newer releases than the suite pins, so `make test-hybrid` runs them. They are written for
CUDA. On the CPU, torch is made to stand in for that, and their own code is left alone.
"""

import contextlib
import importlib.metadata
import sys
import types
import typing
import warnings

import pytest
from packaging.version import Version
from support.deepep import gloo
from support.worlds import TORCH, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.nodes("1", "2x1")]

EXPERTS, TOPK, TOKENS, HIDDEN = 8, 3, 128, 64


def needs(name, least):
    try:
        missing = Version(importlib.metadata.version(name)) < Version(least)
    except importlib.metadata.PackageNotFoundError:
        missing = True
    return pytest.mark.skipif(missing, reason=f"needs {name} {least}: run make test-hybrid")


class Layer:
    """An expert scales each column. All values are small, so every sum is exact even in bf16.

    A `crowded` layer sends every token to the first rank's experts.
    """

    def __init__(self, me, crowded=False):
        torch, seed = me.torch, me.seed()
        self.me, self.generator = me, torch.Generator().manual_seed(seed)
        self.scales = self.integers(2, EXPERTS, HIDDEN)
        self.generator.manual_seed(seed + 1000 * (me.rank + 1))
        self.x, self.gradient = self.integers(2, TOKENS, HIDDEN), self.integers(1, TOKENS, HIDDEN)
        choice = EXPERTS // me.size if crowded else EXPERTS
        self.ids = torch.rand(TOKENS, choice, generator=self.generator).topk(TOPK).indices
        self.routes = torch.zeros(TOKENS, EXPERTS, dtype=torch.bool).scatter(1, self.ids, True)
        self.probs = (self.integers(1, TOKENS, EXPERTS).abs() + 1) / 2

    def integers(self, most, *shape):
        return self.me.torch.randint(-most, most + 1, shape, generator=self.generator).float()

    def reference(self):
        """This rank's output, then the gradients of its rows, probabilities and experts."""
        me, torch = self.me, self.me.torch
        x, probs, scales = (
            each.clone().requires_grad_() for each in (self.x, self.probs, self.scales)
        )
        y = x * ((probs * self.routes) @ scales)
        y.backward(self.gradient)
        total = torch.from_numpy(sum(me.gather(scales.grad.numpy())))
        return y.detach(), x.grad, probs.grad, total.chunk(me.size)[me.rank]

    def run(self, moe):
        """Runs moe(x, dense probs, experts) both ways, and gives what `reference` does."""
        me, torch = self.me, self.me.torch
        parts = self.x.bfloat16(), self.probs, self.scales.chunk(me.size)[me.rank]
        x, probs, scales = (part.to(me.device, copy=True).requires_grad_() for part in parts)

        def experts(rows, counts, weights=None):
            """As a grouped GEMM does, this reads no row past the counts."""
            factors = scales.repeat_interleave(counts.to(me.device), 0)
            used = len(factors)
            if weights is not None:
                factors = factors * weights[:used, None]
            output = (rows[:used].float() * factors).bfloat16()
            return torch.cat([output, output.new_zeros(len(rows) - used, HIDDEN)])

        y = moe(x, probs, experts)
        y.backward(self.gradient.to(me.device, torch.bfloat16))
        return [part.detach().float().cpu() for part in (y, x.grad, probs.grad, scales.grad)]

    def check(self, results):
        for got, want in zip(results, self.reference(), strict=True):
            self.me.torch.testing.assert_close(got, want, rtol=0, atol=0)


@contextlib.contextmanager
def client(me):
    """Gives `torch.distributed`. On the CPU, a tensor that is asked for on CUDA is made there."""
    from unittest import mock

    torch = me.torch

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), keywords=None):
            if keywords and keywords.get("device") == "cuda":
                keywords = keywords | {"device": "cpu"}
            return function(*args, **keywords or {})

    if sys.version_info < (3, 12):  # All that Megatron needs of Python 3.12.
        typing.override = lambda method: method
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not me.cuda:
            stack.enter_context(me.environment("FERRY_DEVICE", "cpu"))
            stack.enter_context(OnCpu())
            stack.enter_context(mock.patch.object(torch.cuda, "synchronize"))
        yield stack.enter_context(gloo(me))


class Megatron:
    def __init__(self, me, dist, **settings):
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher

        self.me = me
        self.config = config = TransformerConfig(
            num_layers=1, hidden_size=HIDDEN, num_attention_heads=1, num_moe_experts=EXPERTS
        )
        # These come after its checks, which demand Transformer Engine for the experts.
        vars(config).update(
            moe_token_dispatcher_type="flex",
            moe_flex_dispatcher_backend="hybridep",
            moe_router_topk=TOPK,
            **settings,
        )
        alone, _ = dist.new_subgroups(1)
        groups = types.SimpleNamespace(ep=dist.group.WORLD, tp_ep=dist.group.WORLD, expt_tp=alone)
        local = EXPERTS // me.size
        own = list(range(me.rank * local, (me.rank + 1) * local))
        self.token_dispatcher = MoEFlexTokenDispatcher(local, own, config, groups)

    def run(self, layer):
        def moe(x, probs, experts):
            each, routes = self.token_dispatcher, layer.routes.to(self.me.device)
            rows = each.token_dispatch(*each.dispatch_preprocess(x, routes, probs))
            output = experts(*each.dispatch_postprocess(*rows))
            return each.combine_postprocess(each.token_combine(each.combine_preprocess(output)))

        return layer.run(moe)


def with_retry(megatron, step):
    """Megatron's own runner, which repeats a step without a capacity if that overflowed."""
    from unittest import mock

    from megatron.core.transformer.moe.paged_stash import PagedStashRunner

    model = types.SimpleNamespace(
        config=megatron.config,
        decoder=types.SimpleNamespace(layers=[types.SimpleNamespace(mlp=megatron)]),
        mtp_process=False,
        modules=list,
        zero_grad_buffer=lambda: None,
    )
    no_streams = mock.patch.object(megatron.me.torch.cuda, "Stream")
    with contextlib.nullcontext() if megatron.me.cuda else no_streams:
        runner = PagedStashRunner(megatron.config, False, [model], None, lambda **_: step())
    return runner(
        model=[model], data_iterator=None, num_microbatches=1, seq_length=1, forward_only=False
    )


@needs("megatron-core", "0.21")
@on_ranks(2, worlds=TORCH, fresh={})
def test_megatron(me):
    with client(me) as dist:
        from megatron.core.transformer.moe import fused_a2a

        assert fused_a2a.HAVE_HYBRIDEP_DENSE_ROUTING
        for mode in ("indices", "bool"):
            for padded in (False, True):
                settings = {"moe_hybridep_routing_map_mode": mode, "moe_use_grouped_tensor": padded}
                layer = Layer(me)
                layer.check(Megatron(me, dist, **settings).run(layer))

        # Padding to a capacity gives each expert 48 tokens, and some tokens every expert.
        layer = Layer(me)
        kept = (layer.routes * 2.0 + (me.torch.arange(TOKENS) < 4)[:, None] * 3).topk(48, dim=0)
        layer.routes = me.torch.zeros_like(layer.routes).scatter(0, kept.indices, True)
        settings = {"moe_pad_expert_input_to_capacity": True, "moe_expert_capacity_factor": 1.0}
        layer.check(Megatron(me, dist, **settings).run(layer))

        # Each expert is padded to 256 rows, which a factor of 2.5 holds and one of 1 does not.
        settings = {"moe_expert_rank_capacity_factor": 2.5, "moe_use_grouped_tensor": True}
        megatron = Megatron(me, dist, **settings)
        for overflows in (False, True, False):
            layer, attempts = Layer(me), []
            megatron.token_dispatcher._comm_manager.moe_expert_rank_capacity_factor = (
                1.0 if overflows else 2.5
            )

            def step(layer=layer, attempts=attempts):
                attempts.append(megatron.run(layer))
                return attempts[-1]

            layer.check(with_retry(megatron, step))
            assert len(attempts) == 1 + overflows
            assert attempts[0][0].isnan().all() == overflows
        fused_a2a._hybrid_ep_buffer.runtime.check()


@needs("torchtitan", "0.4")
@on_ranks(2, worlds=TORCH, fresh={})
def test_torchtitan(me):
    with client(me) as dist:
        from torchtitan.distributed.deepep import hybridep
        from torchtitan.distributed.spmd_types import set_spmd_meshes
        from torchtitan.models.common.moe.token_dispatcher import HybridEPTokenDispatcher

        for name in () if me.cuda else ("dispatch", "combine", "dispatch_bwd", "combine_bwd"):
            operator = getattr(hybridep, f"_{name}_impl")
            operator.register_kernel("cpu", operator._init_fn)
        kind = me.torch.device(me.device).type
        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, kind, mesh_dim_names=("ep",))
        set_spmd_meshes(dense_mesh=mesh, sparse_mesh=mesh, dense_sp_enabled=False)

        def run(layer, factor, pad):
            config = HybridEPTokenDispatcher.Config(
                num_experts=EXPERTS,
                top_k=TOPK,
                non_blocking_capacity_factor=factor,
                pad_multiple=pad,
                hidden_dim=HIDDEN,
                num_max_tokens_per_rank=TOKENS,
            )
            dispatcher, ids = HybridEPTokenDispatcher(config), layer.ids.to(me.device)
            dispatcher.init_buffer()

            def moe(x, probs, experts):
                rows, counts, state = dispatcher.dispatch(x, probs.gather(1, ids), ids, None)
                return dispatcher.combine(experts(rows, counts), state, x)

            return layer.run(moe)

        for factor, pad in ((None, None), (None, 32), (1.0, None), (0.8, 32)):
            layer = Layer(me)
            layer.check(run(layer, factor, pad))
        assert not hybridep.check_hybridep_over_budget()

        layer = Layer(me, crowded=True)
        assert run(layer, 0.8, None)[0].isnan().all()
        assert hybridep.check_hybridep_over_budget()
        layer.check(run(layer, 1.0, None))


@needs("nemo-automodel", "0.7")
@on_ranks(2, worlds=TORCH, fresh={})
def test_nemo(me):
    with client(me) as dist:
        from nemo_automodel.components.moe.megatron import fused_a2a, token_dispatcher

        def run(layer, compact):
            config = token_dispatcher.TokenDispatcherConfig(
                moe_flex_dispatcher_backend="hybridep",
                moe_router_topk=TOPK,
                num_moe_experts=EXPERTS,
                moe_hybridep_compact_routing=compact,
                moe_share_token_dispatcher=False,
            )
            local, ids = EXPERTS // me.size, layer.ids.to(me.device)
            own = list(range(me.rank * local, (me.rank + 1) * local))
            each = token_dispatcher.MoEFlexTokenDispatcher(local, own, config, dist.group.WORLD)

            def moe(x, probs, experts):
                permuted = each.token_permutation2(x, TOKENS, probs.gather(1, ids), ids)
                return each.token_unpermutation(experts(*permuted))

            return layer.run(moe)

        for compact in (False, True):
            # Activation checkpointing repeats a dispatch from its handle, with the probabilities.
            layer, recorder = Layer(me), fused_a2a.HybridEPDispatchReplayRecorder()
            for mode in ("record", "replay"):
                with fused_a2a.hybridep_dispatch_replay_scope(recorder, mode):
                    layer.check(run(layer, compact))
                recorder.finalize()
                layer.probs = 1.5 - layer.probs
            assert recorder.replay_misses == 0
