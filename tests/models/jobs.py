"""A test's ranks as a job of torchrun, and training runs that can be compared."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import ferry_ep.torch as moe
import torch
from small_models import VOCABULARY, small_model
from support.deepep import gloo
from support.process import variables
from torch.testing import assert_close

STEPS = 10
MAX_NORM = 0.05
# Adam divides by the gradient's size, which would make whole steps of rounding errors.
EPSILON = 1e-5


def launched(me):
    """torchrun's variables. No library may look for the Hub."""
    local = me.torch.cuda.current_device() if me.cuda else me.rank
    ranks = {"RANK": me.rank, "WORLD_SIZE": me.size, "LOCAL_RANK": local}
    quiet = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS")
    values = ranks | dict.fromkeys((*quiet, "OMP_NUM_THREADS"), 1)
    values |= {"MASTER_ADDR": me.address, "LOCAL_WORLD_SIZE": me.size}
    return variables({name: str(value) for name, value in values.items()})


@contextlib.contextmanager
def job(me):
    """NCCL refuses ranks that share a GPU, unless it takes them for different hosts."""
    apart = {"NCCL_HOSTID": str(me.rank), "NCCL_SOCKET_IFNAME": me.interface, "NCCL_NET": "Socket"}
    with launched(me), variables(apart), gloo(me, "nccl" if me.cuda else "gloo") as dist:
        yield dist


def sharded(me, model, group=None):
    """On a communicator that is closed when the test ends."""
    me._open.enter_context(moe.shard_experts(model, group, timeout=me.timeout))
    return model


def model_of(me, kind="qwen3_moe", **changes):
    return small_model(kind, me.device, num_hidden_layers=2, **changes)


def sequences(count, seed, length=12):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (count, length), generator=generator)


def whole_state(model):
    """Empty on a rank that a sharded model does not gather on."""
    if moe.expert_parameters(model):
        return moe.gather_state_dict(model)
    state = model.state_dict().items()
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu().clone() for k, v in state
    }


@dataclass
class Run:
    losses: list
    norms: list
    before: dict
    after: dict


def assert_same_run(got, wanted, what):
    """Each weight must be right to a small share of how far training has moved it."""
    assert len(wanted.losses) == len(wanted.norms) == STEPS
    assert min(wanted.norms) > MAX_NORM, "every step must clip"
    assert_close(got.losses, wanted.losses, rtol=2e-5, atol=0)
    assert_close(got.norms, wanted.norms, rtol=1e-4, atol=0)
    if not got.after:
        return
    assert got.after.keys() == wanted.after.keys()
    moved = {key: (value - wanted.before[key]).abs().max() for key, value in wanted.after.items()}
    assert any(distance > 0 for key, distance in moved.items() if ".experts." in key)
    gaps = {key: (got.after[key] - value).abs().max() for key, value in wanted.after.items()}
    assert not [key for key, gap in gaps.items() if gap > 2e-3 * moved[key]]

    def worst(ours, theirs):
        return max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))

    print(
        f"\n{what}: loss {worst(got.losses, wanted.losses):.0e}, "
        f"norm {worst(got.norms, wanted.norms):.0e}, "
        f"weights {max(gaps[key] / moved[key] for key in gaps if moved[key]):.0e}"
    )


def arguments(me, name, kind=None, **changes):
    import transformers

    settings = {
        "output_dir": str(Path(me.folder, name)),
        "use_cpu": not me.cuda,
        "ddp_backend": "nccl" if me.cuda else "gloo",
        "bf16": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "adam_epsilon": EPSILON,
        "max_grad_norm": MAX_NORM,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return (kind or transformers.TrainingArguments)(**settings | changes)


def trainer_of(me, model, name="run", **changes):
    import transformers

    data = [{"input_ids": row, "labels": row} for row in sequences(8 * STEPS * 2, seed=0)]
    settings = arguments(me, name, **changes)
    return transformers.Trainer(model, settings, train_dataset=data, eval_dataset=data[:9])


def train(trainer, resume=None):
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    before = whole_state(trainer.model)
    trainer.train(resume)
    logged = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    losses, norms = ([float(entry[key]) for entry in logged] for key in ("loss", "grad_norm"))
    return Run(losses, norms, before, whole_state(trainer.model))
