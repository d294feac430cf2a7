"""CUDA tests that change their process for good, and so get new ones."""

import time

import pytest
from support.kernels import kernels_of_rank_0
from support.rank import MIB, PATHS
from support.steps import LAYOUTS, Step, round_trip
from support.worlds import ONE_CUDA, World, on_ranks


def thread_on_a_gpu(me):
    """Loading a kernel or growing torch's cache may wait for a spinning peer, so both go first."""
    torch = me.torch
    with torch.cuda.stream(torch.cuda.Stream()):
        for path in PATHS:
            ep = me.communicator(8, path, num_sms=4)
            steps = [Step(me, ep, layout=layout, tokens=(60, 5, 100, 0)) for layout in LAYOUTS]
            steps.append(Step(me, ep, hidden=512, quantize="fp8", capacity="loose"))
            inputs = [(step.dispatch_args(), step.combine_args()) for step in steps]
            sizes = [64 * MIB] + 32 * [MIB // 2]
            cache = [torch.empty(size, dtype=torch.uint8, device=me.device) for size in sizes]
            del cache
            me.synchronize()
            me.barrier()

            results = []
            for routing, sums in inputs:
                if me.rank == 2:  # So the peers' kernels spin, should a dispatch load a kernel.
                    time.sleep(0.05)
                got = ep.dispatch(**routing)
                results.append((got, ep.combine(plan=got.plan, **sums)))
            torch.cuda.current_stream().synchronize()
            me.barrier()

            for step, (got, y) in zip(steps, results, strict=True):
                step.verify_dispatch(got)
                step.verify_combine(y)


def threads_on_a_gpu(me, topology):
    threads = World("cuda-tma", None, me.seed(), me.timeout, me.folder, topology)
    threads.run(thread_on_a_gpu, 4)


@pytest.mark.worlds(*ONE_CUDA)
def test_ranks_as_threads_on_a_gpu(world):
    fresh = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
    world.run(threads_on_a_gpu, 1, {"topology": world.topology}, fresh=fresh)


@on_ranks(2, worlds=ONE_CUDA, fresh={})
def test_no_kernel_exceeds_the_sm_budget(me):
    eps = []
    for copy in ("tma", "vector"):
        with me.environment("FERRY_CUDA_COPY", copy):
            eps += [me.communicator(8, path, num_sms=3) for path in ("small", "staged")]

    with kernels_of_rank_0(me) as kernels:
        for ep in eps:
            round_trip(me, ep, tokens=128, hidden=1024, quantize="fp8", layout="masked")
            round_trip(me, ep, tokens=(1500, 128), hidden=256, alignment=16, biases=1)
    if me.rank == 0:
        assert len(kernels) >= 4 * len(eps), f"the trace has {len(kernels)} of Ferry's kernels"
        for kernel in kernels:
            x, y, z = kernel["args"]["grid"]
            assert x * y * z <= 3, f"{kernel['name']} has the grid {x, y, z}"
