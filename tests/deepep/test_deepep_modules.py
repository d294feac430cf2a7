"""The drop-in's names, signatures, settings and groups, and what it does not offer."""

import gc
import importlib
import importlib.util
import inspect
import weakref
from types import SimpleNamespace
from unittest import mock

import ferry_ep
import pytest
from support.deepep import (
    Members,
    domains,
    gloo,
    low_latency_buffer,
    not_offered,
    placed,
    v1_buffer,
    v2_buffer,
)
from support.deepep_v1 import LowLatency, Normal
from support.deepep_v2 import Elastic
from support.mishaps import among
from support.process import variables
from support.rank import MIB
from support.worlds import TORCH, on_nodes, on_ranks

CPU = ("cpu",)

V1_STREAMS = "previous_event=None async_finish=False allocate_on_comm_stream=False"
V1_ROUTING = """x handle=None num_tokens_per_rank=None num_tokens_per_rdma_rank=None
    is_token_in_rank=None num_tokens_per_expert=None topk_idx=None topk_weights=None
    expert_alignment=1"""
V1_COMBINE = f"x handle topk_weights=None bias=None config=None {V1_STREAMS}"
V2_STREAMS = """num_sms=0 num_qps=0 previous_event=None previous_event_before_epilogue=None
    async_with_compute_stream=False allocate_on_comm_stream=False"""
SIGNATURES = {
    "Buffer": """group num_nvl_bytes=0 num_rdma_bytes=0 low_latency_mode=False num_qps_per_rank=24
        allow_nvlink_for_low_latency_mode=True allow_mnnvl=False explicitly_destroy=False
        enable_shrink=False comm=None""",
    "Buffer.set_num_sms": "new_num_sms",
    "Buffer.get_dispatch_config": "num_ranks",
    "Buffer.get_combine_config": "num_ranks",
    "Buffer.get_low_latency_rdma_size_hint": """num_max_dispatch_tokens_per_rank hidden num_ranks
        num_experts""",
    "Buffer.get_local_buffer_tensor": "dtype size=None offset=0 use_rdma_buffer=False",
    "Buffer.get_dispatch_layout": f"topk_idx num_experts {V1_STREAMS}",
    "Buffer.dispatch": f"{V1_ROUTING} num_worst_tokens=0 config=None {V1_STREAMS}",
    "Buffer.combine": V1_COMBINE,
    "Buffer.low_latency_dispatch": """x topk_idx num_max_dispatch_tokens_per_rank num_experts
        cumulative_local_expert_recv_stats=None dispatch_wait_recv_cost_stats=None use_fp8=True
        round_scale=False use_ue8m0=False async_finish=False return_recv_hook=False""",
    "Buffer.low_latency_combine": """x topk_idx topk_weights handle use_logfmt=False
        zero_copy=False async_finish=False return_recv_hook=False out=None
        combine_wait_recv_cost_stats=None""",
    "Buffer.clean_low_latency_buffer": "num_max_dispatch_tokens_per_rank hidden num_experts",
    "Buffer.low_latency_update_mask_buffer": "rank_to_mask mask=False",
    "Buffer.low_latency_query_mask_buffer": "mask_status",
    "Config": """num_sms=20 num_max_nvl_chunked_send_tokens=6 num_max_nvl_chunked_recv_tokens=256
        num_max_rdma_chunked_send_tokens=6 num_max_rdma_chunked_recv_tokens=256""",
    "EventOverlap": "event=None extra_tensors=None",
    "EventOverlap.current_stream_wait": "release_handle=False",
    "get_logical_domain_size": "group allow_hybrid_mode=True",
    "ElasticBuffer": """group num_bytes=None num_cpu_bytes=0 num_max_tokens_per_rank=0 hidden=0
        num_topk=0 use_fp8_dispatch=False deterministic=False allow_hybrid_mode=True
        allow_multiple_reduction=True prefer_overlap_with_compute=True sl_idx=3 num_allocated_qps=0
        num_cpu_timeout_secs=300 num_gpu_timeout_secs=100 explicitly_destroy=False""",
    "ElasticBuffer.get_buffer_size_hint": """group num_max_tokens_per_rank hidden num_topk=0
        use_fp8_dispatch=False allow_hybrid_mode=True allow_multiple_reduction=True""",
    "ElasticBuffer.get_theoretical_num_sms": """num_experts num_topk num_scaleout_topk=0 rdma_gbs=0
        nvlink_gbs=0 sm_read_gbs=200 sm_write_gbs=50""",
    "ElasticBuffer.barrier": "use_comm_stream=True with_cpu_sync=False sequential=True",
    "ElasticBuffer.dispatch": f"""x topk_idx=None topk_weights=None
        cumulative_local_expert_recv_stats=None num_experts=None num_max_tokens_per_rank=None
        expert_alignment=None {V2_STREAMS} handle=None do_handle_copy=True do_cpu_sync=None
        do_expand=False do_zero_padding=False use_tma_aligned_col_major_sf=False""",
    "ElasticBuffer.combine": f"x handle topk_weights=None bias=None {V2_STREAMS}",
}


