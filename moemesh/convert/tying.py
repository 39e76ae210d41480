"""An output head that a config ties to the embedding, and that a checkpoint may store all the same."""

import math
from collections.abc import Container

import numpy as np

from moemesh.convert.shards import ELEMENTS_PER_READ, TensorReader
from moemesh.convert.values import FLOATS, are_copies
from moemesh.errors import CheckpointError
from moemesh.model.decoder import Decoder


def tied_pair(model: Decoder, names: Container[str]) -> tuple[str, str] | None:
    """The names of a tied model's embedding and head, if both are among these."""
    if model.lm_head is not None:
        return None
    embeddings = [name for name in model.embedding_names if name in names]
    heads = [name for name in model.head_names if name in names]
    if not embeddings or not heads:
        return None
    return embeddings[0], heads[0]


def are_equal(reader: TensorReader, first: str, second: str) -> bool:
    """Whether two tensors are copies. They are read piece by piece, up to their first difference."""
    shape = reader.tensor(first).shape
    if shape != reader.tensor(second).shape:
        return False
    if reader.dtype(first) not in FLOATS or reader.dtype(second) not in FLOATS:
        return False
    size = math.prod(shape)

    def read_piece(name: str, start: int) -> np.ndarray:
        piece = np.empty(min(ELEMENTS_PER_READ, size - start), reader.dtype(name))
        reader.read(name, start, piece)
        return piece

    for start in range(0, size, ELEMENTS_PER_READ):
        if not are_copies(read_piece(first, start), read_piece(second, start)):
            return False
    return True


def cannot_untie(embedding: str, head: str) -> CheckpointError:
    """The error for an update whose head differs from its embedding."""
    return CheckpointError(
        f"the update's {head} differs from its {embedding}, but the loaded model ties them and holds only one; "
        "load a checkpoint that has both, with tie_word_embeddings false"
    )
