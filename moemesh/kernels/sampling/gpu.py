"""Top-k and top-p as one Mosaic GPU kernel, with a block to a row.

Gaps are not negative, so they have the order of the integers that their bits spell.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.threshold_gpu import STEP, Row

KEPT = 4  # gaps of each group in registers, which is nearly always enough for a filter that leaves 200 tokens
INFINITY = int(np.float32(np.inf).view(np.int32))


def widest_gap_on_gpu(gaps: Array, top_k: Array, tail: Array, version: str) -> Array:
    rows, vocab = gaps.shape
    padded = jnp.pad(gaps.view(jnp.int32), ((0, 0), (0, -vocab % STEP)), constant_values=INFINITY)

    def top_k_and_top_p(block: Array, gaps_ref: Any, top_k_ref: Any, tail_ref: Any, widest_ref: Any) -> None:
        count = top_k_ref[block].astype(jnp.float32)
        share = tail_ref[block]
        everything = jnp.int32(INFINITY)

        def search() -> Array:
            row = Row(gaps_ref.at[block], KEPT)

            def by_count() -> Array:
                return row.threshold(lambda _: 1.0, count, jnp.int32(0), everything)

            def by_mass() -> Array:
                (mass,) = row.weights_within([widest], _odds)
                return row.threshold(_odds, jnp.maximum((1 - share) * mass, 1.0), jnp.int32(0), widest)

            widest = lax.cond(count > 0, by_count, lambda: everything)
            return lax.cond(share > 0, by_mass, lambda: widest)

        widest_ref[block] = lax.cond((count > 0) | (share > 0), search, lambda: everything)

    kernel = mosaic.launch(top_k_and_top_p, jax.ShapeDtypeStruct((rows,), jnp.int32), blocks=rows, version=version)
    return kernel(padded, top_k, tail).view(jnp.float32)


def _odds(gaps: Array) -> Array:
    return jnp.exp(-lax.bitcast_convert_type(gaps, jnp.float32))
