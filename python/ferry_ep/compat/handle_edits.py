"""Finds the edits to a handle that DeepEP's kernels would follow, and that Ferry's plan cannot."""

from __future__ import annotations

from typing import Any, NoReturn

from ferry_ep.errors import UsageError
from ferry_ep.frameworks.streams import GpuFramework
from ferry_ep.results import Tensor


def refuse_edit(name: str, how: str) -> NoReturn:
    raise UsageError(
        f"{name} {how}, but Ferry follows the routing of the handle's dispatch. Dispatch again to "
        "change that"
    )


def require_copy(
    framework: GpuFramework, name: str, given: Any, own: Tensor, may_be_cut: bool = False
) -> None:
    """Raise unless ``given`` has the values of ``own``, or of its first rows if it ``may_be_cut``.

    The host waits for the comparison, unless both are the same memory.
    """
    if not isinstance(given, framework.tensor_type):
        refuse_edit(name, f"has been replaced with a {type(given).__name__}")
    new, old = framework.describe(given), framework.describe(own)
    if may_be_cut and new.shape and new.shape[0] < old.shape[0]:
        own, old = own[: new.shape[0]], old._replace(shape=(new.shape[0], *old.shape[1:]))
    if (new.shape, new.dtype, new.device_index) != (old.shape, old.dtype, old.device_index):
        refuse_edit(name, "has been replaced with a tensor of another shape, dtype or device")
    if 0 in new.shape or (new.address, new.strides) == (old.address, old.strides):
        return
    if framework.device_index >= 0 and framework.capturing():
        refuse_edit(name, "has been replaced with a tensor that a CUDA graph cannot compare")
    if not bool((own == given).all()):
        refuse_edit(name, "has been replaced with other values")


class SharedTensor:
    """A dispatch's input that its handle shows too."""

    __slots__ = ("_framework", "_state", "tensor")

    def __init__(self, framework: GpuFramework, tensor: Tensor, in_graph: bool) -> None:
        """A graph's input is meant to be overwritten, since each replay routes again."""
        self._framework, self.tensor = framework, tensor
        self._state = None if in_graph else framework.edit_state(tensor)

    def require_unedited(self, name: str, given: Any) -> None:
        if self._state is not None and self._framework.edit_state(self.tensor) != self._state:
            refuse_edit(name, "has been changed in place")
        if given is not self.tensor:
            require_copy(self._framework, name, given, self.tensor)
