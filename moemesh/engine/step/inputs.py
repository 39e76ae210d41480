"""A step's input: the scheduler's batches as arrays, packed so that one transfer takes them to the devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import jax
import numpy as np

from moemesh.engine.requests.options import MAX_LOGIT_BIASES
from moemesh.engine.requests.request import Request
from moemesh.engine.requests.sampling_settings import SETTINGS_WORDS
from moemesh.engine.scheduling.request_slots import RequestSlotCopy
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, Chunk, Decodes, RowBatch
from moemesh.kernels.hopper import ALIGNMENT

type Step = list[RowBatch[Request]]  # one batch for each data row

ON_DEVICE = -1  # in place of a token id: one that the last step sampled or guessed, which the host has not seen
SMALLEST_GPU_BUCKET = ALIGNMENT  # matmuls take rows in eights, so a smaller one would only add launches that pad
_BUCKET_SIZES = (1, 4, 16, *(2**power for power in range(6, 20)))  # padding costs little in a small step
_NO_SETTINGS = bytes(4 * SETTINGS_WORDS)


class RowInput[A](NamedTuple):
    """The fields of one data row's packed input, in their order there. `Sequences` and `Batch` describe most."""

    sequence_count: A  # []
    decode_count: A  # []
    query_starts: A  # [sequences]
    query_lens: A  # [sequences]
    seq_lens: A  # [sequences]
    request_slots: A  # [sequences]
    sequence_ids: A  # [tokens]
    token_count: A  # []
    token_ids: A  # [tokens]
    positions: A  # [tokens]
    places: A  # [tokens]: where each goes in the cache, which is vLLM's slot mapping
    settings: A  # [sequences, SETTINGS_WORDS]: for the sampler
    rank_ranges: A  # [sequences]: each one's part of the adapter pool
    window_places: A | None  # [tokens]: where each goes among the window pages; None for a model without any


@dataclass(frozen=True)
class Bucket:
    """The sizes to which one data row's input is padded. Each bucket has its own compiled program."""

    tokens: int
    sequences: int
    has_adapters: bool = False
    has_window: bool = False
    has_runs: bool = False  # of guesses, on recurrent states. Other layers need no program of their own for runs

    @property
    def packed_length(self) -> int:
        """The number of int32 words in all the fields of a `RowInput`."""
        return 3 + (4 + self.has_window) * self.tokens + (5 + SETTINGS_WORDS) * self.sequences

    def unpack[A: (np.ndarray, jax.Array)](self, packed: A) -> RowInput[A]:
        """Cuts int32 [packed_length] into fields: views to fill on the host, or slices to read on the device."""
        take = field_cutter(packed)
        return RowInput(
            sequence_count=take(),
            decode_count=take(),
            query_starts=take(self.sequences),
            query_lens=take(self.sequences),
            seq_lens=take(self.sequences),
            request_slots=take(self.sequences),
            sequence_ids=take(self.tokens),
            token_count=take(),
            token_ids=take(self.tokens),
            positions=take(self.tokens),
            places=take(self.tokens),
            settings=take(self.sequences, SETTINGS_WORDS),
            rank_ranges=take(self.sequences),
            window_places=take(self.tokens) if self.has_window else None,
        )


def field_cutter[A: (np.ndarray, jax.Array)](packed: A, used: int = 0) -> Callable[..., A]:
    """Returns a function that takes a shape, and cuts the next field of that shape, after the first `used` words."""

    def take(*shape: int) -> A:
        nonlocal used
        start = used
        used += math.prod(shape)
        return packed[start:used].reshape(shape)

    return take


def make_buckets(
    step_tokens: int,
    entries: int,
    *,
    has_adapters: bool = False,
    has_window: bool = False,
    is_recurrent: bool = False,
    smallest: int = 1,
) -> list[Bucket]:
    """The buckets in order of size, up to `step_tokens`. With adapters, every other size comes again for those.

    For a recurrent model, all of these come again for runs.
    """
    wanted = {max(size, smallest) for size in _BUCKET_SIZES}
    sizes = sorted(size for size in wanted if size < step_tokens)
    sizes.append(step_tokens)
    buckets = [Bucket(size, min(size, entries), has_window=has_window) for size in sizes]

    if has_adapters:
        every_other = buckets[::-2]  # from the largest down
        buckets += [replace(bucket, has_adapters=True) for bucket in reversed(every_other)]
    if is_recurrent:
        buckets += [replace(bucket, has_runs=True) for bucket in buckets]
    return buckets


