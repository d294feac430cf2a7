"""The extension module that is built from python/binding."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ferry_ep import plans
from ferry_ep.options import (
    CombineOptions,
    DenseRouting,
    DispatchOptions,
    LayerGradients,
    LayerOptions,
    Mlps,
    PlanTables,
    RoutingTables,
    Rows,
)
from ferry_ep.results import Dispatched, Tensor

__version__: str

# From src/core/limits.h.
MAX_TOPK: int
MAX_ROWS: int
GEMM_BLOCK: int
MAX_ALIGNMENT: int
MAX_DECODE_TOKENS: int
MAX_SIGNALS: int
MAX_IN_FLIGHT: int

def has_cuda() -> bool:
    """Whether this build has the CUDA back end. Touches no driver."""

def wire_formats() -> list[dict[str, Any]]:
    """The fields of each ``formats.WireFormat``."""

def require_fields(record: str, fields: Sequence[str], /) -> None:
    """Raise an ``ImportError`` unless the binding lists just these fields, in this order."""

def memory_needed(ranks: int, settings: dict[str, Any], nodes: int, /) -> dict[str, int]:
    """The fields of a ``Memory``."""

def window_needed(
    ranks: int, settings: dict[str, Any], tokens: int, row_bytes: int, topk: int, /
) -> int: ...
def plan_bytes(
    ranks: int, experts_per_rank: int, by_rank: bool, topk: int, tokens: int, arrivals: int, /
) -> tuple[int, int]:
    """The size of a plan's header, and that of its two tables together."""

def probe(
    subject: str, root: bytes, device: bytes, local_index: int, timeout: float, ucx_path: bytes, /
) -> bytes:
    """What the doctor finds out about one subject, as JSON."""

class Plan(plans.Plan):
    def parts(self) -> tuple[bytes, Tensor, Tensor | None]:
        """The header and the two tables, from which ``join_plan`` makes the plan again."""
    def _with_rows(self, rows: int, /) -> Plan:
        """The plan for tensors of this many rows. The caller has checked that no more are used."""

class Block:
    """A piece of the heap, which is freed when this object is collected."""

    @property
    def address(self) -> int: ...
    def to_dlpack(self, size: int, device_index: int, owner: object, /) -> Any: ...

_Guard = Callable[[], str | None] | None

class Communicator:
    """The native engine. ``engines.interface.Engine`` documents its methods."""

    def __init__(
        self,
        rank: int,
        ranks: int,
        all_gather: Callable[[bytes], Sequence[bytes]],
        poll: Callable[[], None] | None,
        settings: dict[str, Any],
        frameworks: Any,
        /,
    ) -> None: ...
    @property
    def device_index(self) -> int: ...
    def dispatch(
        self, x: Rows, topk_idx: Tensor, topk_weights: Tensor, options: DispatchOptions
    ) -> Dispatched: ...
    def dispatch_send(
        self,
        x: Rows,
        topk_idx: Tensor,
        topk_weights: Tensor,
        options: DispatchOptions,
        copy: bool,
        guard: _Guard,
    ) -> int: ...
    def dispatch_reserve(self, ticket: int, /) -> Dispatched: ...
    def dispatch_receive(self, ticket: int, /) -> Dispatched: ...
    def combine(self, x: Tensor, plan: Plan, options: CombineOptions) -> Tensor: ...
    def combine_send(
        self, x: Tensor, plan: Plan, options: CombineOptions, guard: _Guard
    ) -> int: ...
    def combine_receive(self, ticket: int, keep_input: bool, /) -> Tensor: ...
    def combine_release(self, ticket: int, /) -> None: ...
    def experts(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        mlps: Mlps,
        options: LayerOptions,
        /,
    ) -> tuple[Plan, Tensor, Tensor] | None:
        """With ``options.keep``, gives the plan, the rows, and their gates and ups."""

    def experts_backward(
        self,
        gradient: Tensor,
        plan: Plan,
        rows: Tensor | None,
        gate_and_up: Tensor,
        mlps: Mlps,
        gradients: LayerGradients,
    ) -> None: ...
    def refuse(self, operation: str, reason: str, host_waits: bool, /) -> NoReturn: ...
    def refuse_combine_send(self, reason: str, /) -> NoReturn: ...
    def abandon(self, operation: str, reason: str, /) -> NoReturn: ...
    def count_routing(self, topk_idx: Tensor, outputs: RoutingTables, block: int) -> None: ...
    def describe_plan(
        self, plan: Plan, counts: Tensor, outputs: PlanTables, tokens_per_rank: int, alignment: int
    ) -> None: ...
    def keep_own_slots(
        self, plan: Plan, values: Tensor, topk_idx: Tensor | None, out: Tensor
    ) -> None: ...
    def list_routes(
        self, routing: DenseRouting, num_experts: int, ids: Tensor, weights: Tensor | None
    ) -> None: ...
    def spread_routes(self, topk_idx: Tensor, values: Tensor, out: Tensor) -> None: ...
    def map_arrivals(
        self, plan: Plan, counts: Tensor, padded_counts: Tensor, arrivals: Tensor, local_map: Tensor
    ) -> None: ...
    def gather_slots(
        self,
        plan: Plan,
        x: Tensor,
        tokens: Tensor,
        slot_rows: Tensor,
        fillers: Tensor,
        out: Tensor,
        tokens_per_rank: int,
    ) -> None: ...
    def copy_rows(self, plan: Plan, x: Tensor, out: Tensor) -> None: ...
    def to_int8(self, x: Tensor, counts: Tensor, scales: Tensor, out: Tensor) -> None: ...
    def weigh_rows(
        self,
        plan: Plan,
        counts: Tensor,
        x: Tensor,
        weights: Tensor,
        others: Tensor | None,
        dots: Tensor | None,
    ) -> None: ...
    def zero_unused_rows(
        self, plan: Plan, counts: Tensor, x: Tensor, swizzled: bool = False
    ) -> None: ...
    def join_plan(self, head: bytes, sent: Tensor, received: Tensor, /) -> Plan | None: ...
    def allocate(self, size: int, exposed: bool, /) -> Block | None: ...
    def in_heap(self, address: int, /) -> bool: ...
    def set_placement(self, table: list[int] | None, width: int, partial: bool) -> None: ...
    def expert_load(self, reset: bool, /) -> list[int]: ...
    def link_bytes(self) -> tuple[list[int], list[int]]: ...
    def info(self) -> dict[str, Any]: ...
    def node_of(self, rank: int, /) -> int: ...
    def path(self, rank: int, /) -> dict[str, Any]: ...
    def network(self) -> dict[str, Any] | None: ...
    def lost(self) -> list[int]: ...
    def mask(self, rank: int, /) -> None: ...
    def unmask(self, ranks: list[int], /) -> None: ...
    def masked_ranks(self, out: Tensor) -> None: ...
    def check(self, held: list[int], /) -> None: ...
    def recover(self, at: int, /) -> int: ...
    def sleep(self, held: list[int], /) -> None: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...
    def close_if_idle(self) -> None: ...
