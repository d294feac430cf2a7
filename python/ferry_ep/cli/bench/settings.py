"""Turns what the user asked for into what will run, with defaults that suit the machine."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ferry_ep.cli import options
from ferry_ep.cli.bench.models import Model
from ferry_ep.cli.bench.routing import RoutingFile, draw
from ferry_ep.cli.errors import InputError
from ferry_ep.cli.machine import Machine
from ferry_ep.cli.numbering import many
from ferry_ep.formats import WIRE_FORMATS

if TYPE_CHECKING:
    from ferry_ep.communicator import Reduction
    from ferry_ep.options import Layout

GIB = 1 << 30
DECODE_TOKENS = (1, 16, 128)
_MOST_TOPK, _MOST_RANKS, _MOST_RANKS_PER_NODE = 256, 1024, 72


@dataclass(frozen=True)
class Request:
    """The options as given. ``None`` and an empty tuple leave the choice to ``resolve``."""

    model: Model
    routing: str = "uniform"
    file: RoutingFile | None = None
    ranks: int | None = None
    nodes: int | None = None
    window_bytes: int | None = None
    decode: bool = False
    layer: bool = False
    tokens: tuple[int, ...] = ()
    layouts: tuple[Layout, ...] = ()
    dtypes: tuple[str, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    num_sms: tuple[int, ...] = ()
    staged: bool = False
    balance: int | None = None
    baseline: bool = True
    iterations: int | None = None
    seed: int = 0
    timeout: float = 60.0


@dataclass(frozen=True)
class Case:
    """One configuration to measure."""

    tokens: int
    layout: Layout
    dtype: str
    reduction: Reduction
    num_sms: int | None

    def __str__(self) -> str:
        return f"{many(self.tokens, 'token')}, {self.layout}, {self.dtype}, {self.reduction}"


@dataclass(frozen=True)
class Settings:
    """Everything that a rank needs to know."""

    model: Model
    routing: str
    file: RoutingFile | None
    ranks: int
    nodes: int | None
    """How many nodes to split the ranks into, whatever machines they are on."""
    window_bytes: int | None
    decode: bool
    layer: bool
    cases: tuple[Case, ...]
    staged: bool
    balance: int | None
    baseline: bool
    iterations: int
    seed: int
    timeout: float

    def topk_idx(self, tokens: int) -> NDArray[np.int64]:
        """Every rank's routing."""
        if self.file is not None:
            return self.file.first(self.ranks, tokens)
        return draw(self.routing, self.model, self.ranks, tokens, self.seed)

    def node_id(self, rank: int) -> str | None:
        return options.node_id(rank, self.ranks, self.nodes)


def fit_to_file(request: Request, topk_given: bool) -> Request:
    """Take the ranks and top-k from the routing file, if there is one."""
    file = request.file
    if file is None:
        return request
    if file.topk > _MOST_TOPK:
        raise file.error(f"So top-k is {file.topk}, but Ferry takes at most {_MOST_TOPK}")
    if topk_given and request.model.topk != file.topk:
        raise file.error(f"So top-k is {file.topk}, but --topk is {request.model.topk}")
    if file.ranks and request.ranks and file.ranks != request.ranks:
        raise file.error(
            f"So it is for {many(file.ranks, 'rank')}, but the run has {request.ranks}. One rank's "
            "[tokens, topk] serves any number"
        )
    if file.ranks and (request.nodes or 1) > file.ranks:
        raise file.error(
            f"So it is for {many(file.ranks, 'rank')}, but --nodes is {request.nodes} and each "
            "node needs one. Lower --nodes"
        )
    if max(request.tokens, default=0) > file.tokens:
        raise file.error(
            f"So a rank has {many(file.tokens, 'token')}, but --tokens is {max(request.tokens)}"
        )
    file.check_ids(request.model.experts)
    model = replace(request.model, topk=file.topk)
    return replace(request, model=model, ranks=request.ranks or file.ranks)


