"""A step's input: the scheduler's chunks as arrays, packed so that one transfer takes them to the devices."""

import math
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from moemesh.engine.options import MAX_LOGIT_BIASES
from moemesh.engine.requests import Request
from moemesh.engine.sampler import SETTINGS_WORDS
from moemesh.engine.scheduler import Chunk
from moemesh.kernels.sequences import Sequences
from moemesh.model.batch import Batch

type Step = list[list[Chunk[Request]]]  # the chunks of each data row

ON_DEVICE = -1  # in place of a token id: the one that the last step drew, which the host has not seen yet
_NO_SETTINGS = bytes(4 * SETTINGS_WORDS)


@dataclass(frozen=True)
class Bucket:
    """The sizes to which one data row's input is padded. Each bucket has its own compiled program."""

    tokens: int
    sequences: int
    has_adapters: bool = False

    @property
    def words(self) -> int:
        """The length of the packed input."""
        return 3 + 4 * self.tokens + (5 + SETTINGS_WORDS) * self.sequences

    def unpack(self, words: Any) -> tuple[Batch, Any, Any]:
        """Cuts int32 [words] into fields: views to fill on the host, and slices to read on the device.

        Returns the batch, whose page table is kept on the devices; the settings [sequences, SETTINGS_WORDS];
        and each sequence's `rank_range`.
        """
        used = 0

        def take(*shape: int) -> Any:
            nonlocal used
            start, used = used, used + math.prod(shape)
            return words[start:used].reshape(shape)

        tokens, each = self.tokens, self.sequences
        sequences = Sequences(take(), take(), take(each), take(each), take(each), take(each), take(0), take(tokens))
        batch = Batch(take(), take(tokens), take(tokens), take(tokens), sequences)
        return batch, take(each, SETTINGS_WORDS), take(each)


def make_buckets(step_tokens: int, seats: int, *, has_adapters: bool = False) -> list[Bucket]:
    """Padding costs little in a small step, so the small buckets are further apart. Adapters get every other size."""
    sizes = [size for size in (1, 4, 16, *(2**power for power in range(6, 20))) if size < step_tokens]
    plain = [Bucket(size, min(size, seats)) for size in (*sizes, step_tokens)]
    return plain + [replace(bucket, has_adapters=True) for bucket in reversed(plain[::-2]) if has_adapters]


def in_batch_order(chunks: list[Chunk[Request]]) -> list[Chunk[Request]]:
    """Decodes first, and by length, as attention wants them."""
    prefills = [chunk for chunk in chunks if chunk.stop - chunk.start > 1]
    decodes = [chunk for chunk in chunks if chunk.stop - chunk.start == 1] if prefills else chunks
    return sorted(decodes, key=attrgetter("stop")) + prefills


def count_tokens(chunks: list[Chunk[Request]]) -> int:
    return sum([chunk.stop - chunk.start for chunk in chunks])


def pack_step(step: Step, bucket: Bucket, page_size: int) -> np.ndarray:
    """int32 [rows, words]"""
    words = np.zeros((len(step), bucket.words), np.int32)
    for row, chunks in zip(words, step, strict=True):
        batch, settings, rank_ranges = bucket.unpack(row)
        if bucket.has_adapters:
            rank_ranges[: len(chunks)] = [chunk.sequence.rank_range for chunk in chunks]
        _fill_batch(batch, chunks, page_size)
        packed = b"".join([chunk.sequence.settings if chunk.samples else _NO_SETTINGS for chunk in chunks])
        settings[: len(chunks)] = np.frombuffer(packed, np.int32).reshape(-1, SETTINGS_WORDS)
    return words


def pack_biases(step: Step, bucket: Bucket) -> np.ndarray | None:
    """int32 [rows, sequences, 2, MAX_LOGIT_BIASES]: token ids, then the bits of their biases. None if all are 0."""
    if not [chunk for chunks in step for chunk in chunks if chunk.sequence.options.logit_bias]:
        return None
    biases = np.zeros((len(step), bucket.sequences, 2, MAX_LOGIT_BIASES), np.int32)
    for row, chunks in zip(biases, step, strict=True):
        for (token_ids, values), chunk in zip(row, chunks, strict=False):
            given = chunk.sequence.options.logit_bias
            token_ids[: len(given)], values.view(np.float32)[: len(given)] = list(given), list(given.values())
    return biases


def pack_banned(step: Step, bucket: Bucket) -> np.ndarray | None:
    """uint32 [rows, sequences, vocab / 32]: the tokens that grammars forbid. None if there are no grammars."""
    masks = {
        (row, column): chunk.sequence.constraint.banned
        for row, chunks in enumerate(step)
        for column, chunk in enumerate(chunks)
        if chunk.sequence.constraint is not None and chunk.samples
    }
    if not masks:
        return None
    banned = np.zeros((len(step), bucket.sequences, len(next(iter(masks.values())))), np.uint32)
    for place, mask in masks.items():
        banned[place] = mask
    return banned


def _fill_batch(batch: Any, chunks: list[Chunk[Request]], page_size: int) -> None:
    sequences, count = batch.sequences, len(chunks)
    starts = np.array([chunk.start for chunk in chunks], np.int32)
    stops = sequences.length[:count] = np.array([chunk.stop for chunk in chunks], np.int32)
    queries = sequences.queries[:count] = stops - starts
    decodes = chunks[: np.count_nonzero(queries == 1)]
    token_ids = [
        c.sequence.tokens[c.start] if c.start < len(c.sequence.tokens) else ON_DEVICE if c.draft is None else c.draft
        for c in decodes
    ]
    pages = [chunk.sequence.pages[chunk.start // page_size] for chunk in decodes]  # those that each chunk touches
    for chunk in chunks[len(decodes) :]:
        token_ids += chunk.sequence.tokens[chunk.start : chunk.stop]
        pages += chunk.sequence.pages[chunk.start // page_size : (chunk.stop - 1) // page_size + 1]
    sequences.first_query[:count] = np.cumsum(queries) - queries
    sequences.size[...], sequences.decodes[...] = count, len(decodes)
    sequences.seats[:count], sequences.seats[count:] = [chunk.sequence.seat for chunk in chunks], -1

    tokens = batch.size[...] = len(token_ids)
    owner = sequences.owners[:tokens] = np.repeat(np.arange(count), queries)
    positions = np.arange(tokens) + (starts - sequences.first_query[:count])[owner]
    batch.token_ids[:tokens], batch.positions[:tokens] = token_ids, positions
    opens_page = (positions % page_size == 0) | (positions == starts[owner])
    batch.places[:tokens] = np.array(pages, np.int32)[np.cumsum(opens_page) - 1] * page_size + positions % page_size
    batch.places[tokens:] = -1
