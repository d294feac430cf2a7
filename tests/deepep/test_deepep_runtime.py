"""`buffer.runtime` is a communicator, and answers as DeepEP's native object does."""

import gc
import weakref

import ferry_ep
import pytest
from support.deepep import Members, domains, not_offered, v1_buffer, v2_buffer
from support.deepep_v1 import Normal
from support.failures import raises
from support.fake_group import fake_group
from support.worlds import TORCH, on_ranks


@on_ranks(2, worlds=TORCH)
def test_v1_queries(me):
    buffer = v1_buffer(me, num_nvl_bytes=64)
    runtime = buffer.runtime
    assert isinstance(runtime, ferry_ep.Communicator)
    assert (runtime.is_available(), runtime.is_internode_available()) == (True, False)
    assert (runtime.get_num_rdma_ranks(), runtime.get_rdma_rank()) == (1, 0)
    assert (runtime.get_root_rdma_rank(True), runtime.get_root_rdma_rank(False)) == (me.rank, 0)
    assert runtime.get_local_device_id() == (me.torch.cuda.current_device() if me.cuda else -1)
    assert runtime.get_comm_stream() is buffer.get_comm_stream()
    runtime.get_local_buffer_tensor(me.torch.int32, 8, False).fill_(7)
    assert buffer.get_local_buffer_tensor(me.torch.int32).tolist() == [0, 0] + [7] * 14
    assert not hasattr(runtime, "get_logical_domain_size")
    with not_offered(buffer):
        runtime.get_local_ipc_handle()
    Normal(me).round_trip(buffer)
    runtime.destroy()
    assert (buffer.runtime, runtime.is_available()) == (None, False)


@pytest.mark.parametrize(("rank", "size", "want"), [(3, 8, (1, 0, 3)), (19, 32, (4, 2, 3))])
@on_ranks(1, worlds=("cpu",))
def test_v1_counts_nodes_as_its_layout_does(me, rank, size, want):
    import deep_ep

    with fake_group(me, size, rank) as group:
        buffer = deep_ep.Buffer(group, device="cpu")
        runtime = buffer.runtime
        nodes = runtime.get_num_rdma_ranks()
        assert (nodes, runtime.get_rdma_rank(), runtime.get_root_rdma_rank(True)) == want
        per_node = buffer.get_dispatch_layout(me.torch.zeros(2, 1).long(), size)[1]
        assert runtime.is_internode_available() == (per_node is not None) == (nodes > 1)
        assert per_node is None or len(per_node) == nodes


@on_ranks(2, worlds=TORCH)
def test_v2_queries(me):
    runtime = v2_buffer(me, allow_hybrid_mode=False).runtime
    assert runtime.get_physical_domain_size() == domains(me)
    assert runtime.get_logical_domain_size() == (1, me.size)
    before = runtime.info.position
    runtime.barrier(True, True)
    assert runtime.info.position != before


@on_ranks(1, worlds=TORCH)
def test_info_shows_a_late_set_num_sms(me):
    """test_v1_follows_the_sms_of_each_call shows that the calls take it."""
    import deep_ep

    class Buffer(deep_ep.Buffer):
        """Keeps the number from reaching other tests."""

    buffer = Buffer(Members(me), device=me.device, options={"num_sms": 4, "heap_bytes": 0})
    assert buffer.runtime.info.num_sms == 4
    Buffer.set_num_sms(2)
    assert (buffer.runtime.info.num_sms, buffer.runtime.info.rank_layout_sms) == (2, 2)
    buffer.runtime.close()


@on_ranks(1, worlds=("cpu",))
def test_the_runtime_does_not_keep_its_buffer(me):
    import deep_ep

    gc.disable()
    try:
        buffer = deep_ep.Buffer(Members(me), device="cpu")
        runtime, alive = buffer.runtime, weakref.ref(buffer)
        del buffer
        assert alive() is None
    finally:
        gc.enable()
    assert not runtime.is_available()
    with raises("buffer has been collected"):
        runtime.get_comm_stream()
