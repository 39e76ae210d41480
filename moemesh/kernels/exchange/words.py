"""Arrays of any types side by side in one buffer of words, so that one collective carries them all.

A word is an unsigned integer as wide as the narrowest of the types. An array of a wider type is cut into *planes*:
first the low bits of all its numbers, then the next bits, and so on.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array


def pack(arrays: Sequence[Array]) -> Array:
    """From arrays [rows, ...] to [rows, words]. XLA fuses the shifts with what comes before and after."""
    narrowest = min(arrays, key=lambda array: array.dtype.itemsize)
    word = bits_type(narrowest)
    planes = []
    for array in arrays:
        bits = array.reshape(len(array), -1).view(bits_type(array))
        planes.append(bits.astype(word))  # XLA would launch a kernel even for a shift by 0
        for byte in range(word.itemsize, bits.dtype.itemsize, word.itemsize):
            planes.append((bits >> (8 * byte)).astype(word))
    return jnp.concatenate(planes, axis=1)


def unpack(words: Array, packed: Sequence[Array]) -> list[Array]:
    """The inverse of `pack`, for any number of rows. Only the types and shapes of `packed` are read."""
    word_bits = 8 * words.dtype.itemsize
    arrays = []
    for like, starts in zip(packed, plane_starts(words, packed), strict=True):
        width = row_size(like)
        planes = [words[:, start : start + width].astype(bits_type(like)) for start in starts]
        bits = planes[0]
        for index in range(1, len(planes)):
            bits |= planes[index] << (word_bits * index)
        arrays.append(from_bits(bits, like))
    return arrays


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
    """How many numbers one row of the array has."""
    return array.size // len(array)


def bits_type(array: Array) -> np.dtype:
    """The unsigned integer that is as wide as the array's type."""
    return jnp.dtype(f"uint{8 * array.dtype.itemsize}")


def from_bits(bits: Array, like: Array) -> Array:
    """Gives integers [rows, row size] the type of `like`, and the shape of its rows."""
    return bits.view(like.dtype).reshape(len(bits), *like.shape[1:])
