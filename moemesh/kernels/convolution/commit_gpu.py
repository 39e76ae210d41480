"""The commit of runs to histories, as one Mosaic GPU kernel. A block takes some channels of one run in one layer."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import LANES
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.runs import Runs
from moemesh.kernels.selection import KernelVersion

MOST_VECTORS = 40  # of `LANES` channels, in one block


def supports(histories: Array) -> bool:
    return math.prod(histories.shape[3:]) % LANES == 0


def commit_rows(histories: Array, log: Array, runs: Runs[Array], kept: Array, version: KernelVersion) -> Array:
    """See `api.commit_rows`."""
    layers, request_slots, rows = histories.shape[:3]
    vectors = math.prod(histories.shape[3:]) // LANES
    width = LANES * max(count for count in range(1, MOST_VECTORS + 1) if vectors % count == 0)
    grid = (len(runs.starts), layers, vectors * LANES // width)
    histories_ref = jax.new_ref(histories.reshape(layers, request_slots, rows, -1))

    def commit_rows(block: Array, run_refs: Runs[Ref], kept_ref: Ref, log_ref: Ref) -> None:
        run, layer, piece = mosaic.unravel(block, grid)
        channels = mosaic.window(piece * width, width)
        start = run_refs.starts[run]
        count = jnp.minimum(kept_ref[start], run_refs.lengths[run])

        @pl.when(count > 0)
        def shift() -> None:
            history_ref = histories_ref.at[layer, run_refs.request_slots[run]]
            earlier_tokens = run_refs.earlier_tokens[run]

            def keep_row(row: Array, _: None) -> None:
                exists = earlier_tokens + count + row >= rows
                values = history_ref[row + count, channels]
                history_ref[row, channels] = jnp.where(exists, values, jnp.zeros_like(values))

            def add_row(row: Array, _: None) -> None:
                history_ref[row, channels] = log_ref[layer, start + count - rows + row, channels]

            old_rows = jnp.maximum(rows - count, 0)
            lax.fori_loop(0, old_rows, keep_row, None)
            lax.fori_loop(old_rows, rows, add_row, None)

    kernel = mosaic.launch(commit_rows, [], blocks=math.prod(grid), version=version)
    kernel(runs, kept, log.reshape(*log.shape[:2], -1))
    return jax.freeze(histories_ref).reshape(histories.shape)
