"""Fails if a file of the native source includes one from a layer above its own.

Usage: scripts/layers.py SOURCE_FOLDER
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# For each folder, its parts from the top down. A part may include only itself and those on later
# lines. A part is a subfolder, or a header with its .cpp file.
ORDER = {
    "": ["api", "engine", "cpu cuda net", "core"],
    "engine": [
        "communicator",
        "ops",
        "trace",
        "launch",
        "gemm",
        "bootstrap",
        "proxy",
        "group",
        "kernels",
        "heap",
        "protocol",
    ],
    "engine/kernels": ["run", "dispatch combine local", "experts sync used_rows"],
    "net": ["open", "ucx", "probe"],
}
# These are compiled for every back end, so they see nothing below the engine but core/.
PORTABLE = ("engine/kernels/", "engine/protocol/")
NETWORK_DOOR = "engine/kernels/sync/net_handle.h"


def levels(path: str) -> Iterator[tuple[str, str, int | None]]:
    """For each ordered folder above the file: the folder, the file's part, and that part's line."""
    names = path.split(".")[0].split("/")
    for depth, part in enumerate(names):
        folder = "/".join(names[:depth])
        if folder in ORDER:
            lines = (i for i, line in enumerate(ORDER[folder]) if part in line.split())
            yield folder, part, next(lines, None)


def faults(path: str, text: str) -> Iterator[str]:
    own = list(levels(path))
    if any(line is None for _, _, line in own):
        yield "has no place in the ORDER of scripts/layers.py"
        return
    for included in re.findall(r'^#include "(?!ferry/)(.+)"', text, re.M):
        if path.startswith(PORTABLE) and not included.startswith(("engine/", "core/")):
            yield f"includes {included}, but must compile for every back end"
        for (folder, part, line), (other_folder, other, other_line) in zip(
            own, levels(included), strict=False
        ):
            if folder == other_folder and part != other and (other_line or 0) <= (line or 0):
                yield f"includes {included}, but {other} is not below {part}"
    if path.startswith("engine/kernels/") and path != NETWORK_DOOR and "proxy_memory" in text:
        yield f"touches the proxy's memory, which only {NETWORK_DOOR} may"


def main(root: Path) -> int:
    found = [
        f"{file}: {fault}"
        for file in sorted(root.rglob("*"))
        if file.suffix in (".h", ".cpp", ".cu", ".cuh")
        for fault in faults(file.relative_to(root).as_posix(), file.read_text("utf-8"))
    ]
    print(*found, sep="\n", end="\n" if found else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
