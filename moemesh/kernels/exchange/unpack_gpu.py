"""Unpacking as a Mosaic GPU kernel. A block takes one row, and copies its hidden state only if this device needs it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.exchange.words import bits_type, from_bits, plane_starts, row_size, slots_of_peer
from moemesh.kernels.hopper import LANES

MOST_SCALARS = 32  # in a row of an array that is copied number by number
LOAD_BYTES = 16  # the most that a lane loads at once


def takes(words: Array, packed: Sequence[Array]) -> bool:
    is_vector = [like.dtype.itemsize == words.dtype.itemsize and row_size(like) % LANES == 0 for like in packed]
    return _is_narrow(packed[0]) and all(_is_narrow(like) or fits for like, fits in zip(packed, is_vector, strict=True))


def unpack_own(
    words: Array, packed: Sequence[Array], device: Array, devices: int, slots_per_device: int, version: str
) -> list[Array]:
    slot_starts, *other_starts = plane_starts(words, packed)

    def read_number(row_ref: Any, starts: range, column: int) -> Array:
        planes = [row_ref[start + column].astype(jnp.int32) for start in starts]
        shifted = [plane << 8 * words.dtype.itemsize * index for index, plane in enumerate(planes)]
        return functools.reduce(jnp.bitwise_or, shifted)

    def copy_vector(row_ref: Any, start: int, result_ref: Any) -> None:
        (width,) = result_ref.shape
        # A load must be aligned to its size, in every row.
        together = math.gcd(LOAD_BYTES // words.dtype.itemsize, width // LANES, start, words.shape[1])
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=together)
        result_ref[...] = plgpu.load(row_ref.at[pl.ds(start, width)], layout=layout, optimized=False)

    def unpack_row(row: Array, words_ref: Any, device_ref: Any, slots_ref: Any, *result_refs: Any) -> None:
        row_ref = words_ref.at[row]
        own_index = lax.rem(device_ref[0], devices)
        # All loads come before the first store, which the compiler could not move them past.
        numbers = [read_number(row_ref, slot_starts, rank) for rank in range(row_size(packed[0]))]
        slots = [slots_of_peer(number - 1, own_index, slots_per_device) for number in numbers]

        @pl.when(functools.reduce(jnp.maximum, slots) >= 0)
        def copy_payloads() -> None:
            for like, starts, result_ref in zip(packed[1:], other_starts, result_refs, strict=True):
                if _is_narrow(like):
                    values = [read_number(row_ref, starts, column) for column in range(row_size(like))]
                    for column, value in enumerate(values):
                        result_ref[row, column] = value.astype(result_ref.dtype)
                else:
                    copy_vector(row_ref, starts[0], result_ref.at[row])

        for rank, slot in enumerate(slots):
            slots_ref[row, rank] = slot

    results = [jax.ShapeDtypeStruct((len(words), row_size(packed[0])), jnp.int32)]
    results += [jax.ShapeDtypeStruct((len(words), row_size(like)), bits_type(like)) for like in packed[1:]]
    bits = mosaic.launch(unpack_row, results, blocks=len(words), version=version)(words, device.reshape(1))
    return list(map(from_bits, bits, packed))


def _is_narrow(array: Array) -> bool:
    return row_size(array) <= MOST_SCALARS and array.dtype.itemsize <= 4
