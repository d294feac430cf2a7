"""FERRY_VERIFY changes no result, and names a row that is damaged or stale."""

import ctypes
import time
from pathlib import Path

import numpy as np
import pytest
from ferry_ep import CorruptionError
from support.failures import raises
from support.rank import MIB, PATHS
from support.steps import REDUCTIONS, Step, round_trip
from support.worlds import EVERY, TORCH, on_nodes, on_ranks


def verifying(me, *args, **options):
    with me.environment("FERRY_VERIFY", "1"):
        return me.communicator(*args, **options)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("path", PATHS)
@on_ranks(3, worlds=[world for world in EVERY if world != "cpu"])
def test_sound_rows_pass(me, path, reduction):
    ep = verifying(me, 12, path, reduction=reduction)
    for case in (
        {"tokens": (300, 0, 40), "biases": 1},
        {"layout": "rank", "hidden": 37, "dtype": "uint8", "scales": (3, "uint8")},
        {"layout": "masked", "capacity": "loose", "quantize": "fp8", "scale_layout": "column"},
        {"alignment": 4, "quantize": "fp8_ue8m0", "hidden": 640, "view": "offset"},
        {"layout": "masked", "quantize": "nvfp4", "hidden": 1056, "scale_layout": "swizzled"},
        {"quantize": "mxfp8", "hidden": 77, "scale_layout": "swizzled", "tokens": (150, 0, 40)},
    ):
        round_trip(me, ep, **case)
    ep.check()


def copies_in_staging(row):
    """Views of each copy of `row` in the host memory where Ferry keeps rows in transit."""
    found = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        staging = "memfd:ferry" in line or "/dev/zero" in line  # The second is pinned memory.
        if not staging or "rw" not in line.split()[1] or end - begin > 64 * MIB:
            continue
        at = ctypes.string_at(begin, end - begin).find(row.tobytes())
        if at >= 0:
            found.append(np.ctypeslib.as_array((ctypes.c_uint8 * 512).from_address(begin + at)))
    return found


def await_copy(me, row):
    deadline = time.monotonic() + me.timeout
    while not (copies := copies_in_staging(row)):
        assert time.monotonic() < deadline, "the row never arrived"
    (copy,) = copies
    return copy


def damage_in_transit(me, operation, damage):
    """Rank 0's token 2 goes to rank 1, and is damaged between the halves where it has arrived."""
    with me.environment("FERRY_GPUDIRECT", "0"):
        ep = verifying(me, 2, heap_bytes=0, window_bytes=MIB)
    ids = [np.array([[0], [0], [1]]), np.array([[1]])]
    sender, receiver = (0, 1) if operation == "dispatch" else (1, 0)

    def send():
        step = Step(me, ep, ids=ids, hidden=64, weights=False, in_heap=False)
        if operation == "dispatch":
            return step.x[0][2], ep.dispatch_send(**step.dispatch_args())
        plan = step.dispatch().plan
        return step.expert_rows(1, [0])[0], ep.combine_send(plan=plan, **step.combine_args())

    row, pending = send()
    earlier = await_copy(me, row).copy() if me.rank == receiver else None
    pending.wait()
    ep.check()
    row, pending = send()
    if me.rank == receiver:
        copy = await_copy(me, row)
        time.sleep(0.05)  # For the rest of its chunk.
        if damage == "a flipped bit":
            copy[77] ^= 4
        else:
            # With the seal that came with it, where that follows the row.
            bytes_ = 256 if operation == "combine" or any(me.nodes) else 128
            copy[:bytes_] = earlier[:bytes_]
    me.barrier()

    words = (f"rank {sender} sent", "token 2 of rank 0", f"checksum on rank {receiver}")
    if me.rank == receiver and not me.cuda:
        with raises(operation, *words, f"{ep.info.identity:x}", kind=CorruptionError):
            pending.wait()
    else:
        pending.wait()
    with raises(operation, *words, kind=CorruptionError):
        ep.check()
    round_trip(me, ep)


each_damage = pytest.mark.parametrize("damage", ["a flipped bit", "the last operation's row"])
each_operation = pytest.mark.parametrize("operation", ["dispatch", "combine"])


@each_damage
@each_operation
@on_nodes("2x1", worlds=TORCH)
def test_damage_between_nodes_is_named(me, operation, damage):
    damage_in_transit(me, operation, damage)


@each_damage
@each_operation
@on_ranks(2, worlds=["cpu"])
def test_damage_in_a_peers_window_is_named(me, operation, damage):
    damage_in_transit(me, operation, damage)


@on_ranks(2, worlds=["cpu"])
def test_the_variable_must_be_valid_and_alike(me):
    with me.environment("FERRY_VERIFY", "yes"), raises("FERRY_VERIFY", "yes", "0 or 1"):
        me.communicator()
    with me.environment("FERRY_VERIFY", str(me.rank)), raises("FERRY_VERIFY", "rank 1"):
        me.communicator()