def check(request: Request) -> None:
    """Refuse options that contradict each other."""
    if request.layer:
        _check_layer(request)
    model = request.model
    if request.file is None and model.topk > model.experts:
        raise InputError(f"top-k is {model.topk}, but there are only {model.experts} experts")
    if request.routing == "grouped":
        if model.groups == 1:
            raise InputError(
                f"{model.name} has no expert groups. For --routing grouped, use --preset "
                "DeepSeek-V3, with --hidden, --experts and --topk if need be"
            )
        if model.experts % model.groups:
            raise InputError(f"{model.experts} experts do not divide into {model.groups} groups")
        if model.topk > (reach := model.experts // model.groups * model.topk_groups):
            raise InputError(
                f"top-k is {model.topk}, but {model.topk_groups} groups hold only {reach} experts"
            )
    options.check_nodes(request.nodes, request.ranks)
    if request.layouts == ("rank",) and request.reductions == ("exact",):
        raise InputError("--layout rank returns sums, so it has no --reduction exact. Use fast")


def _check_layer(request: Request) -> None:
    given = {
        "--decode": request.decode,
        "--layout": request.layouts,
        "--reduction": request.reductions,
        "--num-sms": request.num_sms,
        "--window-bytes": request.window_bytes,
        "--staged": request.staged,
        "--balance": request.balance is not None,
        "--no-baseline": not request.baseline,
    }
    if unusable := [option for option, value in given.items() if value]:
        raise InputError(
            "--layer times ep.experts on the communicator's default settings, beside two "
            f"baselines. Leave out {', '.join(unusable)}"
        )
    widths, edge = (request.model.hidden, request.model.intermediate), WIRE_FORMATS["fp8"].group
    if "fp8" in request.dtypes and any(width % edge for width in widths):
        raise InputError(
            f"hidden is {widths[0]} and intermediate is {widths[1]}, but a layer in FP8 needs "
            f"multiples of {edge}"
        )


def resolve(request: Request, machine: Machine, mps: bool, local_ranks: int | None) -> Settings:
    """Fill in the defaults. ``local_ranks`` is given when a launcher has started the ranks."""
    nodes = request.nodes or 1
    ranks = request.ranks or -(-_default_ranks(request, machine, mps) // nodes) * nodes
    per_device = -(-(local_ranks or ranks) // max(machine.gpus, 1))
    request = replace(request, ranks=ranks)
    tokens = request.tokens or _default_tokens(request, machine, per_device)
    file = request.file
    most = _MOST_RANKS if local_ranks else min(_MOST_RANKS_PER_NODE * nodes, _MOST_RANKS)
    if ranks > most:
        problem = (
            f"{ranks} ranks are too many{'' if local_ranks else ' for ' + many(nodes, 'node')}: "
            f"a node has at most {_MOST_RANKS_PER_NODE}, and a group {_MOST_RANKS}"
        )
        raise file.error(problem) if file and file.ranks else InputError(problem)
    needed = per_device * _bytes_per_rank(request, machine, max(tokens))
    if needed > machine.memory_bytes:
        problem = (
            f"{many(per_device, 'rank')} of {many(max(tokens), 'token')} would take about "
            f"{needed / GIB:.1f} GiB, and "
            f"{'a GPU has' if machine.gpus else 'this machine has available'} "
            f"{machine.memory_bytes / GIB:.1f} GiB. "
            + _way_to_fit(request, machine, per_device, launched=local_ranks is not None)
        )
        raise file.error(problem) if file else InputError(problem)

    if machine.gpus and per_device > 1 and not mps:
        iterations = 10  # Without MPS, each iteration takes several of the GPU's time slices.
    elif request.decode:
        iterations = 500 if machine.gpus else 200
    else:
        iterations = 20
    return Settings(
        model=request.model,
        routing=request.routing,
        file=request.file,
        ranks=ranks,
        nodes=request.nodes,
        window_bytes=request.window_bytes,
        decode=request.decode,
        layer=request.layer,
        cases=_cases(request, tokens),
        staged=request.staged,
        balance=request.balance,
        baseline=request.baseline and not request.decode,
        iterations=request.iterations or iterations,
        seed=request.seed,
        timeout=request.timeout,
    )


def _way_to_fit(request: Request, machine: Machine, per_device: int, launched: bool) -> str:
    """Advice for a run that does not fit in memory, naming only options that would help."""
    if per_device * _bytes_per_rank(request, machine, 1) <= machine.memory_bytes:
        return "Lower --tokens"
    if request.layer:
        return "The experts' weights alone do not fit: lower --experts or --intermediate"
    if _bytes_per_rank(request, machine, 1) > machine.memory_bytes:
        return "Free some memory, or lower --hidden"
    ways = ["Have the launcher start fewer ranks here"] if launched else []
    if request.file and request.file.ranks:
        ways.append("Save the routing of fewer ranks")
    elif not launched:
        ways.append("Lower --ranks")
    if (request.nodes or 1) > 1:
        ways.append("Keep --nodes within their number")
    return ". ".join(ways)


def _cases(request: Request, tokens: tuple[int, ...]) -> tuple[Case, ...]:
    decode = request.decode
    layouts: tuple[Layout, ...] = request.layouts or (("masked",) if decode else ("expert",))
    reductions: tuple[Reduction, ...] = request.reductions or (("exact",) if decode else ("fast",))
    dtypes = request.dtypes or (("fp8",) if decode else ("bf16",))
    budgets: tuple[int | None, ...] = request.num_sms or (None,)
    cases = (
        Case(count, layout, dtype, "fast" if layout == "rank" else reduction, budget)
        for count, layout, dtype, reduction, budget in itertools.product(
            tokens, layouts, dtypes, reductions, budgets
        )
    )
    return tuple(dict.fromkeys(cases))


def _default_ranks(request: Request, machine: Machine, mps: bool) -> int:
    if request.layer:
        return max(machine.gpus, 1)  # Ranks that share a device would slow each other's GEMMs.
    if machine.gpus > 1:
        return machine.gpus
    return 8 if mps and machine.memory_bytes >= 36 * GIB and machine.cores >= 8 else 2


def _default_tokens(request: Request, machine: Machine, per_device: int) -> tuple[int, ...]:
    if request.file is not None:
        most = request.file.tokens
        return tuple(min(count, most) for count in DECODE_TOKENS) if request.decode else (most,)
    if request.decode:
        return DECODE_TOKENS
    tokens = 4096 if machine.gpus else 1024
    room = 0.7 * machine.memory_bytes / per_device
    while tokens > 32 and _bytes_per_rank(request, machine, tokens) > room:
        tokens //= 2
    return (tokens,)


def _bytes_per_rank(request: Request, machine: Machine, tokens: int) -> int:
    """Estimate a rank's peak memory: the heap or the baseline's temporaries, plus torch's own."""
    model = request.model
    torch_bytes = GIB if machine.gpus else GIB // 3
    if request.layer:
        held = -(-model.experts // (request.ranks or 1))
        # The weights, their gradients from the GEMMs and from both layers, and one difference.
        weights = 5 * held * 3 * model.hidden * model.intermediate
        activations = tokens * model.topk * (8 * model.hidden + 12 * model.intermediate)
        return (weights + activations) * 2 + torch_bytes
    # A masked decode output has a row for every expert and token. The CPU commits those it uses.
    rows = tokens * (model.experts if request.decode and machine.gpus else model.topk)
    copies = 5 if request.baseline or request.decode else 3
    return copies * rows * model.hidden * 2 + torch_bytes
