"""The state of an online softmax, which takes the keys a few at a time, as FlashAttention does."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

LOWEST = float(jnp.finfo(jnp.float32).min)  # the first `max_score`; with -inf, a masked key would give NaN


class SoftmaxState(NamedTuple):
    """What each query has seen so far. A key's weight is `exp(score - max_score)`.

    When `max_score` rises, both sums are rescaled. In the end, the result is `value_sum / weight_sum`.
    """

    max_score: Array  # [queries]
    weight_sum: Array  # [queries]
    value_sum: Array  # [queries, value width]: the values, each times its key's weight
