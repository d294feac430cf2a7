"""Which of Ferry's kernels ran. The profiler changes its process for good, so use a fresh one."""

import contextlib
import json
import os


@contextlib.contextmanager
def kernels_of_rank_0(me):
    """Gives a list, which on rank 0 afterwards holds the trace's events. Collective."""
    profiler, kernels = me.torch.profiler, []
    profile = profiler.profile(activities=[profiler.ProfilerActivity.CUDA])
    with profile if me.rank == 0 else contextlib.nullcontext():
        me.barrier()
        yield kernels
        me.synchronize()
    me.barrier()
    if me.rank == 0:
        trace = os.path.join(me.folder, "trace.json")
        profile.export_chrome_trace(trace)
        with open(trace) as file:
            events = json.load(file)["traceEvents"]
        kernels += [e for e in events if e.get("cat") == "kernel" and "at::" not in e["name"]]
