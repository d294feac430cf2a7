"""How much memory Ferry holds, by what the kernel and the driver say."""

import contextlib
import os


def _own_files():
    """The shared memory that this process has made, by inode."""
    files = {}
    for descriptor in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{descriptor}"
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(path).startswith("/memfd:ferry"):
                status = os.stat(path)
                files[status.st_ino] = status
    return files


def in_use(me):
    """All the bytes in use on a GPU, or the pages of this process's segments on the CPU."""
    if me.cuda:
        free, total = me.torch.cuda.mem_get_info()
        return total - free
    return sum(512 * status.st_blocks for status in _own_files().values())


def addressable():
    """The bytes of this process's own segments that it maps, as a GPU would have to hold them."""
    own, total = _own_files(), 0
    with open("/proc/self/maps") as maps:
        for span, _, _, _, inode, *name in map(str.split, maps):
            if name and name[0].startswith("/memfd:ferry") and int(inode) in own:
                first, end = (int(address, 16) for address in span.split("-"))
                total += end - first
    return total
