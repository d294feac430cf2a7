"""torch's fake process group, which stands for a job of any size."""

import contextlib


@contextlib.contextmanager
def fake_group(me, size=256, rank=3):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist = me.torch.distributed
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
