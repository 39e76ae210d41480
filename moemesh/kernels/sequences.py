"""How a flat batch of tokens divides into sequences."""

from typing import NamedTuple

from jax import Array


class Sequences(NamedTuple):
    """The decodes, which have one query each, come first; then the prefill chunks, then padding."""

    size: Array  # int32 []: the sequences that are not padding
    decodes: Array  # int32 []
    first_query: Array  # int32 [sequences]: where each one's tokens start in the batch
    queries: Array  # int32 [sequences]
    length: Array  # int32 [sequences]: its tokens so far, these queries included; 0 for padding
    seats: Array  # int32 [sequences]: its index in the arrays of per-sequence state; -1 for padding
    page_table: Array  # int32 [sequences, pages]
    owners: Array  # int32 [tokens]: each token's sequence; 0 for padding
