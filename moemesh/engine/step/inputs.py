"""A step's input: the scheduler's work as arrays, packed so that one transfer takes them to the devices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np

from moemesh.engine.requests.options import MAX_LOGIT_BIASES
from moemesh.engine.requests.request import Request
from moemesh.engine.requests.sampling_settings import SETTINGS_WORDS
from moemesh.engine.scheduling.sequences import Chunk, Decodes, Work
from moemesh.kernels.hopper import ALIGNMENT
from moemesh.kernels.sequences import Sequences
from moemesh.model.batch import Batch

type Step = list[Work[Request]]  # of each data row

ON_DEVICE = -1  # in place of a token id: the one that the last step drew, which the host has not seen yet
SMALLEST_GPU_BUCKET = ALIGNMENT  # matmuls take rows in eights, so a smaller one would only add launches that pad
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
            start = used
            used = used + math.prod(shape)
            return words[start:used].reshape(shape)

        tokens = self.tokens
        each = self.sequences
        sequences = Sequences(take(), take(), take(each), take(each), take(each), take(each), take(0), take(tokens))
        batch = Batch(take(), take(tokens), take(tokens), take(tokens), sequences)
        return batch, take(each, SETTINGS_WORDS), take(each)


def make_buckets(
    step_tokens: int, request_slots: int, *, has_adapters: bool = False, smallest: int = 1
) -> list[Bucket]:
    """Padding costs little in a small step, so the small buckets are further apart. Adapters get every other size."""
    wanted = {max(size, smallest) for size in (1, 4, 16, *(2**power for power in range(6, 20)))}
    sizes = sorted(size for size in wanted if size < step_tokens)
    plain = [Bucket(size, min(size, request_slots)) for size in (*sizes, step_tokens)]
    return plain + [replace(bucket, has_adapters=True) for bucket in reversed(plain[::-2]) if has_adapters]


def in_batch_order(work: Work[Request]) -> Work[Request]:
    """Decodes first, as attention needs them; and by length, which makes it faster."""
    prefills = [chunk for chunk in work.chunks if chunk.stop - chunk.start > 1]
    decodes = [chunk for chunk in work.chunks if chunk.stop - chunk.start == 1]
    return Work(work.decodes, sorted(decodes, key=attrgetter("stop")) + prefills)


def pack_step(step: Step, bucket: Bucket, page_size: int) -> np.ndarray:
    """int32 [rows, words]"""
    words = np.zeros((len(step), bucket.words), np.int32)
    for row, work in zip(words, step, strict=True):
        batch, settings, rank_ranges = bucket.unpack(row)
        _fill_decodes(batch, work.decodes, page_size)
        if work.chunks:
            _add_chunks(batch, work.chunks, page_size)
        packed = [request.settings for request in work.decodes.sequences]
        packed += [chunk.sequence.settings if chunk.samples else _NO_SETTINGS for chunk in work.chunks]
        settings[: len(packed)] = np.frombuffer(b"".join(packed), np.int32).reshape(-1, SETTINGS_WORDS)
        if bucket.has_adapters:
            rank_ranges[: len(packed)] = [request.rank_range for request in work.sequences]
    return words


def pack_biases(step: Step, bucket: Bucket) -> np.ndarray | None:
    """int32 [rows, sequences, 2, MAX_LOGIT_BIASES]: token ids, then the bits of their biases. None if all are 0."""
    each = {place: chunk.sequence.options.logit_bias for place, chunk in _samplers(step)}
    given = {place: own for place, own in each.items() if own}
    if not given:
        return None
    biases = np.zeros((len(step), bucket.sequences, 2, MAX_LOGIT_BIASES), np.int32)
    for place, own in given.items():
        token_ids, values = biases[place]
        token_ids[: len(own)] = list(own)
        values.view(np.float32)[: len(own)] = list(own.values())
    return biases


def pack_banned(step: Step, bucket: Bucket) -> np.ndarray | None:
    """uint32 [rows, sequences, vocab / 32]: the tokens that may not be drawn. None if all may be."""
    each = {place: chunk.sequence.banned(chunk.stop) for place, chunk in _samplers(step)}
    masks = {place: mask for place, mask in each.items() if mask is not None}
    if not masks:
        return None
    banned = np.zeros((len(step), bucket.sequences, len(next(iter(masks.values())))), np.uint32)
    for place, mask in masks.items():
        banned[place] = mask
    return banned


def _samplers(step: Step) -> Iterator[tuple[tuple[int, int], Chunk[Request]]]:
    """The chunks that sample, by row and column. Regular requests have no biases or masks."""
    for row, work in enumerate(step):
        for column, chunk in enumerate(work.chunks, len(work.decodes)):
            if chunk.samples:
                yield (row, column), chunk


def _fill_decodes(batch: Any, decodes: Decodes[Request], page_size: int) -> None:
    sequences = batch.sequences
    own = slice(len(decodes))
    positions = decodes.positions
    sequences.request_slots[:], batch.places[:] = -1, -1  # for the padding
    sequences.request_slots[own] = decodes.request_slots
    sequences.length[own] = positions + 1
    sequences.queries[own] = 1
    sequences.first_query[own] = sequences.owners[own] = np.arange(len(decodes))
    batch.token_ids[own] = ON_DEVICE
    batch.positions[own] = positions
    batch.places[own] = decodes.pages * page_size + positions % page_size
    batch.size[...] = sequences.size[...] = sequences.decodes[...] = len(decodes)


def _add_chunks(batch: Any, chunks: list[Chunk[Request]], page_size: int) -> None:
    sequences, first = batch.sequences, int(batch.size)  # so far, each sequence has one token
    own = slice(first, first + len(chunks))
    starts = np.array([chunk.start for chunk in chunks])
    stops = sequences.length[own] = np.array([chunk.stop for chunk in chunks])
    queries = sequences.queries[own] = stops - starts
    sequences.request_slots[own] = [chunk.sequence.request_slot for chunk in chunks]
    sequences.first_query[own] = first + np.cumsum(queries) - queries
    sequences.size[...] = own.stop
    sequences.decodes[...] = first + np.count_nonzero(queries == 1)

    token_ids: list[int] = []
    pages: list[int] = []  # those that each chunk touches
    for chunk in chunks:
        request = chunk.sequence
        unseen = ON_DEVICE if chunk.draft is None else chunk.draft
        token_ids += request.tokens[chunk.start : chunk.stop] or [unseen]
        pages += request.pages[chunk.start // page_size : (chunk.stop - 1) // page_size + 1]
    tokens = slice(first, first + len(token_ids))
    owner = np.repeat(np.arange(len(chunks)), queries)
    positions = np.arange(len(owner)) + (stops - np.cumsum(queries))[owner]
    opens_page = (positions % page_size == 0) | (positions == starts[owner])
    batch.size[...] = tokens.stop
    batch.token_ids[tokens] = token_ids
    batch.positions[tokens] = positions
    batch.places[tokens] = np.array(pages)[np.cumsum(opens_page) - 1] * page_size + positions % page_size
    sequences.owners[tokens] = first + owner