@on_ranks(1, worlds=CPU)
def test_modules_and_names(me):
    assert importlib.util.find_spec("deep_ep")
    deep_ep = importlib.import_module("deep_ep")
    native = "Config", "EventHandle", "topk_idx_t"
    for module, names in {
        "deep_ep.utils": ("EventHandle", "EventOverlap"),
        "deep_ep.utils.event": ("EventHandle", "EventOverlap"),
        "deep_ep.buffer": ("Buffer",),
        "deep_ep.buffers.legacy": ("Buffer",),
        "deep_ep.buffers.elastic": ("ElasticBuffer", "EPHandle"),
        "deep_ep.hybrid_ep_buffer": ("HybridEPBuffer",),
        "deep_ep._C": native,
        "deep_ep_cpp": native,
    }.items():
        for name in names:
            assert getattr(importlib.import_module(module), name) is getattr(deep_ep, name)
    assert deep_ep.topk_idx_t is me.torch.int64
    assert isinstance(deep_ep.__version__, str)
    assert not hasattr(deep_ep, "EngramBuffer"), "a caller would turn that back end on"
    assert hasattr(importlib.import_module("hybrid_ep_cpp").HybridEpConfigInstance(), "topk")

    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256)
    assert type(hint) is int
    assert hint > 0
    assert deep_ep.Buffer.is_sm90_compiled() is True
    for module in map(importlib.import_module, ("deep_ep._C", "deep_ep_cpp")):
        assert module.is_sm90_compiled() is True
        assert module.get_low_latency_rdma_size_hint(128, 7168, 8, 256) == hint
    for helper in ("envs", "math", "testing", "refs", "gate"):
        with pytest.raises((ImportError, NotImplementedError)):
            importlib.import_module(f"deep_ep.utils.{helper}")


