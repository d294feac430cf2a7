"""Test data. A row is a hash of whose it is, so a stale or misplaced one cannot pass."""

import functools

import ml_dtypes
import numpy as np

FLOATS = ("bfloat16", "float16", "float32")
_BITS = 0xFFFFFFFF


def _scramble(v):
    """Of 32 bits, in a Python integer or an array of uint32."""
    v = (v ^ (v >> 15)) * 0x2C1B3C6D & _BITS
    v = (v ^ (v >> 12)) * 0x297A2D39 & _BITS
    return v ^ (v >> 15)


def keys(*parts):
    """One hash for each element of these integers and arrays, broadcast together."""
    key = 1
    for part in parts:
        # Leading integers stay out of NumPy, which is slow on single values.
        if not isinstance(part, int):
            part = np.array(part, np.int64, ndmin=1).astype(np.uint32)
        key = _scramble(key + (part & _BITS) & _BITS)
    return np.array(key, np.uint32, ndmin=1)


@functools.lru_cache(maxsize=16)
def _column_keys(columns):
    return keys(np.arange(columns))


def _edge_values(dtype):
    info = ml_dtypes.finfo(dtype)
    tiny, eps = float(info.smallest_normal), float(info.eps)
    finite = [0, tiny * eps, tiny * (1 - eps), tiny, eps / 2, 1, 1 + eps, 3, float(info.max)]
    values = np.array(2 * finite + [np.inf, np.nan]).astype(dtype)
    bits = values.view(f"u{dtype.itemsize}")
    bits[-1] |= 5  # A NaN with a payload.
    return np.concatenate([bits, bits | (1 << (8 * dtype.itemsize - 1))]).view(dtype)


def rows(key, hidden, dtype, values="normal"):
    """A row for each key.

    Floats are `"normal"` (both signs, eight binades, so the order of a sum shows), `"tiny"` (around
    the smallest normal number) or `"edges"`. Other types get arbitrary bytes.
    """
    dtype = np.dtype(dtype)
    is_float = dtype.name in FLOATS
    columns = hidden if is_float else hidden * dtype.itemsize
    bits = (key[:, None] ^ _column_keys(columns)) * np.uint32(0x9E3779B1)
    bits ^= bits >> np.uint32(16)
    if not is_float:
        return (bits.astype(np.uint8) & (1 if dtype == np.bool_ else 255)).view(dtype)
    if values == "edges":
        edges = _edge_values(dtype)
        return edges[bits % len(edges)]
    floats = ((bits & np.uint32(0x83FFFFFF)) + np.uint32(123 << 23)).view(np.float32)
    if values == "tiny":
        floats *= np.float32(ml_dtypes.finfo(dtype).smallest_normal) / 8
    return floats.astype(dtype)


def routing(rng, kind, tokens, topk, experts):
    """Expert ids `[tokens, topk]`."""
    shape = (tokens, topk)
    if kind == "distinct":
        return np.argsort(rng.random((tokens, experts)), axis=1)[:, :topk]
    if kind == "skewed":
        return np.minimum(rng.zipf(1.5, shape), experts) - 1
    if kind in ("first", "last", "unused"):
        return np.full(shape, {"first": 0, "last": experts - 1, "unused": -1}[kind])
    assert kind == "any", kind
    # Repeated ids, unused slots, and now and then a token that goes nowhere.
    ids = rng.integers(0, experts, shape)
    ids[(rng.random(shape) < 0.15) | (rng.random((tokens, 1)) < 0.05)] = -1
    return ids


def put_as(me, array, view):
    """The 2-D `array` on the device, as a view of this kind into a larger tensor."""
    if view == "contiguous":
        return me.put(array)
    if view == "transposed":
        return me.put(array.T).T
    height, width = array.shape
    shape, index = {
        "offset": ((height, width + 3), np.s_[:, 1 : width + 1]),
        "padded": ((height, width + 16), np.s_[:, :width]),
        "alternate rows": ((2 * height, width), np.s_[1::2]),
        "alternate columns": ((height, 2 * width), np.s_[:, ::2]),
    }[view]
    base = np.full((shape[0], shape[1] * array.itemsize), 0x5A, np.uint8).view(array.dtype)
    base[index] = array
    return me.put(base)[index]


def assert_same(got, want, what, where=None):
    """Compare type, shape and every bit. `where` masks the leading dimensions."""
    assert got.dtype == want.dtype, f"{what} is {got.dtype}, not {want.dtype}"
    assert got.shape == want.shape, f"{what} has shape {got.shape}, not {want.shape}"
    raw = f"u{got.itemsize}" if got.itemsize <= 8 else f"V{got.itemsize}"
    wrong = got.view(raw) != want.view(raw)
    if where is not None:
        wrong[~where] = False
    if wrong.any():
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{what} {got.shape} differs in {len(places)} elements, at leading indices "
            f"{np.unique(places[:, 0])[:20].tolist()}. At {first} it is {got[first]} "
            f"(bits {got.view(raw)[first]}), not {want[first]} (bits {want.view(raw)[first]})"
        )


def every_bf16():
    """Rows that put every bf16 value through the quantiser, in three kinds of company."""
    ascending = np.arange(1 << 16, dtype=np.uint16)
    shuffled = np.random.default_rng(0).permutation(ascending)
    # Beside 448 the multiplier is 1, so these meet every tie and subnormal of FP8.
    pinned = np.resize(ascending[(ascending & 0x7FFF) <= 0x43E0], (512, 128))
    pinned[:, 0] = 0x43E0
    groups = np.concatenate([ascending, shuffled, pinned.ravel(), np.zeros(2048, np.uint16)])
    return groups.reshape(-1, 2048).view("bfloat16")
