"""Train a small DeepSeek-V3 on the bytes of a text, with expert and pipeline parallelism.

    python examples/train_deepseek.py --out alone
    torchrun --standalone --nproc-per-node 4 examples/train_deepseek.py --pp 2 --against alone

The first is transformers' own model in one process, with no Ferry in it. The second has two
stages, each with its experts on two ranks, and plots its loss over the first's. Every layout starts
from the same weights and sees the same batches.
"""

import argparse
import contextlib
import json
import os
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import ferry_ep.torch as moe
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

BYTES, EXPERTS = 256, 16
MAX_NORM = 1.0
BIAS_STEP = 1e-3


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="what to learn (default: the text of Python's help)")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--pp", type=positive, default=1, help="pipeline stages; EP is the ranks over this")
    add("--reduction", choices=("fast", "exact"), default="fast")
    add("--bf16", action="store_true", help="autocast: with --hidden 128, Hopper fuses the layer")
    add("--out", type=Path, default=Path("run"), help="folder for loss.json and loss.png")
    add("--against", type=Path, help="another run's folder, to compare with")
    add("--checkpoint", type=Path, help="folder to save in at the end")
    add("--resume", type=Path, help="a checkpoint to go on from, of any EP and PP")
    for name, default, meaning in (
        ("steps", 200, "the step to end at"),
        ("batch", 32, "sequences in a step, over all ranks"),
        ("length", 64, "bytes in a sequence"),
        ("layers", 4, "the first is dense, and the rest have experts"),
        ("hidden", 64, "the model's width"),
    ):
        add(f"--{name}", type=positive, default=default, help=f"{meaning} (default: {default})")
    options = parser.parse_args(arguments)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks % options.pp:
        parser.error(f"--pp {options.pp} does not divide the {ranks} ranks")
    if options.batch % ranks:
        parser.error(f"--batch {options.batch} is not a multiple of the {ranks} ranks")
    if options.layers < 2 * options.pp:
        parser.error(f"--layers must be at least {2 * options.pp}, so each stage has experts")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
        if options.against:
            options.other = json.loads((options.against / "loss.json").read_text())
    except OSError as error:
        parser.error(str(error))
    if len(text) <= options.length:
        parser.error(f"--text has {len(text)} bytes, but needs more than --length")
    options.data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return options


def make_model(options):
    """Latent attention, a shared expert, and sigmoid routing within the best groups of experts."""
    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=BYTES,
        hidden_size=options.hidden,
        intermediate_size=2 * options.hidden,
        moe_intermediate_size=max(options.hidden // 2, 1),
        num_hidden_layers=options.layers,
        first_k_dense_replace=1,
        n_routed_experts=EXPERTS,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=16,
        # The usual 0.02 suits wide models. This one learns slowly and erratically from it.
        initializer_range=0.5 / options.hidden**0.5,
        attn_implementation="sdpa",  # Which is causal with no mask.
    )
    return DeepseekV3ForCausalLM(config)


class Stage(nn.Module):
    """A run of the model's layers. Names are the same at any split, and so are checkpoints."""

    def __init__(self, model, index, count, send_device, bf16):
        super().__init__()
        body = model.model
        mine = torch.arange(len(body.layers)).tensor_split(count)[index].tolist()
        self.embed = body.embed_tokens if index == 0 else None
        self.rotary = body.rotary_emb
        self.layers = nn.ModuleDict({str(number): body.layers[number] for number in mine})
        self.head = nn.Sequential(body.norm, model.lm_head) if index == count - 1 else None
        self.send_device, self.bf16 = send_device, bf16

    def forward(self, x):
        x = x.to(self.rotary.inv_freq.device)
        if self.embed is not None:
            x = self.embed(x)
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            for layer in self.layers.values():
                x = layer(x, position_embeddings=angles)
        return x.to(self.send_device) if self.head is None else self.head(x)


class Balancer:
    """DeepSeek-V3's balancing: no extra loss, but a bias that steers tokens from busy experts."""

    def __init__(self, stage, device):
        blocks = [layer.mlp for layer in stage.layers.values() if hasattr(layer.mlp, "experts")]
        self.biases = [block.gate.e_score_correction_bias for block in blocks]
        self.loads = torch.zeros(len(blocks), EXPERTS, device=device)
        for block, load in zip(blocks, self.loads, strict=True):

            def count(_, arguments, load=load):
                load += nn.functional.one_hot(arguments[1], EXPERTS).sum((0, 1))

            block.experts.register_forward_pre_hook(count)

    def step(self, group):
        if group is not None:
            dist.all_reduce(self.loads, group=group)
        for bias, load in zip(self.biases, self.loads, strict=True):
            bias += BIAS_STEP * (load.mean() - load).sign()
        self.loads.zero_()


