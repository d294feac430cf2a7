"""What all of DeepEP's buffers have in common: a communicator, and the order of calls on streams.

The buffers call the communicator's engine directly. They record no gradient and are never compiled,
so they need nothing of what the native calls do on the way there.
"""

from __future__ import annotations

import functools
import numbers
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from ferry_ep.communicator import Communicator
from ferry_ep.compat.config import Declared, window_settings
from ferry_ep.compat.events import EventHandle, EventOverlap
from ferry_ep.compat.handle_tables import TableSource
from ferry_ep.compat.refusals import require
from ferry_ep.compat.runtime import Runtime
from ferry_ep.errors import Error, UsageError
from ferry_ep.frameworks import paddle_gpu
from ferry_ep.frameworks.compiler import outside_graph
from ferry_ep.frameworks.streams import Event, Stream
from ferry_ep.groups import Group, as_group, is_paddle_group
from ferry_ep.options import DispatchOptions
from ferry_ep.results import Tensor

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_HEAP_BYTES = 512 << 20
_SIZE_THE_WINDOW = frozenset(("window_bytes", "small_batch", "max_in_flight"))
_HAVE_A_VARIABLE = frozenset(("heap_bytes", "window_bytes", "timeout"))
"""Those of the adapters' default settings for which the engine reads a ``FERRY_`` variable."""


def default_device(group: object) -> str:
    if chosen := os.environ.get("FERRY_DEVICE"):
        return chosen
    if is_paddle_group(group):
        return "cpu" if paddle_gpu() is None else "cuda"
    import torch

    # Where there is a GPU but this build cannot use it, "cuda" gives the error that says so.
    return "cuda" if torch.cuda.is_available() else "cpu"


def _without_variables(defaults: dict[str, Any]) -> dict[str, Any]:
    """Leaves out each setting whose variable is set, so that the engine reads the variable."""
    return {
        name: value
        for name, value in defaults.items()
        if name not in _HAVE_A_VARIABLE or not os.environ.get(f"FERRY_{name.upper()}")
    }


def _most_declared(members: Group, declared: Declared) -> Declared:
    """Collective. DeepEP lets the ranks' sizes differ, but their windows must be equal."""
    offered: Any = declared.decode_bytes
    own = int(min(offered, 2**62)) if isinstance(offered, numbers.Real) and offered > 0 else 0  # type: ignore[operator,call-overload]
    if getattr(members, "fake", False):
        return Declared(own, declared.prefills)
    everyone = members.all_gather(own.to_bytes(8, "little") + bytes([bool(declared.prefills)]))
    return Declared(
        max(int.from_bytes(theirs[:8], "little") for theirs in everyone),
        any(theirs[8] for theirs in everyone),
    )


def _without_gradients(
    method: Callable[..., T], args: tuple[Any, ...], keywords: dict[str, Any]
) -> T:
    framework = args[0]._framework
    if not framework.records_gradients():
        return method(*args, **keywords)
    framework.record_gradients(False)
    try:
        return method(*args, **keywords)
    finally:
        framework.record_gradients(True)


def opaque(method: Method) -> Method:
    """Hides a method from autograd and from the compiler, as DeepEP's native calls are hidden.

    Its object needs the attribute ``_framework``.
    """

    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules and not args[0]._framework.records_gradients():
            return method(*args, **keywords)
        return outside_graph(_without_gradients, method, args, keywords)

    return cast(Method, call)


