"""Owns the device state, compiles programs as they are first needed, and launches steps."""

import functools
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from moemesh.engine.cluster import Cluster
from moemesh.engine.inputs import Bucket, Step, in_batch_order, make_buckets, pack_banned, pack_biases, pack_step
from moemesh.engine.requests import Reading
from moemesh.engine.sampler import Choice, Draws
from moemesh.engine.scheduler import NO_SEAT, SeatCopy
from moemesh.engine.sizing import Sizes
from moemesh.engine.step import HEAD_ROWS, Memory, Programs, weights
from moemesh.model.decoder import Decoder
from moemesh.progress import bar_class
from moemesh.sharding.mesh import put


@dataclass
class Launched:
    """A step that the devices may still be running. Reading its results waits for it."""

    step: Step  # in batch order
    bucket: Bucket
    device_hidden: jax.Array
    device_draws: Draws | None = None

    @functools.cached_property
    def draws(self) -> list[Draws]:
        """For each data row."""
        return [Draws(*row) for row in zip(*jax.device_get(self.device_draws), strict=True)]

    @functools.cached_property
    def hidden(self) -> np.ndarray:
        """[rows, tokens, hidden]"""
        return np.asarray(self.device_hidden)


def everywhere[Method: Callable[..., Any]](method: Method) -> Method:
    """Marks a method that every process must run, in the same order. Its arguments are JSON values and arrays."""

    @functools.wraps(method)
    def order(self: Any, *arguments: Any) -> Any:
        if self.cluster.process == 0:
            self.cluster.send([method.__name__, *arguments])
        return method(self, *arguments)

    return order  # type: ignore[return-value]


