"""The files of a ``torch.distributed.checkpoint`` folder: replacing them, and finding damage."""

from __future__ import annotations

import os
import pickle
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.storage import WriteResult

from ferry_ep.errors import UsageError


class ReplacingWriter(FileSystemWriter):
    """Keeps a folder's earlier checkpoint until the new one is whole.

    torch's writer reuses the data files' names. If a save then stopped halfway, the earlier index
    would load some ranks' new weights with the others' old ones. Only rank 0 plans and finishes.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder)
        self._folder, self._tag, self._finishing = Path(folder), secrets.token_hex(8), False

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        def tagged(names: Any) -> Any:
            return replace(names, prefix=f"{names.prefix}{self._tag}_")

        planned = super().prepare_global_plan(plans)
        return [replace(plan, storage_data=tagged(plan.storage_data)) for plan in planned]

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        written = {each.storage_data.relative_path for of_rank in results for each in of_rank}
        present = {path.name for path in self._folder.glob("__*.distcp")}
        if absent := written - present:
            raise UsageError(
                f"the checkpoint is incomplete: rank 0 does not find {min(absent)} in its folder. "
                "Give every rank the same one, on a file system that they share"
            )
        self._finishing = True
        super().finish(metadata, results)
        for name in present - written:
            (self._folder / name).unlink()

    def discard(self) -> None:
        """After a failure, give back the disk space, unless the index may name the new files."""
        for path in () if self._finishing else self._folder.glob(f"__*_{self._tag}_*.distcp"):
            path.unlink()


def checked_index(folder: str | os.PathLike[str]) -> Metadata:
    """Read the folder's index, and refuse a copy that is incomplete before anything is loaded."""
    incomplete = f"load_checkpoint: {folder} holds no complete checkpoint"
    if not Path(folder, ".metadata").is_file():
        raise UsageError(f"{incomplete}: no .metadata")
    try:
        index = FileSystemReader(folder).read_metadata()
    except (pickle.UnpicklingError, EOFError) as error:
        raise UsageError(f"{incomplete}: .metadata is damaged: {error}") from error
    ends: dict[str, int] = {}
    for each in index.storage_data.values():
        ends[each.relative_path] = max(ends.get(each.relative_path, 0), each.offset + each.length)
    for name, end in ends.items():
        if not (path := Path(folder, name)).is_file():
            raise UsageError(f"{incomplete}: no {name}")
        if (size := path.stat().st_size) < end:
            raise UsageError(f"{incomplete}: {name} has {size} of its {end} bytes")
    return index
