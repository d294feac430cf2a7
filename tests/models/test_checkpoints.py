"""A checkpoint of one EP size loads at another."""

import contextlib
import errno
import importlib
import os
from pathlib import Path
from unittest.mock import patch

import ferry_ep
import ferry_ep.torch as moe
import pytest
import torch
from small_models import my_part, needs_transformers, small_model
from support.deepep import gloo
from support.failures import raises
from support.worlds import TORCH, on_ranks
from torch.testing import assert_close
from trained_states import EXPERTS, advance, training


@contextlib.contextmanager
def first_ranks(me, size):
    """A torch group and a communicator of these ranks. The others get None for both."""
    group = torch.distributed.new_group(list(range(size)))
    if me.rank >= size:
        yield None, None
        return
    with ferry_ep.Communicator(group, EXPERTS, me.device, timeout=me.timeout) as ep:
        yield group, ep


@pytest.mark.parametrize("saved_at", [1, 2, 4])
@on_ranks(4, worlds=TORCH)
def test_weights_and_optimizer_load_at_every_size(me, saved_at):
    """On four ranks, five experts lie as 2, 2, 1 and 0."""
    folder = Path(me.folder, "checkpoint")
    # An optimizer's first use imports for seconds, which the ranks would otherwise do in turn.
    importlib.import_module("torch._dynamo")
    with gloo(me):
        with first_ranks(me, saved_at) as (group, ep):
            if ep:
                state = training(ep, seed=1, steps=2, lr=0.1)
                moe.save_checkpoint(folder, *state, extra={"step": 2}, group=group)
        me.barrier()
        for size in (1, 2, 3, 4):
            with first_ranks(me, size) as (_, ep):
                if not ep:
                    continue
                wanted = training(ep, seed=1, steps=2, lr=0.1)
                got, extra = training(ep, seed=2, steps=0, lr=0.5), {"step": 0}
                got[0][0].router(torch.ones(1, 8, device=me.device))[1].sum().backward()
                wrapped = torch.compile(got[0], backend="eager")
                moe.load_checkpoint(folder, wrapped, got[1], extra=extra)
                assert extra == {"step": 2}
                # A further step shows the moments, the step count and the learning rate.
                for _ in range(2):
                    assert_close(
                        list(got[0].parameters()), list(wanted[0].parameters()), rtol=0, atol=1e-7
                    )
                    advance(*got)
                    advance(*wanted)


@on_ranks(1, 3, worlds=("cpu",))
def test_a_checkpoint_of_version_1_loads_whole(me):
    """The release wrote it on two ranks, from `training(ep, seed=1, steps=2, lr=0.1)`."""
    ep, extra = me.communicator(EXPERTS), {"step": 0}
    wanted, got = training(ep, seed=1, steps=2, lr=0.1), training(ep, seed=2, steps=0, lr=0.5)
    moe.load_checkpoint(Path(__file__).with_name("checkpoint-version-1"), *got, extra=extra)
    assert extra == {"step": 2}
    for _ in range(2):
        assert_close(list(got[0].parameters()), list(wanted[0].parameters()), rtol=0, atol=1e-6)
        advance(*got)
        advance(*wanted)


@on_ranks(2, worlds=("cpu",))
def test_an_optimizer_with_an_empty_group_and_an_unused_parameter_resumes(me):
    def made(seed):
        model, _ = training(ep, seed, steps=0, lr=0.1)
        groups = [{"params": []}, {"params": list(model.parameters())}]
        return model, torch.optim.AdamW(groups, lr=0.1)

    ep, folder = me.communicator(EXPERTS), Path(me.folder, "checkpoint")
    wanted, got = made(1), made(2)
    advance(wanted[0][0], wanted[1])
    with gloo(me):
        moe.save_checkpoint(folder, *wanted)
    moe.load_checkpoint(folder, *got)
    assert len(got[1].param_groups) == 2
    advance(*got)
    advance(*wanted)
    assert_close(list(got[0].parameters()), list(wanted[0].parameters()), rtol=0, atol=0)


@needs_transformers
@on_ranks(3, worlds=TORCH)
def test_the_format_is_that_of_the_unsharded_model(me):
    from torch.distributed import checkpoint as dcp

    whole, model = (small_model("deepseek_v3", me.device) for _ in range(2))
    ep = moe.shard_experts(model, me.communicator(8))
    with gloo(me):
        moe.save_checkpoint(Path(me.folder, "sharded"), model)
        plain = small_model("deepseek_v3", me.device, seed=1).state_dict()
        dcp.load({"model": plain}, checkpoint_id=Path(me.folder, "sharded"))
        assert_close(plain, whole.state_dict(), rtol=0, atol=0)

        other = small_model("deepseek_v3", me.device, seed=2).state_dict()
        dcp.save({"model": other}, checkpoint_id=Path(me.folder, "plain"))
        moe.load_checkpoint(Path(me.folder, "plain"), model)
    wanted = {name: my_part(tensor, name, ep) for name, tensor in other.items()}
    assert_close(moe.local_state(model.state_dict()), wanted, rtol=0, atol=0)


