"""Runs clang-tidy on the files that standard input names, each followed by a NUL.

Usage: tidy.py CONFIGURED_BUILD_FOLDER JOBS [CLANG_TIDY_ARGUMENT...]

Files that the build compiles as one unit are checked as one, which parses their headers once. They
are pasted together, since the analyzer and several checks pass over an included file.
"""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# A change of macros makes readability-duplicate-include forget the includes that it has seen.
SEAM = ["#define FERRY_SEAM", "#undef FERRY_SEAM"]


@dataclass(frozen=True)
class Unit:
    """One of CMake's unity files."""

    path: Path
    sources: list[Path]
    flags: list[str]


def units(build: Path) -> list[Unit]:
    found = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"])
        if path.parent.name == "Unity":
            names = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
            words = shlex.split(entry["command"])
            sources = [Path(name).resolve() for name in names]
            found.append(Unit(path, sources, words[1 : words.index("-o")]))
    return found


def tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = ["clang-tidy", "--quiet", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check_unit(unit: Unit, options: list[str]) -> subprocess.CompletedProcess[str]:
    lines, origins = [], []
    for source in unit.sources:
        own = source.read_text("utf-8").split("\n") + SEAM
        lines += own
        origins += [f"{source}:{number}" for number in range(1, len(own) + 1)]
    pasted, config = (unit.path.with_suffix(end) for end in (unit.sources[0].suffix, ".yaml"))
    pasted = pasted.with_stem(f"pasted_{pasted.stem}")
    pasted.write_text("\n".join(lines) + "\n", "utf-8")
    settings = tidy("--dump-config", unit.sources[0], "--")
    if settings.returncode:
        return settings
    config.write_text(settings.stdout)

    folders = dict.fromkeys(f"-iquote{source.parent}" for source in unit.sources)
    done = tidy(f"--config-file={config}", *options, pasted, "--", *unit.flags, *folders)
    place = rf"{re.escape(str(pasted))}:(\d+)"
    done.stdout = re.sub(place, lambda found: origins[int(found[1]) - 1], done.stdout)
    return done


def main() -> int:
    build, jobs, options = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    files = {Path(name).resolve() for name in sys.stdin.read().split("\0") if name}
    shared = [unit for unit in units(build) if files.intersection(unit.sources)]
    alone = sorted(files.difference(*(unit.sources for unit in shared)))
    failed = False
    with ThreadPoolExecutor(jobs) as pool:
        runs = [pool.submit(check_unit, unit, options) for unit in shared]
        runs += [pool.submit(tidy, "-p", build, *options, file) for file in alone]
        try:
            for run in runs:
                done = run.result()
                print(done.stdout, end="", flush=True)
                failed |= done.returncode != 0
        finally:
            pool.shutdown(cancel_futures=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
