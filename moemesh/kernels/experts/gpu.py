"""The routed experts as three Mosaic GPU kernels: the sort, gate and up with the activation, and down.

The sort copies each row to a place for each of its experts. An expert's rows start at a tile, so a tile has one
matrix. The rest of its last tile is never set, and what is computed from it is never read.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import LANES
from moemesh.kernels.matmul import gpu as matmul_gpu
from moemesh.kernels.matmul.gpu import Tiles
from moemesh.kernels.matmul.weights_gpu import storage_format
from moemesh.kernels.packed import Stack

COUNTED_IN_KERNEL = 1024  # pairs; beyond that, every block counting them all costs more than XLA's running sum


def takes(gate: Stack, up: Stack) -> bool:
    return storage_format(gate) == storage_format(up) and gate.shape[-1] % LANES == 0


def run_experts(
    x: Array,
    slots: Array,
    gate: Stack,
    up: Stack,
    down: Stack,
    activation: Callable[[Array, Array], Array],
    layer: Array | int,
    expected_pairs: int,
    version: str,
) -> tuple[Array, Array]:
    """Each pair's result, bfloat16 [places, width]; and the place of each of `slots` [rows, top_k], or -1."""
    slot_count = gate.shape[1]
    tile_rows = matmul_gpu.tile_rows(expected_pairs, slot_count)
    by_slot, places, tiles = sort_rows(x.astype(jnp.bfloat16), slots, slot_count, tile_rows, version)
    inner = matmul_gpu.by_tile(by_slot, [gate, up], layer, tiles, jnp.bfloat16, version, activation)
    return matmul_gpu.by_tile(inner, [down], layer, tiles, jnp.bfloat16, version), places


def sort_rows(x: Array, slots: Array, slot_count: int, tile_rows: int, version: str) -> tuple[Array, Array, Tiles]:
    """A block takes one row, and counts the rows of each slot with the slots spread over its lanes."""
    rows, top_k = slots.shape
    lanes = pl.cdiv(slot_count, LANES) * LANES
    tile_count = matmul_gpu.most_tiles(rows * min(top_k, slot_count), slot_count, tile_rows)

    def count_rows(row: Array, slots_ref: Any, running_ref: Any) -> tuple[Array, Array]:
        """For each slot: the rows before this one that have it, and all that do."""
        if running_ref is not None:
            before = mosaic.load_vector(running_ref.at[jnp.maximum(row - 1, 0)])
            return before * jnp.minimum(row, 1), mosaic.load_vector(running_ref.at[rows - 1])

        def add_row(other: Array, counts: tuple[Array, Array]) -> tuple[Array, Array]:
            has_slot = sum(
                jnp.where(mosaic.lane_indices(lanes) == slots_ref[other, rank], 1, 0) for rank in range(top_k)
            )
            return counts[0] + has_slot * (other < row).astype(jnp.int32), counts[1] + has_slot

        zeros = mosaic.across_lanes(jnp.zeros(lanes, jnp.int32))
        return lax.fori_loop(0, rows, add_row, (zeros, zeros), unroll=4 if rows % 4 == 0 else 1)

    def sort_by_expert(row: Array, x_ref: Any, slots_ref: Any, running_ref: Any, *results: Any) -> None:
        sorted_ref, places_ref, groups_ref, used_ref = results
        own_slots = [slots_ref[row, rank] for rank in range(top_k)]
        values = x_ref[row]
        before, counts = count_rows(row, slots_ref, running_ref)
        tiles = lax.div(counts + tile_rows - 1, tile_rows)  # of each slot
        lane = mosaic.lane_indices(lanes)

        def put(rank: int, slot: Array) -> None:
            place = jnp.sum(jnp.where(lane < slot, tiles * tile_rows, jnp.where(lane == slot, before, 0)))
            places_ref[row, rank] = jnp.where(slot < 0, -1, place)

            @pl.when(slot >= 0)
            def copy_row() -> None:
                sorted_ref[place] = values

                @pl.when(lax.rem(place, tile_rows) == 0)
                def name_tile() -> None:
                    groups_ref[lax.div(place, tile_rows)] = slot

        for rank, slot in enumerate(own_slots):
            put(rank, slot)

        @pl.when(row == rows - 1)
        def count_tiles() -> None:
            used_ref[0] = jnp.sum(tiles)

    running = None
    if slots.size > COUNTED_IN_KERNEL:
        has_slot = (slots[:, :, None] == jnp.arange(lanes)).any(1)  # [rows, lanes]
        running = jnp.cumsum(has_slot, axis=0, dtype=jnp.int32)
    results = [jax.ShapeDtypeStruct((tile_count * tile_rows, x.shape[1]), x.dtype)]
    results += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (slots.shape, (tile_count,), (1,))]
    by_slot, places, groups, used = mosaic.launch(sort_by_expert, results, blocks=rows, version=version)(
        x, slots, running
    )
    return by_slot, places, Tiles(groups, used)
