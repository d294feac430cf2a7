"""Post-import hooks, which register Ferry with libraries that do not look for plug-ins themselves.

``ferry_ep_hooks.pth`` makes Python import this package whenever it starts, so the package imports
only ``os`` and ``sys``. It lies below ``ferry_ep``, and knows its plug-in only by an entry point's
name. Ferry itself is loaded once a program asks for that plug-in, or for ``deep_ep``.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

VARIABLE = "FERRY_DEEP_EP"
_TRANSFORMERS_PLUGIN = "ferry_ep.torch.plugin:FerryEP"

_waiting: "dict[str, Callable[[ModuleType], None]]" = {}


class _Finder:
    """Lets the other finders find each awaited module, and runs its hook after it has loaded."""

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

        def execute_and_run_hook(module: "ModuleType") -> None:
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == name:
                _waiting[name](module)

        spec.loader.exec_module = execute_and_run_hook
        found: ModuleSpec = spec
        return found


def when_imported(name: str, action: "Callable[[ModuleType], None]") -> None:
    """Call ``action`` with the module: now, or once something has imported it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting[name] = action


def _make_plugin(*args: "Any") -> "Any":
    import pkgutil

    return pkgutil.resolve_name(_TRANSFORMERS_PLUGIN)(*args)


def _register_plugin(module: "ModuleType") -> None:
    if registry := getattr(module, "EPImplementationInterface", None):
        registry.register("ferry", _make_plugin)


sys.meta_path.insert(0, _Finder)
when_imported("transformers.distributed.expert_parallel", _register_plugin)
if os.environ.get(VARIABLE) == "1":
    from ferry_ep_hooks.selection import select_if_in_time

    select_if_in_time()
