"""Tell other libraries of Ferry as they are imported, where they look for no plug-ins themselves.

Python imports this at start, by ``ferry_ep_hooks.pth``. So it imports nothing of weight, and Ferry
itself is loaded only by a program that asks for it.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_waiting: "dict[str, Callable[[ModuleType], None]]" = {}


class _Finder:
    """Finds no module of its own. It adds a step to the loading of those that are waited for."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not _Finder)
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: "ModuleType") -> None:
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == name:
                _waiting[name](module)

        spec.loader.exec_module = execute_and_tell
        found: ModuleSpec = spec
        return found


def when_imported(name: str, action: "Callable[[ModuleType], None]") -> None:
    """Call ``action`` with the module: now, or once something has imported it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting[name] = action


def _ferry(*args: "Any") -> "Any":
    from ferry_ep.torch.plugin import FerryEP

    return FerryEP(*args)


def _offer_ferry(module: "ModuleType") -> None:
    if registry := getattr(module, "EPImplementationInterface", None):
        registry.register("ferry", _ferry)


sys.meta_path.insert(0, _Finder)
when_imported("transformers.distributed.expert_parallel", _offer_ferry)
