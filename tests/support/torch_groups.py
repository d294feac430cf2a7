"""Unusual torch process groups. torch is reached through the rank, so `threads` can import this."""

import contextlib
import datetime

_GROUPS = []


def unregistered(me, device="cpu"):
    """A group of the test's ranks that torch.distributed knows nothing of, as vLLM makes them."""
    dist = me.torch.distributed
    store = dist.PrefixStore(f"unregistered-{me.seed()}", me.group)
    # In torch 2.4 the constructor takes options.
    options = [dist.ProcessGroup.Options("gloo")] if hasattr(dist.ProcessGroup, "Options") else []
    group = dist.ProcessGroup(store, me.rank, me.size, *options)
    timeout = datetime.timedelta(seconds=me.timeout)
    with me.environment("GLOO_SOCKET_IFNAME", me.interface):
        backend = dist.ProcessGroupGloo(store, me.rank, me.size, timeout)
    group._register_backend(me.torch.device(device), dist.ProcessGroup.BackendType.GLOO, backend)
    # Freeing it joins gloo's threads under the GIL, which they need to free their last tensors.
    _GROUPS.append(group)
    return group


@contextlib.contextmanager
def default_group_of_one(me, backend="gloo"):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 - it registers "fake"

    dist = me.torch.distributed
    with me.environment("GLOO_SOCKET_IFNAME", me.interface):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
