"""A communicator asks the group that it was given, and never torch's default one."""

import contextlib

import ferry_ep
import pytest
from support.deepep import Members, gloo
from support.failures import raises
from support.steps import round_trip
from support.torch_groups import default_group_of_one, unregistered
from support.worlds import on_ranks

ROUTES = ("native", "portable")


@pytest.mark.parametrize("default", [None, "gloo", "fake"])
@on_ranks(2, worlds=("cpu",))
def test_a_group_that_torch_has_not_registered(me, default):
    with default_group_of_one(me, default) if default else contextlib.nullcontext():
        group = unregistered(me)
        for route in ROUTES:
            ep = me.communicator(group=group, route=route, rank=None, world_size=None)
            assert (ep.route, ep.rank, ep.world_size) == (route, me.rank, me.size)
            round_trip(me, ep)
        assert ep.paths()[1 - me.rank].transport == "gloo all-to-all"


@on_ranks(3, worlds=("cpu",))
def test_shrink_uses_the_store_of_an_unregistered_group(me):
    with default_group_of_one(me):
        group = unregistered(me)
        ep = me.communicator(group=group)
        if not hasattr(group, "get_group_store"):
            with raises("no store"):
                ep.shrink()
            return
        if me.rank == 1:
            ep.close()
        else:
            with ep.shrink() as smaller:
                assert smaller.origins == (0, 2)
        me.barrier()


@on_ranks(4, worlds=("cpu",))
def test_subgroups_shrink_side_by_side(me):
    with gloo(me) as dist:
        pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        ep = me.communicator(group=pair, rank=me.rank // 2, world_size=2)
        if me.rank == 1:
            ep.close()
        else:
            with ep.shrink() as smaller:
                assert smaller.origins == ((1,) if me.rank == 3 else (0, 1))


@on_ranks(2, worlds=("cpu",))
def test_a_rank_or_size_that_contradicts_the_group_raises_on_every_rank(me):
    torchs = unregistered(me)
    for group, route in ((torchs, "native"), (torchs, "portable"), (Members(me), "native")):
        with raises("rank is 0", "rank 1 of 2"):
            me.communicator(group=group, route=route, rank=0)
        with raises("world_size is 8", "rank 0 of 2"):
            me.communicator(group=group, route=route, world_size=8 if me.rank == 0 else None)
    with raises("world_size is 2", "rank 0 of 1"):
        me.communicator(group=None)
    with default_group_of_one(me, "fake"), raises("world_size is 2", "rank 0 of 1"):
        me.communicator(group=None)


@on_ranks(2, worlds=("cpu",))
def test_a_group_must_carry_the_tensors_of_the_portable_route(me):
    with raises("No backend .* meta"):
        me.communicator(group=unregistered(me), route="portable", device="meta")


@on_ranks(1, worlds=("cpu",))
def test_a_group_with_no_back_end_for_the_cpu_is_understood(me):
    """As one of NCCL alone. Its all-gather takes CUDA tensors, so that is not called here."""
    members = ferry_ep.groups.as_group(group := unregistered(me, "cuda"))
    assert (members.rank, members.size, members.fake) == (0, 1, False)
    assert ferry_ep.groups.backend_name(group, me.torch.device("cuda", 1)) == "gloo"


@on_ranks(2, worlds=("cpu",))
def test_the_portable_route_refuses_to_pass_for_verified_or_traced(me):
    group = unregistered(me)
    for name, value, off in (("FERRY_VERIFY", "1", "0"), ("FERRY_TRACE", me.folder, "")):
        with me.environment(name, value if me.rank == 1 else off), raises("rank 1", name):
            me.communicator(group=group, route="portable")
        with me.environment(name, off):
            me.communicator(group=group, route="portable")
