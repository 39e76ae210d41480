"""One step of FlashAttention's online softmax, inside a Mosaic GPU kernel."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import Ref
from moemesh.kernels.softmax import SoftmaxState


def add_keys(state: SoftmaxState, scores: Array, values_smem: Callable[[], Ref]) -> SoftmaxState:
    """Adds a tile of masked scores [queries, keys] to the state.

    `values_smem()` gives the keys' values [keys, value width]. It is called just where `wgmma` reads them.
    """
    max_score = jnp.maximum(state.max_score, scores.max(1))
    weights = jnp.exp(scores - mosaic.per_row(max_score, scores.shape))
    rescale = jnp.exp(state.max_score - max_score)

    def add_values(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, weights.astype(jnp.bfloat16), values_smem())

    rescaled = state.value_sum * mosaic.per_row(rescale, state.value_sum.shape)
    value_sum = pl.run_state(add_values)(plgpu.ACC.init(rescaled))
    weight_sum = state.weight_sum * rescale + weights.sum(1)
    return SoftmaxState(max_score, weight_sum, value_sum)
