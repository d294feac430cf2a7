"""vLLM's own all-to-all managers, in the flows that its CPU worker cannot reach."""

import contextlib
import datetime
import os
import socket
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from engines import OFFLINE, needs
from ferry_ep import PeerError
from support.failures import raises
from support.worlds import on_ranks

pytestmark = needs("vllm")

EXPERTS, HIDDEN, TOKENS = 6, 256, 4


@contextlib.contextmanager
def managers(fault_tolerant=False):
    with patch.dict(os.environ, OFFLINE, FERRY_DEEP_EP="1", FERRY_DEVICE="cpu"):
        from vllm.plugins import load_general_plugins

        load_general_plugins()

        from vllm.distributed import parallel_state
        from vllm.distributed.device_communicators import all2all

        parallel = SimpleNamespace(enable_fault_tolerance=fault_tolerant)
        config = SimpleNamespace(parallel_config=parallel)
        groups = {"get_dp_group": Mock(), "get_tp_group": Mock()}
        with (
            patch.multiple(parallel_state, **groups, in_the_same_node_as=Mock(return_value=[True])),
            patch.object(all2all, "get_current_vllm_config", lambda: config),
        ):
            yield all2all


def low_latency(me, all2all, size):
    """A manager and its buffer on the first `size` ranks, in a group as elastic EP makes them."""
    from vllm.distributed.utils import stateless_init_torch_distributed_process_group

    listener = socket.create_server(("127.0.0.1", 0)) if me.rank == 0 else None
    port = me.gather(listener and listener.getsockname()[1])[0]
    if me.rank >= size:
        return None, None
    timeout = datetime.timedelta(seconds=me.timeout)
    group = stateless_init_torch_distributed_process_group(
        "127.0.0.1", port, me.rank, size, "gloo", listen_socket=listener, timeout=timeout
    )
    me.keep(group)
    manager = all2all.DeepEPLLAll2AllManager(group)
    sizes = {
        "max_num_tokens_per_dp_rank": TOKENS,
        "token_hidden_size": HIDDEN,
        "num_ep_ranks": size,
        "num_global_experts": EXPERTS,
        "num_local_experts": EXPERTS // size,
    }
    return manager, manager.get_handle(sizes)


def decode(me, buffer):
    """Send ones to every expert, of which each rank's multiply by 2 ** rank. Gives the sum."""
    torch = me.torch
    x = torch.ones(TOKENS, HIDDEN, dtype=torch.bfloat16)
    ids = torch.arange(EXPERTS).repeat(TOKENS, 1)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, ids, TOKENS, EXPERTS, use_fp8=False, return_recv_hook=True
    )
    hook()
    y, _, hook = buffer.low_latency_combine(
        rows * 2**me.rank, ids, torch.ones(ids.shape), handle, return_recv_hook=True
    )
    hook()
    return y.unique().item()


@on_ranks(3, worlds=("cpu",))
def test_elastic_ep_grows_and_shrinks(me):
    with managers() as all2all:
        old = None
        for size in (2, 3, 2):
            manager, buffer = low_latency(me, all2all, size)
            if old:
                old.destroy()
            if old := manager:
                assert decode(me, buffer) == EXPERTS // size * (2**size - 1)
        if old:
            old.destroy()


@on_ranks(2, worlds=("cpu",))
def test_the_buffer_sleeps_through_a_checkpoint(me):
    with managers() as all2all:
        manager, buffer = low_latency(me, all2all, 2)
        assert decode(me, buffer) == 9
        manager.checkpoint_prepare()
        assert buffer.runtime.info.asleep
        manager.checkpoint_restore()
        assert decode(me, buffer) == 9
        manager.destroy()


@on_ranks(3, worlds=("cpu",))
def test_fault_tolerance_goes_on_without_rank_0(me):
    # The manager would make these on the GPU.
    masks = {name: me.torch.zeros(3, dtype=me.torch.int32) for name in ("_mask", "_last_mask")}
    with (
        managers(fault_tolerant=True) as all2all,
        patch.multiple(all2all.DeepEPLLAll2AllManager, **masks),
        patch.object(me.torch.accelerator, "synchronize", Mock()),
    ):
        manager, buffer = low_latency(me, all2all, 3)
        assert decode(me, buffer) == 14
        assert not manager.query_fault()
        me.barrier()
        if me.rank == 0:
            me.die()
        decode(me, buffer)
        assert manager.query_fault()
        assert manager.query_active_mask().tolist() == [1, 0, 0]

        manager.clean_buffers()
        me.barrier()  # vLLM makes a new group here.
        type(manager)._last_mask = masks["_last_mask"]
        manager.update_mask(0, masked=True)
        assert decode(me, buffer) == 12
        assert not manager.query_fault()
        manager.destroy()


@on_ranks(2, worlds=("cpu",))
def test_a_step_whose_replay_failed_gives_no_tokens(me):
    """The CPU has no graphs, so an error that is caught stands in for one that a replay hides."""
    with managers() as all2all:
        from vllm.distributed import parallel_state
        from vllm.v1.worker.gpu_worker import Worker

        class Later:
            def get_output(self):
                return "tokens"

        def sample(output):
            runner = SimpleNamespace(sample_tokens=lambda _: output)
            return Worker.sample_tokens(Mock(model_runner=runner, iteration_timer=None), None)

        manager, buffer = low_latency(me, all2all, 2)
        group = SimpleNamespace(device_communicator=SimpleNamespace(all2all_manager=manager))
        with patch.dict(parallel_state._groups, ep=lambda: group):
            assert sample("tokens") == "tokens"
            done, pending = sample(Later()), sample(Later())
            assert done.get_output() == "tokens"
            me.barrier()
            if me.rank == 1:
                buffer.runtime.close()
                return
            with contextlib.suppress(PeerError):
                decode(me, buffer)
            for step in (lambda: sample("tokens"), pending.get_output):
                with raises("rank 1", "closed", kind=PeerError):
                    step()


@on_ranks(1, worlds=("cpu",))
def test_a_draft_model_cannot_have_another_moe_back_end(me):
    with managers():
        from vllm.config import SpeculativeConfig

        for own, theirs in (("ferry", "triton"), ("auto", "ferry")):
            target = SimpleNamespace(kernel_config=SimpleNamespace(moe_backend=own))
            with pytest.raises(ValueError, match="both the model and its draft"):
                SpeculativeConfig.apply_draft_overrides(SimpleNamespace(moe_backend=theirs), target)


@on_ranks(1, worlds=("cpu",))
def test_experts_that_ignore_the_moe_back_end_are_refused(me):
    with managers():
        from vllm.model_executor.layers.fused_moe.prepare_finalize import passthrough

        stages = passthrough.PassThroughPrepareAndFinalize()
        stages.post_init_setup(Mock(moe_config=Mock(moe_backend="flashinfer_moe_ep_cutedsl")))
        with pytest.raises(ValueError, match="this model's quantisation needs Mock"):
            stages.post_init_setup(Mock(moe_config=Mock(moe_backend="ferry")))
