"""``FERRY_DEEP_EP=1`` gives the import name ``deep_ep`` to Ferry, whatever else is installed.

Python's start makes the selection, because an engine's spawned workers import ``deep_ep`` before
they load plug-ins. A plug-in makes it where no ``.pth`` file is read, or the variable comes later.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

from ferry_ep_hooks import VARIABLE, for_sglang, for_vllm

# A copy of the drop-in's packages, in a folder that is not on the path.
_DROPIN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "ferry_ep_dropin")
_NAMES = ("deep_ep", "deep_ep_cpp", "hybrid_ep_cpp")


class _DropinFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        if name not in _NAMES:
            return None
        if spec := PathFinder.find_spec(name, [_DROPIN]):
            return spec
        # Returning nothing would let another DeepEP answer.
        raise ImportError(f"{VARIABLE} is 1, but {_DROPIN} lacks {name}. Install ferry-ep again")


def _imported_too_early() -> list[str]:
    """The modules that have settled which DeepEP they use, or that there is none."""
    settled = list(for_sglang.SETTLED_AT_IMPORT)
    if not getattr(sys.modules.get("deep_ep"), "__version__", "").endswith("+ferry"):
        settled += _NAMES
    return [name for name in settled if name in sys.modules]


def select() -> None:
    """Hand ``deep_ep`` and the engines' hooks to Ferry, if the variable asks for that."""
    value = os.environ.get(VARIABLE, "")
    if value in ("", "0") or _DropinFinder in sys.meta_path:
        return
    if value != "1":
        raise RuntimeError(f"{VARIABLE} is {value!r}, but must be 0 or 1")
    if early := _imported_too_early():
        raise RuntimeError(
            f"{VARIABLE} is 1, but {', '.join(early)} had been imported before Ferry could take "
            "DeepEP's place. Set the variable before Python starts. Where Python reads no .pth "
            "files, as after pip install --target, also import ferry_ep_hooks in sitecustomize.py"
        )
    sys.meta_path.insert(0, _DropinFinder)
    for_vllm.install()
    for_sglang.install()


def select_if_in_time() -> None:
    """Leaves the error to a plug-in's call, since engines skip a plug-in whose import fails."""
    if not _imported_too_early():
        select()


def select_or_exit() -> None:
    """SGLang logs a plug-in's ``Exception`` and goes on, which would be with another DeepEP."""
    try:
        select()
    except Exception as error:
        raise SystemExit(f"ferry-ep: {error}") from error