@on_ranks(1, worlds=CPU)
def test_arguments_keep_their_positions_and_defaults(me):
    import deep_ep

    for path, signature in SIGNATURES.items():
        owner, _, method = path.partition(".")
        function = getattr(getattr(deep_ep, owner), method or "__call__")
        parameters = inspect.signature(function if method else getattr(deep_ep, owner)).parameters
        found = [
            name if p.default is p.empty else f"{name}={p.default}"
            for name, p in parameters.items()
            if name != "self" and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        wanted = signature.split()
        assert found[: len(wanted)] == wanted, f"{path} takes {found}"


@on_ranks(1, worlds=CPU)
def test_configs_and_their_hints(me):
    from deep_ep import Buffer, Config

    tuned = Config(
        num_sms=24,
        num_max_nvl_chunked_send_tokens=8,
        num_max_nvl_chunked_recv_tokens=512,
        num_max_rdma_chunked_send_tokens=16,
        num_max_rdma_chunked_recv_tokens=128,
    )
    for ranks in (1, 2, 3, 8, 9, 16, 160, 200):
        usual = Buffer.get_dispatch_config(ranks), Buffer.get_combine_config(ranks)
        for config in (*usual, tuned, Config(), Config(24, 8, 512)):
            assert isinstance(config, Config)
            for hidden_bytes in (2, 74, 14336):
                nvl = config.get_nvl_buffer_size_hint(hidden_bytes=hidden_bytes, num_ranks=ranks)
                rdma = config.get_rdma_buffer_size_hint(hidden_bytes=hidden_bytes, num_ranks=ranks)
                assert nvl > 0
                assert nvl % 128 == rdma % 128 == 0
                assert (rdma == 0) == (ranks <= 8)
        assert Buffer.get_low_latency_rdma_size_hint(128, 7168, ranks, 2 * ranks) > 0

    assert Buffer.num_sms == 20
    with mock.patch.object(Buffer, "num_sms", 20):
        Buffer.set_num_sms(14)
        with pytest.raises((RuntimeError, AssertionError)):
            Buffer.set_num_sms(7)
        assert Buffer.num_sms == 14


@on_ranks(2, worlds=TORCH)
def test_buffer_attributes_memory_configs_and_end(me):
    from deep_ep import Buffer, Config

    torch, group = me.torch, Members(me)
    sizes = {"num_nvl_bytes": 4096, "num_rdma_bytes": 8192}
    ignored = {"num_qps_per_rank": 1, "allow_mnnvl": True, "use_fabric": True}
    buffer = v1_buffer(me, group=group, **sizes, **ignored)
    assert (buffer.rank, buffer.group_size, buffer.group) == (me.rank, me.size, group)
    assert (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (4096, 8192)
    flags = buffer.low_latency_mode, buffer.explicitly_destroy, buffer.enable_shrink
    assert flags == (False, True, False)
    assert isinstance(buffer.runtime, ferry_ep.Communicator)
    stream = buffer.get_comm_stream()
    assert isinstance(stream, torch.cuda.Stream) if me.cuda else stream is None

    flat = buffer.get_local_buffer_tensor(torch.int32)
    assert (flat.shape, str(flat.device)) == ((1024,), me.device)
    flat.copy_(torch.arange(1024))
    other = buffer.get_local_buffer_tensor(torch.int16, use_rdma_buffer=True).zero_()
    assert other.shape == (4096,)
    assert buffer.get_local_buffer_tensor(torch.int32, offset=16).tolist() == list(range(4, 1024))
    shaped = buffer.get_local_buffer_tensor(torch.int32, torch.Size([2, 2]), 16)
    assert shaped.tolist() == [[4, 5], [6, 7]]

    # Far more tokens than those bytes would hold. Configs, given or patched in, change nothing.
    step = Normal(me, tokens=(300, 150))
    step.combine(buffer, step.dispatch(buffer, config=Config(6)), config=Config(8, 1, 2))
    tuned = staticmethod(lambda num_ranks: Config(2))
    with mock.patch.multiple(Buffer, get_dispatch_config=tuned, get_combine_config=tuned):
        step.round_trip(buffer)

    buffer.destroy()
    assert buffer.runtime is None
    with pytest.raises((RuntimeError, AssertionError)):
        step.dispatch(buffer)


@on_ranks(2, worlds=TORCH)
def test_without_the_flag_buffers_end_when_they_are_collected(me):
    from deep_ep import Buffer, ElasticBuffer

    for kind, step in ((Buffer, Normal(me)), (ElasticBuffer, Elastic(me))):
        # With no `device=`, they take the current CUDA device, if the variable does not say.
        with variables({"FERRY_DEVICE": None if me.cuda else "cpu"}):
            buffer = kind(Members(me), 2 * MIB, options=placed(me)["options"])
        assert buffer.runtime.device == me.device
        assert not buffer.explicitly_destroy
        with pytest.raises((RuntimeError, AssertionError)):
            buffer.destroy()
        step.round_trip(buffer)
        runtime = weakref.ref(buffer.runtime)
        del buffer
        gc.collect()
        assert runtime() is None


@on_ranks(4, worlds=TORCH)
def test_process_groups_subgroups_and_mpi(me):
    from deep_ep import Buffer

    with pytest.raises(ValueError, match="comm"):
        Buffer(None)
    mpi = SimpleNamespace(Get_rank=lambda: me.rank, Get_size=lambda: me.size, allgather=me.gather)
    buffer = v1_buffer(me, group=None, comm=mpi)
    assert (buffer.rank, buffer.group_size) == (me.rank, me.size)
    Normal(me).round_trip(buffer)

    with gloo(me) as dist:
        halves = [0, 2], [1, 3]
        half = [dist.new_group(members) for members in halves][me.rank % 2]
        whole, part = v2_buffer(me, group=dist.group.WORLD), v1_buffer(me, group=half)
        assert (part.rank, part.group_size, part.group) == (me.rank // 2, 2, half)
        Elastic(me).round_trip(whole)
        Normal(among(me, halves[me.rank % 2]), hidden=24 + me.rank % 2).round_trip(part)
        part.destroy()
        whole.destroy()


@on_nodes("2x2", "1+3", "1", worlds=CPU)
def test_v2_attributes_hints_and_domains(me):
    import deep_ep

    group, hint = Members(me), deep_ep.ElasticBuffer.get_buffer_size_hint
    size = hint(group, 16, 64)
    assert size == hint(group, num_max_tokens_per_rank=16, hidden=64, num_topk=32) > 0
    larger = hint(group, 4096, 7168, 8, True, False, False)
    assert size <= larger
    assert size % (2 * MIB) == larger % (2 * MIB) == 0
    assert deep_ep.get_logical_domain_size(group) == domains(me)
    assert deep_ep.get_logical_domain_size(group, allow_hybrid_mode=False) == (1, me.size)
    physical = deep_ep.get_physical_domain_size(group)
    assert physical == domains(me) or me.nodes == (0, 1, 1, 1)

    names = "allow_hybrid_mode", "allow_multiple_reduction", "prefer_overlap_with_compute"
    for flag, given in ((True, {}), (False, {"num_bytes": 6 * MIB, "num_allocated_qps": 5})):
        settings = dict.fromkeys((*names, "deterministic"), flag) | given
        buffer = v2_buffer(me, group=group, **settings)
        outer, inner = domains(me, hybrid=flag)
        wanted = {"group": group, "rank_idx": me.rank, "num_ranks": me.size, "num_bytes": size}
        wanted |= {"num_max_tokens_per_rank": 16, "explicitly_destroy": True} | settings
        wanted |= {"num_scaleout_ranks": outer, "scaleout_rank_idx": me.rank // inner}
        wanted |= {"num_scaleup_ranks": inner, "scaleup_rank_idx": me.rank % inner}
        assert {name: getattr(buffer, name) for name in wanted} == wanted
        assert (buffer.num_rdma_ranks, buffer.num_nvlink_ranks) == physical
        assert buffer.get_physical_domain_size() == physical
        assert buffer.get_logical_domain_size() == (outer, inner)
        assert 0 < buffer.get_theoretical_num_qps(64) <= buffer.num_allocated_qps
        for _ in range(2):
            buffer.destroy()
            assert buffer.runtime is None


@on_ranks(2, worlds=TORCH)
def test_what_is_not_offered_says_so(me):
    buffer = v2_buffer(me)
    for name in (
        *("engram_write", "engram_fetch", "pp_set_config", "pp_send", "pp_recv"),
        *("create_agrs_session", "destroy_agrs_session", "all_gather"),
    ):
        with not_offered(buffer):
            getattr(buffer, name)()
    Elastic(me).round_trip(buffer)

    buffer = v2_buffer(me, kind="EPBuffer")
    for name in ("lb_prefetch_weights", "lb_reduce_grads"):
        with not_offered(buffer):
            getattr(buffer, name)()

    buffer, step = low_latency_buffer(me), LowLatency(me)
    with not_offered(buffer):
        buffer.low_latency_dispatch(**step.dispatch_args(use_mxfp4=True))
    step.round_trip(buffer)
