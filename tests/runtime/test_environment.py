"""Settings from environment variables, and what takes precedence over them."""

import time

import ferry_ep
import pytest
from support.deepep import Members
from support.failures import raises
from support.process import variables
from support.rank import MIB
from support.steps import round_trip
from support.worlds import on_ranks

CPU = ("cpu",)
SETTINGS = {
    "FERRY_TIMEOUT": "41.5",
    "FERRY_NUM_SMS": "3",
    "FERRY_HEAP_BYTES": "64M",
    "FERRY_WINDOW_BYTES": "8MiB",
    "FERRY_MAX_IN_FLIGHT": "1",
    "FERRY_SMALL_BATCH": "0",
}


def chosen(ep):
    return ep.timeout, ep.info.num_sms, ep.info.heap_bytes, ep.info.window_bytes


def window(ranks, **settings):
    return ferry_ep.memory_needed(ranks, "cpu", **settings).window_bytes


@on_ranks(2, worlds=CPU)
def test_variables_fill_what_the_caller_leaves_out(me):
    from_variables = 41.5, 3, 64 * MIB, window(2, window_bytes=8 * MIB, max_in_flight=1)
    given = {"timeout": 50, "num_sms": 2, "heap_bytes": 0, "window_bytes": MIB, "max_in_flight": 3}
    from_arguments = 50, 2, 0, window(2, window_bytes=MIB)
    with variables(SETTINGS):
        ep = me.communicator(timeout=None, num_sms=None)
        assert chosen(ep) == from_variables
        round_trip(me, ep)
        assert chosen(me.communicator(**given)) == from_arguments


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("heap_bytes", "0", 0),
        ("heap_bytes", "4194304", 4 * MIB),
        ("heap_bytes", "4096K", 4 * MIB),
        ("heap_bytes", "3GiB", 3 << 30),
        ("heap_bytes", "4T", 4 << 40),
        ("heap_bytes", "", None),
        ("window_bytes", "12M", 12 * MIB),
        ("small_batch", "1024", 1024),
        ("max_in_flight", "16", 16),
    ],
)
def test_a_variable_sizes_memory_as_its_argument_does(name, text, value):
    want = ferry_ep.memory_needed(8, **{name: value})
    assert (want == ferry_ep.memory_needed(8)) == (value is None)
    with variables({f"FERRY_{name.upper()}": text}):
        assert ferry_ep.memory_needed(8) == want


def test_bad_text_names_its_variable():
    for name, texts in {
        "FERRY_TIMEOUT": ("0", "-1", "nan", "5s", "soon", " "),
        "FERRY_NUM_SMS": ("0", "-2", "1.5", "2K", "2147483648"),
        "FERRY_MAX_IN_FLIGHT": ("0", "17"),
        "FERRY_SMALL_BATCH": ("-1", "65537"),
        "FERRY_HEAP_BYTES": ("-1", "1.5G", "512MB", "1 G", "G", "5T", "9" * 18 + "T", "9" * 30),
        "FERRY_WINDOW_BYTES": ("0", "0M", "1KM", "1iB"),
    }.items():
        for text in texts:
            with variables({name: text}), raises(f"{name} is '{text}', but must be"):
                ferry_ep.memory_needed(8)


@on_ranks(2, worlds=CPU)
def test_one_ranks_bad_variable_raises_on_all(me):
    import deep_ep

    with variables({"FERRY_HEAP_BYTES": "lots"} if me.rank == 1 else {}):
        with raises("FERRY_HEAP_BYTES is 'lots'"):
            me.communicator()
        with raises("FERRY_HEAP_BYTES is 'lots'"):
            deep_ep.Buffer(Members(me), 0, 1 << 30, True, device="cpu")
        with raises("FERRY_HEAP_BYTES is 'lots'"):
            deep_ep.ElasticBuffer(Members(me), num_max_tokens_per_rank=8, hidden=64, device="cpu")


@on_ranks(1, worlds=CPU)
def test_variables_win_over_a_buffers_defaults_but_not_its_options(me):
    import deep_ep

    want = 41.5, 3, 64 * MIB, window(1, window_bytes=8 * MIB, max_in_flight=1)
    for kind, arguments in (
        (deep_ep.Buffer, {}),
        (deep_ep.Buffer, {"num_rdma_bytes": 1 << 30, "low_latency_mode": True}),
        (deep_ep.ElasticBuffer, {"num_max_tokens_per_rank": 1024, "hidden": 8192}),
    ):
        with variables(SETTINGS):
            assert chosen(kind(Members(me), device="cpu", **arguments).runtime) == want
            options = {"timeout": 7, "heap_bytes": 0}
            buffer = kind(Members(me), device="cpu", options=options, **arguments)
            assert chosen(buffer.runtime) == (7, 3, 0, want[3])


@on_ranks(1, worlds=CPU)
def test_which_timeout_a_v2_buffer_takes(me):
    import deep_ep

    def timeout(**arguments):
        return deep_ep.ElasticBuffer(Members(me), device="cpu", **arguments).runtime.timeout

    assert timeout() == 300
    with variables({"FERRY_TIMEOUT": "9"}):
        assert timeout() == 9
        assert timeout(num_gpu_timeout_secs=100) == 100
        assert timeout(num_cpu_timeout_secs=300) == 300
        assert timeout(num_cpu_timeout_secs=300, num_gpu_timeout_secs=2) == 2
        assert timeout(num_gpu_timeout_secs=2, options={"timeout": 5}) == 5


@on_ranks(2, worlds=CPU)
def test_v2_gives_up_on_a_hung_peer_after_its_gpu_timeout(me):
    import deep_ep

    torch = me.torch
    buffer = deep_ep.ElasticBuffer(
        Members(me), num_max_tokens_per_rank=4, num_gpu_timeout_secs=1, device="cpu"
    )
    if me.rank == 0:
        start = time.monotonic()
        with raises("rank 1", kind=ferry_ep.PeerError):
            x, ids = torch.ones(4, 128).bfloat16(), torch.zeros(4, 1).long()
            buffer.dispatch(x, ids, torch.ones(4, 1), num_experts=2, do_cpu_sync=False)
        assert 0.9 < time.monotonic() - start < 20
    me.barrier()
