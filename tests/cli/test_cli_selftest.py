"""The numerics gate."""

import json

import numpy as np
from ferry_ep import reference
from ferry_ep.cli.selftest import golden


def test_the_committed_fingerprints_are_the_references():
    assert golden.computed() == golden.committed()


def test_the_fingerprints_see_each_choice_of_arithmetic(monkeypatch):
    known = golden.committed()
    rest = "expert, bfloat16 x 1304"
    sums = {
        how: known[f"{how}, {rest}"]["combine"]
        for how in ("fast, 1 node", "fast, 2 nodes", "exact, 1 node", "exact, 2 nodes")
    }
    assert len(set(sums.values())) == 3
    assert sums["exact, 1 node"] == sums["exact, 2 nodes"]

    case = golden.CASES[0]
    rows = np.abs(case.by_token("x", 2).astype(np.float32))
    assert ((rows > 0) & (rows < np.finfo(np.float32).tiny)).any()
    assert np.isnan(np.concatenate([case.by_row("output", rank) for rank in range(4)])).any()
    monkeypatch.setattr(reference, "DOT_LANES", 128)
    found = golden.fingerprints([golden.digests(parts) for parts in case.expected()])
    assert [part for part in found if found[part] != known[case.name][part]] == [
        "gradient of the weights"
    ]


def test_selftest_passes_on_every_back_end_but_one_that_is_off_by_a_bit(command):
    command.inject("""
        import sys
        if any("worker" in each for each in sys.orig_argv):
            import torch
            from ferry_ep.engines import arithmetic
            dot = arithmetic.dot
            def flipped(a, b):
                return (dot(a, b).view(torch.int32) ^ (a.shape[1] == 77)).view(torch.float32)
            arithmetic.dot = flipped
    """)
    out, err = command.run("selftest --device cpu --json", status=1)
    report = json.loads(out)
    *native, portable = report["back_ends"]
    assert not report["passed"]
    assert "4 fingerprints differ" in err
    assert {(each["part"], each["case"][-4:]) for each in portable["differences"]} == {
        ("gradient of the weights", "x 77")
    }
    assert portable["matched"] + 4 == sum(map(len, golden.committed().values()))
    assert native[-1]["matched"] > portable["matched"]
    for entry in native:
        assert not entry["differences"]
        if entry["matched"] != native[-1]["matched"]:
            assert "FERRY_CPU_ISA" in entry["not_run"][0]
            assert entry["not_run"][0].endswith("lacks")


def test_selftest_refuses_a_device_that_torch_lacks(command):
    assert "no such device" in command.run("selftest --device abacus", status=2)[1]


def test_a_selftest_that_leaves_out_the_second_node_is_partial(command):
    command.environment |= {"FERRY_UCX": "/no/such/folder", "FERRY_VERIFY": "1"}
    out, err = command.run("selftest --device cpu --json", status=3)
    report = json.loads(out)
    assert (report["passed"], report["complete"]) == (True, False)
    assert "not all were checked" in err
    assert "cpu, portable (across nodes: " in err
    assert report["back_ends"][-1]["complete"]