class Adapter:
    explicitly_destroy: bool
    _overlap: type[EventOverlap] = EventOverlap
    _stream_is_public = False
    """Whether the caller may have put work of its own on the communication stream."""

    def __init__(
        self,
        group: Any,
        device: Any,
        declared: Declared,
        settings: dict[str, Any],
        options: dict[str, Any] | None,
    ) -> None:
        """``settings`` are the adapter's own defaults.

        A variable wins over those, and ``options``, which the caller chose, win over both.
        """
        members, options = as_group(group), options or {}
        device = default_device(group) if device is None else device
        self._heap_is_asked_for = "heap_bytes" in options
        declared = _most_declared(members, declared)
        defaults: dict[str, Any] = {"heap_bytes": _HEAP_BYTES} | settings
        if _SIZE_THE_WINDOW.isdisjoint(options) and not os.environ.get("FERRY_WINDOW_BYTES"):
            with suppress(UsageError):  # For a bad variable, the communicator raises on every rank.
                masks = bool((settings | options).get("masks"))
                defaults |= window_settings(members.size, declared, masks)
        if not self._heap_is_asked_for and not os.environ.get("FERRY_HEAP_BYTES"):
            # Decode needs no heap, so a buffer that may decode takes one only as it needs it.
            defaults["lazy_heap"] = declared.decode_bytes > 0 or not declared.prefills
        if is_paddle_group(group) and str(device).startswith("cuda"):
            defaults["heap_bytes"] = 0  # Its callers expect Paddle to own their tensors' memory.
        settings = _without_variables(defaults) | options
        # The number of experts here is a placeholder, because each call gives its own.
        ep = Runtime(members, members.size, device, **settings)
        ep.owner = weakref.ref(self)
        self.runtime: Communicator | None = ep
        self._rank, self._size = ep.rank, ep.world_size
        self._framework = framework = ep.frameworks.stream_owner
        self._bool, self._int32, self._float32 = map(framework.dtype, ("bool", "int32", "float32"))
        self._table_source = TableSource(self, ep)
        self._stream = None if framework.device_index < 0 else framework.side_stream
        self._last_stream: Stream | None = None
        """Where the last call of ``_in_order`` ran. ``_last_event`` marks its end."""
        self._last_event: Event | None = None
        self._reused_event: Event | None = None

    @property
    def _ep(self) -> Communicator:
        if self.runtime is None:
            raise UsageError("the buffer has been destroyed")
        return self.runtime

    def get_comm_stream(self) -> Stream | None:
        """Gives ``None`` on the CPU."""
        if not self._stream_is_public:
            self._stream_is_public = True
            self._follow_last_call(self._stream)
        return self._stream

    def sleep(self) -> None:
        """Collective. Ferry's own: free the buffer's memory, as ``Communicator.sleep`` does."""
        self._ep.sleep()

    def wake(self) -> None:
        """Collective. Take the memory again. Handles and captured graphs work as before."""
        self._ep.wake()

    def _close(self) -> None:
        require(self.explicitly_destroy, "destroy: the buffer was not made with explicitly_destroy")
        if (ep := self.runtime) is None:
            return
        try:
            with suppress(Error):  # As in a forked child. Reading such a table will raise.
                self._table_source.fill_deferred()
        finally:
            self.runtime = None
            ep.close()

    def _may_use_heap(self, x: object) -> bool:
        """Whether a call's output may lie in the heap.

        Trainers free rows by resizing their storage, which a heap tensor does not allow. They do so
        to the tensors that autograd sees, and a quantised pair is not among those.
        """
        return self._heap_is_asked_for or isinstance(x, (tuple, list))

    def _own_experts(self, num_experts: int) -> range:
        each = -(-num_experts // self._size)
        return range(num_experts)[self._rank * each :][:each]

    def _require_vector(self, tensor: Tensor | None, name: str, dtype: str, length: int) -> None:
        framework = self._framework
        if tensor is not None and not (
            list(tensor.shape) == [length]
            and tensor.dtype == framework.dtype(dtype)
            and framework.describe(tensor).device_index == framework.device_index
        ):
            raise UsageError(f"{name} must be {dtype} [{length}], on the buffer's device")

    def _follow_last_call(self, stream: Stream) -> None:
        if self._last_stream is not stream and self._last_event is not None:
            stream.wait_event(self._last_event)

    def _in_order(
        self,
        call: Callable[..., T],
        args: tuple[Any, ...],
        after: EventHandle | None = None,
        asynchronous: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[T, EventOverlap]:
        """Run ``call(*args)`` in the order that DeepEP's communication stream would give it.

        That is after this buffer's earlier calls, and after the event ``after`` or else the current
        stream's work. Gives the result, and the event to return.
        """
        framework, comm = self._framework, self._stream
        if comm is None:
            framework.follow(args)
            result, done = call(*args), None
        elif framework.capturing():
            # Stay on this stream. A graph reuses no memory that a second stream has used, so the
            # memory of all layers would add up.
            if after is not None:
                after.current_stream_wait()
            result = call(*args)
            done = cast(Stream, framework.current_stream()).record_event() if asynchronous else None
        elif asynchronous or after or allocate_on_comm_stream or self._stream_is_public:
            self._follow_last_call(comm)
            # After a synchronous call, whatever reuses an input's memory has waited for the call.
            # So only an asynchronous one needs its inputs recorded on the communication stream.
            inputs = args if asynchronous else ()
            result, done = framework.run_on(comm, call, args, inputs, after and after.event)
            self._last_stream, self._last_event = comm, done
            framework.share_all(result)
            if not asynchronous:
                framework.follow_event(done)
        else:
            # The two streams would wait for each other, so the call can stay on this one.
            current: Stream = framework.current_stream()
            self._follow_last_call(current)
            result, done = call(*args), None
            self._last_event = self._reused_event = current.record_event(self._reused_event)
            self._last_stream = current
        if asynchronous:
            return result, self._overlap(EventHandle.around(done, framework.current_stream))
        return result, self._overlap()

    def _barrier(self, ep: Communicator) -> None:
        """A barrier on the current stream: a dispatch waits for every rank's header."""
        nothing = self._framework.empty((0, 1), self._int32)
        ep.engine.dispatch(nothing, nothing, None, DispatchOptions(capacity=0))
