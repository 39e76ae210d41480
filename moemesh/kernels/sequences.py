"""How a flat batch of tokens divides into sequences."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Sequences(NamedTuple):
    """The decodes, which have one query each, come first; then the prefill chunks, then padding."""

    size: Array  # int32 []: the sequences that are not padding
    decodes: Array  # int32 []
    first_query: Array  # int32 [sequences]: where each one's tokens start in the batch
    queries: Array  # int32 [sequences]
    length: Array  # int32 [sequences]: its tokens so far, these queries included; 0 for padding
    request_slots: Array  # int32 [sequences]: its index in the arrays of per-sequence state; -1 for padding
    page_table: Array  # int32 [sequences, pages]
    owners: Array  # int32 [tokens]: each token's sequence; 0 for padding


def spread_work(counts: Array, blocks: int) -> tuple[Array, Array]:
    """For each block, the job that it works on and its number there, when job j takes `counts[j]` blocks.

    Blocks that are left over go to the last job, with numbers from its count on.
    """
    ends = jnp.cumsum(counts)
    block = jnp.arange(blocks)
    job = (ends[:-1] <= block[:, None]).sum(1)
    return job, block - (ends - counts)[job]
