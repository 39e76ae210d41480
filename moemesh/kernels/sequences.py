"""How a flat batch of tokens divides into sequences."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Sequences(NamedTuple):
    """The sequences of one step. A query is a token that the step computes.

    The decodes, which have one query each, come first; then the prefill chunks, then padding.
    """

    sequence_count: Array  # int32 []: how many sequences are not padding
    decode_count: Array  # int32 []: how many of them are decodes
    query_starts: Array  # int32 [sequences]: where each one's queries start in the batch
    query_lens: Array  # int32 [sequences]: how many queries each one has
    seq_lens: Array  # int32 [sequences]: its tokens so far, these queries included; 0 for padding
    request_slots: Array  # int32 [sequences]: its index in the arrays of per-sequence state; -1 for padding
    page_table: Array  # int32 [sequences, pages]
    sequence_ids: Array  # int32 [tokens]: each token's sequence; 0 for padding


def spread_work(counts: Array, blocks: int) -> tuple[Array, Array]:
    """Hands out blocks to jobs, where job j takes `counts[j]` of them.

    Returns each block's job, and its index within that job. For counts [2, 0, 1] and 4 blocks, those are
    [0, 0, 2, 2] and [0, 1, 0, 1]: blocks that are left over go to the last job, with indices from its count on.
    """
    ends = jnp.cumsum(counts)  # [jobs]
    block = jnp.arange(blocks)
    job = (ends[:-1] <= block[:, None]).sum(1)  # [blocks]
    starts = ends - counts
    return job, block - starts[job]