@on_ranks(2, worlds=("cpu",))
def test_wrapped_and_repeated_layers_keep_every_ranks_experts(me):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def repeating(ep, seed):
        first, second = training(ep, seed, steps=0, lr=0.1)[0]
        return torch.nn.Sequential(checkpoint_wrapper(first), second, second)

    ep, folder = me.communicator(EXPERTS), Path(me.folder, "checkpoint")
    with ferry_ep.Communicator(ferry_ep.thread_group(1)[0], EXPERTS, "cpu") as alone:
        model, whole, loaded = repeating(ep, 1), repeating(alone, 1), repeating(alone, 2)
    state = moe.gather_state_dict(model)
    assert_close(state, {} if me.rank else dict(whole.state_dict()), rtol=0, atol=0)
    with gloo(me):
        moe.hide_experts_from_ddp(model)
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        moe.save_checkpoint(folder, wrapped)
    moe.load_checkpoint(folder, loaded)
    assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)


@on_ranks(2, worlds=("cpu",))
def test_a_checkpoint_that_does_not_fit_is_refused(me):
    ep, folder = me.communicator(EXPERTS), Path(me.folder, "checkpoint")
    model, optimizer = training(ep, seed=0, steps=1, lr=0.1)
    with pytest.raises(ferry_ep.UsageError, match=r"on 2 ranks, but .* has 1"):
        moe.save_checkpoint(folder, model)
    with pytest.raises(ferry_ep.UsageError, match="no complete checkpoint"):
        moe.load_checkpoint(folder, model)
    with gloo(me):
        moe.save_checkpoint(folder, model)
    with pytest.raises(ferry_ep.UsageError, match=r"Missing key.*optimizer"):
        moe.load_checkpoint(folder, model, optimizer)
    larger, _ = training(me.communicator(EXPERTS + 1), seed=0, steps=0, lr=0.1)
    with pytest.raises(ferry_ep.UsageError, match=r"Size mismatch.*experts"):
        moe.load_checkpoint(folder, larger)
    with pytest.raises(ferry_ep.UsageError, match="to_empty"):
        moe.load_checkpoint(folder, model.to("meta"))


@on_ranks(2, worlds=("cpu",))
def test_a_save_that_stops_halfway_leaves_the_folders_last_checkpoint(me):
    from torch.distributed.checkpoint import FileSystemWriter

    ep, folder = me.communicator(EXPERTS), Path(me.folder, "latest")
    old, new, got = (training(ep, seed, steps=1, lr=0.1) for seed in range(3))

    def assert_holds(wanted):
        me.barrier()
        assert len(os.listdir(folder)) == me.size + 1
        moe.load_checkpoint(folder, *got)
        assert_close(list(got[0].parameters()), list(wanted[0].parameters()), rtol=0, atol=0)
        me.barrier()

    full = OSError(errno.ENOSPC, "No space left on device")
    failing = patch.object(FileSystemWriter, "write_data", side_effect=full)
    with gloo(me):
        moe.save_checkpoint(folder, *old)
        for rank in range(me.size):
            with (
                failing if me.rank == rank else contextlib.nullcontext(),
                raises("No space left", kind=ferry_ep.EnvironmentError),
            ):
                moe.save_checkpoint(folder, *new)
            assert_holds(old)
        (folder / f"__{me.rank}_of_a_killed_job_0.distcp").touch()
        moe.save_checkpoint(folder, *new)
        assert_holds(new)


@on_ranks(1, worlds=("cpu",))
def test_an_unfinished_copy_names_the_file_and_loads_nothing(me):
    ep, folder = me.communicator(EXPERTS), Path(me.folder, "checkpoint")
    moe.save_checkpoint(folder, *training(ep, seed=0, steps=1, lr=0.1))
    got, wanted = (training(ep, seed=1, steps=0, lr=0.1) for _ in range(2))
    (data,) = folder.glob("*.distcp")
    size = data.stat().st_size
    for damage, words in (
        (lambda: os.truncate(data, size - 1), f"{data.name} has {size - 1} of its {size} bytes"),
        (data.unlink, f"no {data.name}"),
        (lambda: os.truncate(folder / ".metadata", 100), "metadata is damaged"),
        (lambda: os.truncate(folder / ".metadata", 0), "metadata is damaged"),
    ):
        damage()
        with raises("no complete checkpoint", words):
            moe.load_checkpoint(folder, *got)
        assert_close(list(got[0].parameters()), list(wanted[0].parameters()), rtol=0, atol=0)
