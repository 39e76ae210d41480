"""Arrays of any types side by side in one buffer of words, so that one collective carries them all."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA


def pack(arrays: Sequence[Array]) -> Array:
    """From arrays [rows, ...] to [rows, words]. A word is as wide as the narrowest of their types.

    A wider type is cut into planes, the low bits first. XLA fuses those shifts with what comes before and after.
    """
    word = min((bits_type(array) for array in arrays), key=lambda dtype: dtype.itemsize)
    planes = []
    for array in arrays:
        bits = array.reshape(len(array), -1).view(bits_type(array))
        higher_bytes = range(word.itemsize, bits.dtype.itemsize, word.itemsize)
        planes.append(bits.astype(word))  # XLA would launch a kernel even for a shift by 0
        planes += [(bits >> 8 * byte).astype(word) for byte in higher_bytes]
    return jnp.concatenate(planes, axis=1)


def unpack(words: Array, packed: Sequence[Array]) -> list[Array]:
    """The inverse of `pack`, for any number of rows. Only the types and shapes of `packed` are read."""
    arrays = []
    for like, starts in zip(packed, plane_starts(words, packed), strict=True):
        bits, *higher = (words[:, start : start + row_size(like)].astype(bits_type(like)) for start in starts)
        for index, plane in enumerate(higher, start=1):
            bits |= plane << 8 * words.dtype.itemsize * index
        arrays.append(from_bits(bits, like))
    return arrays


def unpack_own(
    words: Array, packed: Sequence[Array], device: Array, devices: int, slots_per_device: int, *, version: str = XLA
) -> list[Array]:
    """`unpack` for one of a host's `devices`, which all have the same words. It is the `device`-th of the mesh.

    The first array holds slots, counted from 1 on the host. It comes out counted from 0 on the device, with -1 for
    the slots of others. In a row that is left with none, the other arrays may hold anything.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange import unpack_gpu as words_gpu

        if words_gpu.takes(words, packed):
            usage.record("plan", version)
            return words_gpu.unpack_own(words, packed, device, devices, slots_per_device, version)
    usage.record("plan", XLA)
    slots, *others = unpack(words, packed)
    return [slots_of_peer(slots - 1, device % devices, slots_per_device), *others]


def slots_of_peer(slots: Array, peer: Array, slots_per_peer: int) -> Array:
    """Counted from the peer's first, with -1 for those that it does not hold."""
    own = slots - peer * slots_per_peer
    return jnp.where((own >= 0) & (own < slots_per_peer), own, -1)


def plane_starts(words: Array, packed: Sequence[Array]) -> list[range]:
    """For each array, the column of the words at which each of its planes starts."""
    starts = []
    end = 0
    for like in packed:
        start = end
        end += row_size(like) * like.dtype.itemsize // words.dtype.itemsize
        starts.append(range(start, end, row_size(like)))
    return starts


def row_size(array: Array) -> int:
    return array.size // len(array)


def bits_type(array: Array) -> np.dtype:
    return jnp.dtype(f"uint{8 * array.dtype.itemsize}")


def from_bits(bits: Array, like: Array) -> Array:
    return bits.view(like.dtype).reshape(len(bits), *like.shape[1:])