def batch_of(step, options):
    """The whole group's inputs and targets."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(
        len(options.data) - options.length, (options.batch, 1), generator=generator
    )
    sequences = options.data[starts + torch.arange(options.length + 1)].long()
    return sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().to(logits.device))


def make_passes(stage, index, pipeline, sequences, options):
    """Give a function that runs forward and backward, and returns the loss, or 0 before the end."""
    if options.pp == 1:

        def whole(inputs, targets):
            loss = cross_entropy(stage(inputs), targets)
            loss.backward()
            return loss.item()

        return whole

    first, last = index == 0, index == options.pp - 1
    # Given the shapes, the stage makes no trial pass, which the balancer would count.
    tokens = torch.empty(sequences // options.pp, options.length, dtype=torch.long, device="meta")
    # The stages send each other gradients only for the examples that require them.
    states = torch.empty(*tokens.shape, options.hidden, device="meta", requires_grad=True)
    logits = torch.empty(*tokens.shape, BYTES, device="meta", requires_grad=True)
    ends = tokens if first else states, logits if last else states
    wrapped = PipelineStage(stage, index, options.pp, stage.send_device, *ends, group=pipeline)
    schedule = Schedule1F1B(wrapped, n_microbatches=options.pp, loss_fn=cross_entropy)

    def pipelined(inputs, targets):
        losses = []
        schedule.step(*([inputs] if first else []), target=targets, losses=losses)
        return sum(loss.item() for loss in losses) / options.pp

    return pipelined


def train(options, device):
    """Give the run's description, and its loss at each step."""
    alone = not dist.is_initialized()
    rank, ranks = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
    ep_size = ranks // options.pp
    index, ep_rank = divmod(rank, ep_size)
    # gloo sends host memory only.
    send_device = device if not alone and dist.get_backend() == "nccl" else torch.device("cpu")
    stage = Stage(make_model(options), index, options.pp, send_device, options.bf16)

    with contextlib.ExitStack() as stack:
        name, experts, pipeline = "one process", None, None
        if alone:
            stage.to(device)
        else:
            grid = torch.arange(ranks).view(options.pp, ep_size)
            experts, _ = dist.new_subgroups_by_enumeration(grid.tolist())
            pipeline, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
            ep = moe.shard_experts(stage, experts, device=device, reduction=options.reduction)
            stack.enter_context(ep)
            name = f"EP {ep_size} on {max(ep.nodes) + 1} node(s), PP {options.pp}"

        optimizer = torch.optim.AdamW(stage.parameters(), lr=3e-3, betas=(0.9, 0.95))
        balancer = Balancer(stage, device)
        passes = make_passes(stage, index, pipeline, options.batch // ep_size, options)
        progress = {"losses": []}
        if options.resume:
            moe.load_checkpoint(options.resume, stage, optimizer, extra=progress)
        losses = progress["losses"]

        seconds = []
        for step in range(len(losses), options.steps):
            start = time.perf_counter()
            loss = passes(*(part.chunk(ep_size)[ep_rank] for part in batch_of(step, options)))
            moe.reduce_gradients(stage, experts)
            moe.clip_grad_norm_(stage, MAX_NORM, experts, stages=pipeline)
            optimizer.step()
            optimizer.zero_grad()
            balancer.step(experts)

            mean = torch.tensor(loss / ep_size, dtype=torch.float64, device=send_device)
            if not alone:
                dist.all_reduce(mean)
            losses.append(mean.item())
            seconds.append(time.perf_counter() - start)
            if rank == 0 and (step % 10 == 0 or step == options.steps - 1):
                print(f"step {step:4}  loss {losses[-1]:.6f}", flush=True)
        if rank == 0 and seconds:
            print(f"The median step took {1000 * statistics.median(seconds):.1f} ms")
        if options.checkpoint:
            moe.save_checkpoint(options.checkpoint, stage, optimizer, extra=progress)
    return {"name": name, "losses": losses}


def report(run, options):
    from matplotlib.figure import Figure

    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "loss.json").write_text(json.dumps(run))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    if options.against:
        other = options.other
        axes.plot(other["losses"], label=other["name"], color="silver", linewidth=4)
        gap = max(abs(a - b) for a, b in zip(run["losses"], other["losses"], strict=False))
        print(f"The losses are within {gap:.1e} of those of {other['name']}")
    axes.plot(run["losses"], label=run["name"], linewidth=1)
    axes.set(xlabel="Step", ylabel="Loss (nats a byte)")
    axes.legend()
    figure.savefig(options.out / "loss.png", dpi=150)
    print(f"{run['name']}: wrote loss.json and loss.png in {options.out}")


def main():
    options = parse()
    device, backend = torch.device("cpu"), "gloo"
    if options.device == "cuda":
        # Without these, some of torch's kernels add in an order that changes from run to run.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        # NCCL refuses ranks that share a GPU.
        backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    run = train(options, device)
    if int(os.environ.get("RANK", 0)) == 0:
        report(run, options)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
