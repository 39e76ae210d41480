"""Top-k and top-p as one Mosaic GPU kernel, with a block to a row.

Gaps are not negative, so they have the order of the integers that their bits spell. The kernel searches those.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.selection import KernelVersion
from moemesh.kernels.threshold_gpu import STEP, Row, count_once

KEPT = 4  # gaps of each group in registers, which is nearly always enough for a filter that leaves 200 tokens
INFINITY = int(np.float32(np.inf).view(np.int32))


def widest_gap(gaps: Array, top_k: Array, tail: Array, version: KernelVersion) -> Array:
    """See `api.widest_gap`."""
    rows, vocab = gaps.shape
    gap_bits = jnp.pad(gaps.view(jnp.int32), ((0, 0), (0, -vocab % STEP)), constant_values=INFINITY)

    def top_k_and_top_p(
        block: Array,
        gaps_ref: Ref,  # int32 [rows, vocab in whole steps]
        top_k_ref: Ref,  # [rows]
        tail_ref: Ref,  # [rows]
        widest_ref: Ref,  # out: int32 [rows]
    ) -> None:
        top_k = top_k_ref[block].astype(jnp.float32)
        tail = tail_ref[block]
        keep_all = jnp.int32(INFINITY)

        def search() -> Array:
            row = Row(gaps_ref.at[block], KEPT)

            def apply_top_k() -> Array:
                return row.threshold(count_once, top_k, jnp.int32(0), keep_all)

            after_top_k = lax.cond(top_k > 0, apply_top_k, lambda: keep_all)

            def apply_top_p() -> Array:
                (total_odds,) = row.weights_within([after_top_k], _odds)
                needed = jnp.maximum((1 - tail) * total_odds, 1.0)  # the likeliest token always stays
                return row.threshold(_odds, needed, jnp.int32(0), after_top_k)

            return lax.cond(tail > 0, apply_top_p, lambda: after_top_k)

        has_filter = (top_k > 0) | (tail > 0)
        widest_ref[block] = lax.cond(has_filter, search, lambda: keep_all)

    result = jax.ShapeDtypeStruct((rows,), jnp.int32)
    kernel = mosaic.launch(top_k_and_top_p, result, blocks=rows, version=version)
    return kernel(gap_bits, top_k, tail).view(jnp.float32)


def _odds(gap_bits: Array) -> Array:
    """Each token's probability over that of the likeliest."""
    return jnp.exp(-lax.bitcast_convert_type(gap_bits, jnp.float32))
