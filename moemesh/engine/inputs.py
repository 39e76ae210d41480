"""A step's input: the scheduler's chunks as arrays, packed so that one transfer takes them to the devices."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from moemesh.engine.options import MAX_LOGIT_BIASES
from moemesh.engine.requests import Request
from moemesh.engine.sampler import Biases, Settings
from moemesh.engine.scheduler import Chunk
from moemesh.kernels.sequences import Sequences
from moemesh.model.batch import Batch

type Step = list[list[Chunk[Request]]]  # the chunks of each data row

ON_DEVICE = -1  # in place of a token id: the one that the last step drew, which the host has not seen yet


@dataclass(frozen=True)
class Bucket:
    """The sizes to which one data row's input is padded. Each bucket has its own compiled program."""

    tokens: int
    sequences: int
    pages: int  # of one sequence

    @property
    def words(self) -> int:
        """The length of the packed input."""
        return 3 + 4 * self.tokens + (15 + self.pages) * self.sequences

    def unpack(self, words: Any) -> tuple[Batch, Settings]:
        """Cuts int32 [words] into fields: views to fill on the host, and slices to read on the device."""
        used = 0

        def take(*shape: int, dtype: type = np.int32) -> Any:
            nonlocal used
            start, used = used, used + math.prod(shape)
            return words[start:used].view(dtype).reshape(shape)

        tokens, each, real = self.tokens, self.sequences, np.float32
        sequences = Sequences(
            size=take(),
            decodes=take(),
            first_query=take(each),
            queries=take(each),
            length=take(each),
            seats=take(each),
            page_table=take(each, self.pages),
            owners=take(tokens),
        )
        batch = Batch(take(), take(tokens), take(tokens), take(tokens), sequences)
        settings = Settings(
            temperature=take(each, dtype=real),
            top_k=take(each),
            tail=take(each, dtype=real),
            min_p=take(each, dtype=real),
            presence_penalty=take(each, dtype=real),
            frequency_penalty=take(each, dtype=real),
            extra_repetition_penalty=take(each, dtype=real),
            prompt_length=take(each),
            wants_logprobs=take(each),
            key=take(each, 2, dtype=np.uint32),
        )
        assert used == self.words
        return batch, settings


def make_buckets(step_tokens: int, seats: int, pages: int) -> list[Bucket]:
    """Padding costs little in a small step, so the small buckets are further apart."""
    sizes = [size for size in (1, 4, 16, *(2**power for power in range(6, 20))) if size < step_tokens]
    return [Bucket(size, min(size, seats), pages) for size in (*sizes, step_tokens)]


def in_batch_order(chunks: list[Chunk[Request]]) -> list[Chunk[Request]]:
    """Decodes first, and by length, as attention wants them."""
    return sorted(chunks, key=lambda chunk: (chunk.stop - chunk.start > 1, chunk.stop))


def pack_step(step: Step, bucket: Bucket, page_size: int) -> np.ndarray:
    """int32 [rows, words]"""
    words = np.zeros((len(step), bucket.words), np.int32)
    for row, chunks in zip(words, step, strict=True):
        batch, settings = bucket.unpack(row)
        _fill_batch(batch, chunks, page_size)
        _fill_settings(settings, chunks)
    return words


def pack_biases(step: Step, bucket: Bucket) -> Biases:
    """Each [rows, sequences, MAX_LOGIT_BIASES]."""
    shape = len(step), bucket.sequences, MAX_LOGIT_BIASES
    biases: Any = Biases(np.zeros(shape, np.int32), np.zeros(shape, np.float32))  # type: ignore[arg-type]
    for row, chunks in enumerate(step):
        for column, chunk in enumerate(chunks):
            given = chunk.sequence.options.logit_bias
            biases.token_ids[row, column, : len(given)] = list(given)
            biases.values[row, column, : len(given)] = list(given.values())
    return biases


def _fill_batch(batch: Any, chunks: list[Chunk[Request]], page_size: int) -> None:
    sequences, count = batch.sequences, len(chunks)
    token_ids: list[int] = []
    for column, chunk in enumerate(chunks):
        token_ids += chunk.sequence.tokens[chunk.start : chunk.stop] or [ON_DEVICE]
        sequences.page_table[column, : len(chunk.sequence.pages)] = chunk.sequence.pages
    starts = np.array([chunk.start for chunk in chunks], np.int32)
    sequences.length[:count] = [chunk.stop for chunk in chunks]
    queries = sequences.queries[:count] = sequences.length[:count] - starts
    sequences.first_query[:count] = np.cumsum(queries) - queries
    sequences.size[...], sequences.decodes[...] = count, np.count_nonzero(queries == 1)
    sequences.seats[:count], sequences.seats[count:] = [chunk.sequence.seat for chunk in chunks], -1

    tokens = batch.size[...] = len(token_ids)
    owner = sequences.owners[:tokens] = np.repeat(np.arange(count), queries)
    positions = np.arange(tokens) + (starts - sequences.first_query[:count])[owner]
    batch.token_ids[:tokens], batch.positions[:tokens] = token_ids, positions
    batch.places[:tokens] = sequences.page_table[owner, positions // page_size] * page_size + positions % page_size
    batch.places[tokens:] = -1


def _fill_settings(settings: Any, chunks: list[Chunk[Request]]) -> None:
    for column, chunk in enumerate(chunks):
        if chunk.samples:
            request, options = chunk.sequence, chunk.sequence.options
            settings.temperature[column] = options.temperature
            settings.top_k[column] = options.top_k
            settings.tail[column] = 1 - options.top_p
            settings.min_p[column] = options.min_p
            settings.presence_penalty[column] = options.presence_penalty
            settings.frequency_penalty[column] = options.frequency_penalty
            settings.extra_repetition_penalty[column] = options.repetition_penalty - 1
            settings.prompt_length[column] = request.prompt_length
            settings.wants_logprobs[column] = options.logprobs is not None
            settings.key[column] = request.key