def in_batch_order(batch: RowBatch[Request]) -> RowBatch[Request]:
    """Puts the decodes first, as attention needs them, and sorts them by length, which makes it faster."""
    prefills = [chunk for chunk in batch.chunks if chunk.stop - chunk.start > 1]
    decodes = [chunk for chunk in batch.chunks if chunk.stop - chunk.start == 1]
    decodes.sort(key=lambda chunk: chunk.start - chunk.offset)  # which keeps each run together
    return RowBatch(batch.decodes, decodes + prefills, batch.runs)


def pack_step(step: Step, bucket: Bucket, page_size: int) -> np.ndarray:
    """int32 [rows, packed_length]: the input of the forward pass."""
    packed = np.zeros((len(step), bucket.packed_length), np.int32)
    for row, batch in zip(packed, step, strict=True):
        inputs = bucket.unpack(row)
        _fill_decodes(inputs, batch.decodes, page_size)
        if batch.chunks:
            _add_chunks(inputs, batch.chunks, page_size)

        settings = list(map(attrgetter("settings"), batch.decodes.sequences))  # no Python runs for each of hundreds
        settings += [chunk.sequence.settings if chunk.samples else _NO_SETTINGS for chunk in batch.chunks]
        words = np.frombuffer(b"".join(settings), np.int32)
        inputs.settings[: len(settings)] = words.reshape(-1, SETTINGS_WORDS)
        if bucket.has_adapters:
            inputs.rank_ranges[: len(settings)] = [request.rank_range for request in batch.sequences]
    return packed


def pack_biases(step: Step, bucket: Bucket) -> np.ndarray | None:
    """int32 [rows, sequences, 2, MAX_LOGIT_BIASES]: token ids, then the bits of their biases. None if all are 0."""
    packed = None
    for row, column, chunk in _sampling_chunks(step):
        biases = chunk.sequence.options.logit_bias
        if not biases:
            continue
        if packed is None:
            packed = np.zeros((len(step), bucket.sequences, 2, MAX_LOGIT_BIASES), np.int32)
        token_ids, values = packed[row, column]
        token_ids[: len(biases)] = list(biases)
        values.view(np.float32)[: len(biases)] = list(biases.values())
    return packed


def pack_banned(step: Step, bucket: Bucket) -> np.ndarray | None:
    """uint32 [rows, sequences, vocab / 32]: a bit for each token that may not be sampled. None if all may be."""
    packed = None
    for row, column, chunk in _sampling_chunks(step):
        mask = chunk.sequence.banned(chunk.stop)
        if mask is None:
            continue
        if packed is None:
            packed = np.zeros((len(step), bucket.sequences, len(mask)), np.uint32)
        packed[row, column] = mask
    return packed


def pack_copies(copies: Sequence[RequestSlotCopy], table_width: int, *, has_window: bool) -> np.ndarray:
    """int32 [rows, words]: each row's source and target, its row of the page table, and of any window table."""
    packed = np.zeros((len(copies), 2 + (1 + has_window) * table_width), np.int32)
    for row, copy in zip(packed, copies, strict=True):
        row[: 2 + len(copy.pages)] = [copy.source, copy.target, *copy.pages]
        window_table = row[2 + table_width :]
        window_table[: len(copy.window_pages)] = copy.window_pages
    return packed


def _sampling_chunks(step: Step) -> Iterator[tuple[int, int, Chunk[Request]]]:
    """Yields each chunk that samples, after its row and column. A decode batch has no biases or masks."""
    for row, batch in enumerate(step):
        for column, chunk in enumerate(batch.chunks, len(batch.decodes)):
            if chunk.samples:
                yield row, column, chunk


