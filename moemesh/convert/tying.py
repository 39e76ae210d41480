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
    embedding = next((name for name in model.embedding_names if name in names), None)
    head = next((name for name in model.head_names if name in names), None)
    return (embedding, head) if model.lm_head is None and embedding and head else None


def are_equal(reader: TensorReader, first: str, second: str) -> bool:
    """Reads two tensors piece by piece, up to their first difference."""
    shape = reader.tensor(first).shape
    if shape != reader.tensor(second).shape or not {reader.dtype(first), reader.dtype(second)} <= FLOATS:
        return False

    def piece(name: str, start: int) -> np.ndarray:
        values = np.empty(min(ELEMENTS_PER_READ, size - start), reader.dtype(name))
        reader.read(name, start, values)
        return values

    size = math.prod(shape)
    return all(are_copies(piece(first, start), piece(second, start)) for start in range(0, size, ELEMENTS_PER_READ))


def cannot_untie(embedding: str, head: str) -> CheckpointError:
    return CheckpointError(
        f"the update's {head} differs from its {embedding}, but the loaded model ties them and holds only one; "
        "load a checkpoint that has both, with tie_word_embeddings false"
    )
