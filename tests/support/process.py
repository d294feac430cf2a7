"""What belongs to a whole process: its variables, its standard error and what it holds."""

import contextlib
import gc
import io
import os
import tempfile


@contextlib.contextmanager
def variables(values):
    """Set these variables for a while, and unset those that are None."""

    def assign(values):
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)


@contextlib.contextmanager
def standard_error():
    """Gives a StringIO, which afterwards holds all that was written there, by native code too."""
    text, saved = io.StringIO(), os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield text
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            text.write(file.read())


def mapped_files(word):
    """The path of each of this process's mappings that has `word` in it."""
    with open("/proc/self/maps") as maps:
        return [line.split(maxsplit=5)[5].strip() for line in maps if word in line]


def held(me):
    """How many descriptors, threads and shared mappings this rank's process has. Collective."""
    gc.collect()
    me.synchronize()
    me.barrier()
    counts = None
    if me.rank == 0 or not me.shares_process:
        counts = {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}
        counts["shared mappings"] = len(mapped_files("memfd:") + mapped_files("/dev/shm/"))
    return me.gather(counts)[0 if me.shares_process else me.rank]