def _fill_decodes(inputs: RowInput[np.ndarray], decodes: Decodes[Request], page_size: int) -> None:
    """Starts a row's input with its decode batch, in which sequence i has token i, and marks the rest as padding."""
    count = len(decodes)
    indices = np.arange(count)
    positions = decodes.positions
    inputs.request_slots[:] = NO_REQUEST_SLOT
    inputs.places[:] = -1

    inputs.sequence_count[...] = count
    inputs.decode_count[...] = count
    inputs.query_starts[:count] = indices
    inputs.query_lens[:count] = 1
    inputs.seq_lens[:count] = positions + 1
    inputs.request_slots[:count] = decodes.request_slots

    inputs.token_count[...] = count
    inputs.sequence_ids[:count] = indices
    inputs.token_ids[:count] = ON_DEVICE
    inputs.positions[:count] = positions
    inputs.places[:count] = decodes.pages * page_size + positions % page_size
    if inputs.window_places is not None and decodes.window_pages is not None:
        inputs.window_places[:] = -1
        inputs.window_places[:count] = decodes.window_pages * page_size + positions % page_size


def _add_chunks(inputs: RowInput[np.ndarray], chunks: list[Chunk[Request]], page_size: int) -> None:
    """Appends the chunks' sequences and tokens to those of the decode batch."""
    first = int(inputs.token_count)  # so far each sequence has one token, so both start here
    starts = np.array([chunk.start for chunk in chunks])
    stops = np.array([chunk.stop for chunk in chunks])
    queries = stops - starts
    offsets = np.cumsum(queries) - queries  # [chunks]: where each starts among the chunks' tokens

    sequences = slice(first, first + len(chunks))
    inputs.sequence_count[...] = sequences.stop
    inputs.decode_count[...] = first + np.count_nonzero(queries == 1)
    inputs.query_starts[sequences] = first + offsets
    inputs.query_lens[sequences] = queries
    inputs.seq_lens[sequences] = stops
    inputs.request_slots[sequences] = [chunk.sequence.request_slot for chunk in chunks]

    token_ids, touched_pages = _tokens_and_pages(chunks, page_size)
    owners = np.repeat(np.arange(len(chunks)), queries)  # [tokens]: each one's chunk
    positions = np.arange(len(owners)) + (starts - offsets)[owners]
    opens_page = (positions % page_size == 0) | (positions == starts[owners])
    page_indices = np.cumsum(opens_page) - 1  # [tokens]: each one's page among those touched

    tokens = slice(first, first + len(token_ids))
    inputs.token_count[...] = tokens.stop
    inputs.sequence_ids[tokens] = first + owners
    inputs.token_ids[tokens] = token_ids
    inputs.positions[tokens] = positions
    inputs.places[tokens] = np.array(touched_pages)[page_indices] * page_size + positions % page_size
    if inputs.window_places is not None:
        window_pages = np.array(_window_pages(chunks, page_size))
        inputs.window_places[tokens] = window_pages[page_indices] * page_size + positions % page_size


def _tokens_and_pages(chunks: list[Chunk[Request]], page_size: int) -> tuple[list[int], list[int]]:
    """The token ids of each chunk in turn, and likewise the pages that each touches."""
    token_ids: list[int] = []
    pages: list[int] = []
    for chunk in chunks:
        request = chunk.sequence
        known = request.tokens[chunk.start : chunk.stop]
        if known:
            token_ids += known
        elif chunk.offset and request.drafts:
            token_ids.append(request.drafts[chunk.offset - 1])
        else:
            token_ids.append(ON_DEVICE)
        pages += request.pages[chunk.start // page_size : (chunk.stop - 1) // page_size + 1]
    return token_ids, pages


def _window_pages(chunks: list[Chunk[Request]], page_size: int) -> list[int]:
    """The window pages that each chunk touches, in turn."""
    pages: list[int] = []
    for chunk in chunks:
        pages += chunk.sequence.window_pages[chunk.start // page_size : (chunk.stop - 1) // page_size + 1]
    return pages