class Runner:
    """Not thread-safe: only the worker's thread calls it."""

    def __init__(
        self, model: Decoder, mesh: Mesh, sizes: Sizes, sampled_vocab: int, cluster: Cluster, progress: bool | None
    ) -> None:
        self._capacity, self._rows, self._progress = sizes.capacity, model.target.mesh.rows, progress
        self._programs, self.cluster = Programs(model, mesh, sizes.capacity, sampled_vocab), cluster
        self._buckets = make_buckets(sizes.step_tokens, sizes.sequences)
        self._weights = weights(model)
        self._compiled: dict[str, jax.stages.Compiled] = {}
        self._no_extras: dict[int, list[jax.Array]] = {}
        self._choice: Choice | None = None  # from the forward pass that awaits its sampler
        self.compile_seconds = 0.0
        self._memory: Memory | None = self._blank_memory()

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def follow(self) -> None:
        """Does what process 0 does, until its engine is closed."""
        while (order := self.cluster.receive()) is not None:
            name, *arguments = order
            getattr(self, name)(*arguments)
        self.finish()

    def launch(self, step: Step) -> Launched:
        """Starts a step's forward pass. `sample` must follow."""
        step = [in_batch_order(chunks) for chunks in step]
        tokens = max(sum(chunk.stop - chunk.start for chunk in chunks) for chunks in step)
        index, bucket = next((i, bucket) for i, bucket in enumerate(self._buckets) if bucket.tokens >= tokens)
        must_gather = not self.cluster.is_alone and any(isinstance(c.sequence, Reading) for row in step for c in row)
        return Launched(
            step, bucket, self._forward(index, pack_step(step, bucket, self._capacity.page_size), must_gather)
        )

    def sample(self, launched: Launched) -> None:
        step, bucket = launched.step, launched.bucket
        launched.device_draws = self._sample(pack_biases(step, bucket), pack_banned(step, bucket))

    def copy_seats(self, copies: list[list[SeatCopy]]) -> None:
        """Those of each data row, in order."""
        for each_row in itertools.zip_longest(*copies, fillvalue=SeatCopy(NO_SEAT, NO_SEAT, [])):
            words = np.zeros((self._rows, 2 + self._capacity.pages_per_sequence), np.int32)
            for row, copy in zip(words, each_row, strict=True):
                row[: 2 + len(copy.pages)] = copy.source, copy.target, *copy.pages
            self._copy_seat(words)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """[tokens, hidden] -> [tokens, vocab]"""
        padded = np.pad(hidden, ((0, -len(hidden) % (self._rows * HEAD_ROWS)), (0, 0)))
        logits = [np.asarray(self._head(tile)) for tile in padded.reshape(-1, self._rows, HEAD_ROWS, hidden.shape[1])]
        return np.concatenate([rows for tile in logits for rows in tile])[: len(hidden)]

    @everywhere
    def warm_up(self) -> None:
        for bucket in self._buckets:
            self._forward_program(bucket)
            self._sampler_program(bucket.sequences)
            if not self.cluster.is_alone:
                self._gather_program(bucket)
        self._head_program()
        self._seat_program()

    def recover(self, error: Exception) -> None:
        """The next step starts from a blank cache: one that failed may have taken the old one with it."""
        self._memory = None
        self.cluster.fail(error)

    def finish(self) -> None:
        """Waits for the devices, then lets go of everything on them."""
        with suppress(jax.errors.JaxRuntimeError):  # nobody is left to hear of the last step's failure
            jax.block_until_ready(self._memory)
        self._memory, self._weights, self._choice = None, [], None
        self._compiled.clear()
        self._no_extras.clear()
        self.cluster.close()

    @everywhere
    def _forward(self, index: int, words: np.ndarray, must_gather: bool) -> jax.Array:
        bucket = self._buckets[index]
        program, memory = self._forward_program(bucket), self._memory or self._blank_memory()
        self._memory, self._choice, hidden = program(self._weights, memory, self._put(words))
        return self._gather_program(bucket)(hidden) if must_gather else hidden

    @everywhere
    def _sample(self, biases: np.ndarray | None, banned: np.ndarray | None) -> Draws:
        memory, choice, self._choice = self._memory, self._choice, None
        assert memory is not None and choice is not None
        if (sequences := choice.seats.shape[1]) not in self._no_extras:
            shapes = self._programs.sampler_extras(sequences)
            self._no_extras[sequences] = [self._put(np.zeros(extra.shape, extra.dtype)) for extra in shapes]
        extras = zip((biases, banned), self._no_extras[sequences], strict=True)
        arguments = choice, *(blank if given is None else self._put(given) for given, blank in extras)
        last_tokens, draws = self._sampler_program(sequences)(
            memory.last_tokens, memory.page_table, memory.history, *arguments
        )
        self._memory = memory._replace(last_tokens=last_tokens)
        return draws

    @everywhere
    def _copy_seat(self, words: np.ndarray) -> None:
        self._memory = self._seat_program()(self._memory or self._blank_memory(), self._put(words))

    @everywhere
    def _head(self, hidden: np.ndarray) -> jax.Array:
        return self._head_program()(self._weights, self._put(hidden))

    def _put(self, rows: np.ndarray) -> jax.Array:
        return put(rows, self._programs.by_row)

    def _blank_memory(self) -> Memory:
        return self._program("the cache", self._programs.lower_blank_memory)()

    def _forward_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._program(f"the {bucket.tokens}-token step", self._programs.lower_forward, bucket)

    def _sampler_program(self, sequences: int) -> jax.stages.Compiled:
        return self._program(f"the sampler for {sequences}", self._programs.lower_sampler, sequences)

    def _gather_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._program(f"the {bucket.tokens}-token gather", self._programs.lower_gather, bucket)

    def _seat_program(self) -> jax.stages.Compiled:
        return self._program("the start from a prefix", self._programs.lower_seat_copy)

    def _head_program(self) -> jax.stages.Compiled:
        return self._program("the output head", self._programs.lower_head)

    def _program(self, name: str, lower: Callable[..., jax.stages.Lowered], *arguments: Any) -> jax.stages.Compiled:
        if name not in self._compiled:
            start = time.perf_counter()
            with bar_class(self._progress)(desc=f"Compiling {name}", total=2, unit="stage") as bar:
                lowered = lower(*arguments)
                bar.update()
                self._compiled[name] = self._programs.compile(lowered)
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[name]
