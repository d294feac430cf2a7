"""`balance`, which turns load into a placement table."""

import numpy as np
import pytest
from ferry_ep import balance
from hypothesis import given, settings
from hypothesis import strategies as st
from support.failures import raises
from support.worlds import TORCH, on_ranks


def busiest(load, table):
    shares = np.asarray(load) / np.bincount(table[table >= 0])
    return np.append(shares, 0)[table].sum(axis=1).max()


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(
    load=st.lists(st.integers(0, 10) | st.integers(0, 10**12), min_size=1, max_size=30),
    ranks=st.integers(1, 8),
    spare=st.integers(0, 4),
)
def test_any_load_gives_a_valid_table(load, ranks, spare):
    width = -(-len(load) // ranks) + spare
    table = balance(load, ranks, width)
    assert (table.shape, table.dtype) == ((ranks, width), np.int32)
    assert set(table.ravel()) - {-1} == set(range(len(load)))
    for row in table:
        assert len(set(row[row >= 0])) == (row >= 0).sum()
    assert busiest(load, table) <= (sum(load) / ranks + max(load)) * (1 + 1e-9)
    assert np.array_equal(table, balance(np.array(load), ranks, width))


def test_zipf_load_evens_out():
    load = np.random.default_rng(0).permutation(1 / np.arange(1, 257))
    table = balance(load, 8, 36)
    assert busiest(load, table) < 1.01 * load.sum() / 8
    assert (table == load.argmax()).sum() == np.bincount(table.ravel()).max() > 1


def test_swaps_improve_on_dealing():
    load = [8, 7, 6, 5, 4, 0]
    assert busiest(load, balance(load, 2, 3)) == 15


def test_a_replica_that_would_hurt_is_left_out():
    assert busiest([1, 1, 1], balance([1, 1, 1], 3, 2)) == pytest.approx(1)
    load = [4, 4, 4, 4, 2, 2]
    assert busiest(load, balance(load, 2, 4)) == 10


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (([1, -2], 2, 1), "-2"),
        (([1, float("nan")], 2, 1), "nan"),
        (([float("inf")], 1, 1), "inf"),
        (([1] * 5, 2, 2), "5 experts"),
        (([], 2, 2), "load"),
        (([[1, 2]], 2, 2), "load"),
        ((["heavy"], 2, 2), "load"),
        (([1], 0, 2), "world_size"),
        (([1], 2, 1.5), "experts_per_rank"),
    ],
)
def test_bad_input(arguments, value):
    with raises("balance", value):
        balance(*arguments)


@on_ranks(1, worlds=TORCH)
def test_load_as_a_tensor(me):
    load = np.array([9, 1, 4, 4])
    assert np.array_equal(balance(me.put(load), 2, 3), balance(load, 2, 3))
