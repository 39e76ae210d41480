"""Owns the device state, compiles programs as they are first needed, and launches steps."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
from jax.sharding import Mesh

from moemesh.engine.inputs import Bucket, Step, in_batch_order, make_buckets, pack_biases, pack_step
from moemesh.engine.sampler import Biases, Draws
from moemesh.engine.sizing import Sizes
from moemesh.engine.step import HEAD_ROWS, Memory, Programs, weights
from moemesh.model.decoder import Decoder
from moemesh.progress import bar_class


@dataclass
class Launched:
    """A step that the devices may still be running. Reading its results waits for it."""

    step: Step  # in batch order
    _draws: Draws
    _hidden: jax.Array

    @cached_property
    def draws(self) -> list[Draws]:
        """For each data row."""
        return [Draws(*row) for row in zip(*jax.device_get(self._draws), strict=True)]

    @cached_property
    def hidden(self) -> np.ndarray:
        """[rows, tokens, hidden]"""
        return np.asarray(self._hidden)


class Runner:
    """Not thread-safe: only the worker's thread calls it."""

    def __init__(self, model: Decoder, mesh: Mesh, sizes: Sizes, sampled_vocab: int, progress: bool | None) -> None:
        self._capacity, self._rows, self._progress = sizes.capacity, model.target.mesh.rows, progress
        self._programs = Programs(model, mesh, sizes.capacity, sampled_vocab)
        self._buckets = make_buckets(sizes.step_tokens, sizes.capacity.seats, sizes.pages_per_sequence)
        self._weights = weights(model)
        self._compiled: dict[str, jax.stages.Compiled] = {}
        self._no_biases: dict[Bucket, Biases] = {}
        self.compile_seconds = 0.0
        self._memory: Memory | None = self._blank_memory()

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def launch(self, step: Step) -> Launched:
        step = [in_batch_order(chunks) for chunks in step]
        tokens = max(sum(chunk.stop - chunk.start for chunk in chunks) for chunks in step)
        bucket = next(bucket for bucket in self._buckets if bucket.tokens >= tokens)
        words = jax.device_put(pack_step(step, bucket, self._capacity.page_size), self._programs.by_row)
        program, biases = self._step_program(bucket), self._biases(step, bucket)
        self._memory, draws, hidden = program(self._weights, self._memory or self._blank_memory(), words, biases)
        return Launched(step, draws, hidden)

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """[tokens, hidden] -> [tokens, vocab]"""
        padded = np.pad(hidden, ((0, -len(hidden) % (self._rows * HEAD_ROWS)), (0, 0)))
        tiles = padded.reshape(-1, self._rows, HEAD_ROWS, hidden.shape[1])
        head = self._head_program()
        logits = [np.asarray(head(self._weights, jax.device_put(tile, self._programs.by_row))) for tile in tiles]
        return np.concatenate([rows for tile in logits for rows in tile])[: len(hidden)]

    def warm_up(self) -> None:
        for bucket in self._buckets:
            self._step_program(bucket)
        self._head_program()

    def forget_memory(self) -> None:
        """The next step starts from a blank cache. One that failed may have taken the old one with it."""
        self._memory = None

    def finish(self) -> None:
        """Waits for the devices, then lets go of everything on them."""
        with suppress(jax.errors.JaxRuntimeError):  # nobody is left to hear of the last step's failure
            jax.block_until_ready(self._memory)
        self._memory, self._weights = None, []
        self._compiled.clear()
        self._no_biases.clear()

    def _blank_memory(self) -> Memory:
        return self._program("the cache", self._programs.lower_blank_memory)()

    def _biases(self, step: Step, bucket: Bucket) -> Biases:
        if any(chunk.sequence.options.logit_bias for chunks in step for chunk in chunks):
            return jax.device_put(pack_biases(step, bucket), self._programs.by_row)
        if bucket not in self._no_biases:
            self._no_biases[bucket] = jax.device_put(pack_biases(step, bucket), self._programs.by_row)
        return self._no_biases[bucket]

    def _step_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._program(f"the {bucket.tokens}-token step", lambda: self._programs.lower_step(bucket))

    def _head_program(self) -> jax.stages.Compiled:
        return self._program("the output head", self._programs.lower_head)

    def _program(self, name: str, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        if name not in self._compiled:
            start = time.perf_counter()
            with bar_class(self._progress)(desc=f"Compiling {name}", total=2, unit="stage") as bar:
                lowered = lower()
                bar.update()
                self._compiled[name] = lowered.compile()
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[name]
