"""Owns the cache on the devices, and launches steps."""

import functools
import itertools
from contextlib import suppress
from dataclasses import dataclass
from typing import assert_never, overload

import jax
import numpy as np

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.hosts.orders import (
    CommitChange,
    ComputeLogits,
    CopyRequestSlots,
    DiscardChange,
    MoveExperts,
    Order,
    RunForward,
    RunSampler,
    StageChange,
    WarmUp,
)
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.planning.sizing import Sizes
from moemesh.engine.results import TokenLogprob
from moemesh.engine.scheduling.scheduler import RequestSlotCopy
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT
from moemesh.engine.step.batch_invariance import smallest_cpu_bucket
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.inputs import (
    SMALLEST_GPU_BUCKET,
    Bucket,
    Step,
    in_batch_order,
    make_buckets,
    pack_banned,
    pack_biases,
    pack_step,
)
from moemesh.engine.step.programs import HEAD_ROWS, Trace
from moemesh.engine.step.sampler import SamplerInput, SamplerOutput, Stages, stages_for
from moemesh.sharding.mesh import put
from moemesh.sharding.placement import Placement


@dataclass
class Launched:
    """A step that the devices may still be running. Reading its results waits for it."""

    step: Step  # in batch order
    bucket: Bucket
    placement: Placement
    trace: Trace
    device_counts: jax.Array | None
    device_draws: SamplerOutput | None = None

    @property
    def tokens(self) -> list[list[int]]:
        """[rows][sequences]: those that were drawn."""
        if self.device_draws is None:  # nobody drew
            jax.block_until_ready(self.trace.hidden)
            return [[] for _ in self.step]
        return np.asarray(self.device_draws.tokens).tolist()

    def logprob(self, row: int, column: int, alternatives: int) -> TokenLogprob:
        token, logprob, top_tokens, top_logprobs = jax.tree.map(lambda part: part[row, column], self._draws)
        top = dict(zip(top_tokens[:alternatives].tolist(), top_logprobs.tolist(), strict=False))
        return TokenLogprob(token_id=int(token), logprob=float(logprob), top=top)

    @functools.cached_property
    def _draws(self) -> SamplerOutput:
        return jax.device_get(self.device_draws)

    @property
    def counts(self) -> np.ndarray | None:
        """[moe_layers, slots]: the tokens that each slot got."""
        return None if self.device_counts is None else np.asarray(self.device_counts)

    @property
    def hidden(self) -> np.ndarray:
        """[rows, tokens, hidden]"""
        return np.asarray(self.trace.hidden)

    def experts(self, row: int, own: slice) -> np.ndarray:
        """[tokens, moe_layers, top_k]"""
        slots = np.asarray(self.trace.slots)[row, :, own]
        table = self.placement.physical_to_logical
        return table[np.arange(len(table))[:, None, None], slots].swapaxes(0, 1)


class ModelRunner:
    """Not thread-safe: only the worker's thread calls it."""

    def __init__(self, weights: LiveWeights, compiler: Compiler, sizes: Sizes) -> None:
        self.weights = weights
        self.compiler = compiler
        self.cluster = weights.cluster
        self._programs = compiler.programs
        self._capacity = sizes.capacity
        self._rows = compiler.programs.shape.rows
        is_gpu = compiler.programs.kernels.static_loops
        self._buckets = make_buckets(
            sizes.step_tokens,
            sizes.sequences,
            has_adapters=sizes.lora_rank > 0,
            smallest=SMALLEST_GPU_BUCKET if is_gpu else smallest_cpu_bucket(weights.model),
        )
        self._samplers = list(Stages) if is_gpu else [Stages.ALL]
        self._no_extras: dict[int, list[jax.Array]] = {}
        self._choice: SamplerInput | None = None  # from the forward pass that awaits its sampler
        self._memory: DeviceState | None = self._blank_memory()

    def follow(self) -> None:
        """Does what process 0 does, until its engine is closed."""
        for order in self.cluster.orders():
            self.execute(order)
        self.finish()

    @overload
    def execute(self, order: RunForward) -> tuple[Trace, jax.Array | None]: ...
    @overload
    def execute(self, order: RunSampler) -> SamplerOutput: ...
    @overload
    def execute(self, order: Order) -> object: ...

    def execute(self, order: Order) -> object:
        """Carries out an order in this process. Process 0 first sends it to the others, which then call this too."""
        if self.cluster.is_leader:
            self.cluster.send(order)

        match order:
            case RunForward():
                return self._forward(order.bucket_index, order.packed_input, order.gathers)
            case RunSampler():
                return self._sample(order.stages, order.biases, order.banned)
            case CopyRequestSlots():
                self._copy_request_slot(order.packed_copies)
            case ComputeLogits():
                return self._head(order.hidden)
            case WarmUp():
                self._warm_up()
            case CommitChange():
                self.weights.commit()
            case MoveExperts():
                return self.weights.move_experts(order.layers, order.physical_to_logical)
            # Process 0 sends these two from `LiveWeights`, where a caller's thread does its own part.
            case StageChange():
                self.weights.stage_as_follower(order)
            case DiscardChange():
                self.weights.discard_as_follower()
            case _:
                assert_never(order)
        return None

    def launch(self, step: Step) -> Launched:
        """Starts a step's forward pass. `sample` must follow."""
        step = [in_batch_order(work) for work in step]
        tokens = max(work.tokens for work in step)
        is_adapted = bool(self.weights.adapter_pool.factors) and any(
            r.rank_range for work in step for r in work.sequences
        )
        index, bucket = next(
            (i, b) for i, b in enumerate(self._buckets) if b.tokens >= tokens and b.has_adapters == is_adapted
        )
        must_gather = not self.cluster.is_alone and any(c.sequence.reads_trace for work in step for c in work.chunks)
        words = pack_step(step, bucket, self._capacity.page_size)
        trace, counts = self.execute(RunForward(index, words, must_gather))
        if counts is not None:
            counts.copy_to_host_async()
        return Launched(step, bucket, self.weights.placement, trace, counts)

    def sample(self, launched: Launched) -> None:
        step = launched.step
        bucket = launched.bucket
        if not any(len(work.decodes) or any(chunk.samples for chunk in work.chunks) for work in step):
            return  # the middle of a prompt, or a request for logits or an embedding
        biases = pack_biases(step, bucket)
        banned = pack_banned(step, bucket)
        stages = Stages.ALL
        if len(self._samplers) > 1 and biases is None and banned is None:
            stages = stages_for(request.settings for work in step for request in work.sequences)
        launched.device_draws = self.execute(RunSampler(int(stages), biases, banned))
        for part in jax.tree.leaves(launched.device_draws):
            part.copy_to_host_async()  # so the copy follows the sampler at once, and not the host's asking

    def copy_request_slots(self, copies: list[list[RequestSlotCopy]]) -> None:
        """Those of each data row, in order."""
        for each_row in itertools.zip_longest(*copies, fillvalue=RequestSlotCopy(NO_REQUEST_SLOT, NO_REQUEST_SLOT, [])):
            words = np.zeros((self._rows, 2 + self._capacity.pages_per_sequence), np.int32)
            for row, copy in zip(words, each_row, strict=True):
                row[: 2 + len(copy.pages)] = copy.source, copy.target, *copy.pages
            self.execute(CopyRequestSlots(words))

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """[tokens, hidden] -> [tokens, vocab]"""
        padded = np.pad(hidden, ((0, -len(hidden) % (self._rows * HEAD_ROWS)), (0, 0)))
        logits = [
            np.asarray(self.execute(ComputeLogits(tile)))
            for tile in padded.reshape(-1, self._rows, HEAD_ROWS, hidden.shape[1])
        ]
        return np.concatenate([rows for tile in logits for rows in tile])[: len(hidden)]

    def warm_up(self) -> None:
        self.execute(WarmUp())

    def _warm_up(self) -> None:
        for bucket in self._buckets:
            self._forward_program(bucket)
            for stages in self._samplers:
                self._sampler_program(bucket.sequences, stages)
            if not self.cluster.is_alone:
                self._gather_program(bucket)
        self._head_program()
        self._request_slot_program()
        self.weights.warm_up()

    def recover(self, error: Exception) -> None:
        """The next step starts from a blank cache: one that failed may have taken the old one with it."""
        self._memory = None
        self.cluster.fail(error)

    def finish(self) -> None:
        """Waits for the devices, then lets go of everything on them."""
        with suppress(jax.errors.JaxRuntimeError):  # nobody is left to hear of the last step's failure
            jax.block_until_ready(self._memory)
        self._memory = self._choice = None
        self.compiler.compiled.clear()
        self._no_extras.clear()
        self.weights.close()
        self.cluster.close()

    def _forward(self, index: int, words: np.ndarray, must_gather: bool) -> tuple[Trace, jax.Array | None]:
        bucket = self._buckets[index]
        program = self._forward_program(bucket)
        memory = self._memory or self._blank_memory()
        factors = self.weights.adapter_pool.factors if bucket.has_adapters else None
        self._memory, self._choice, trace, counts = program(self.weights.arrays, factors, memory, self._put(words))
        return self._gather_program(bucket)(trace) if must_gather else trace, counts

    def _sample(self, stages: int, biases: np.ndarray | None, banned: np.ndarray | None) -> SamplerOutput:
        memory = self._memory
        choice = self._choice
        self._choice = None
        assert memory is not None and choice is not None
        if (sequences := choice.request_slots.shape[1]) not in self._no_extras:
            shapes = self._programs.sampler_extras(sequences)
            self._no_extras[sequences] = [self._put(np.zeros(extra.shape, extra.dtype)) for extra in shapes]
        extras = zip((biases, banned), self._no_extras[sequences], strict=True)
        arguments = choice, *(blank if given is None else self._put(given) for given, blank in extras)
        last_tokens, draws = self._sampler_program(sequences, Stages(stages))(
            memory.last_tokens, memory.page_table, memory.history, *arguments
        )
        self._memory = memory._replace(last_tokens=last_tokens)
        return draws

    def _copy_request_slot(self, words: np.ndarray) -> None:
        self._memory = self._request_slot_program()(self._memory or self._blank_memory(), self._put(words))

    def _head(self, hidden: np.ndarray) -> jax.Array:
        return self._head_program()(self.weights.arrays, self._put(hidden))

    def _put(self, rows: np.ndarray) -> jax.Array:
        return put(rows, self._programs.by_row)

    def _blank_memory(self) -> DeviceState:
        return self.compiler.get("the cache", self._programs.lower_blank_memory)()

    def _forward_program(self, bucket: Bucket) -> jax.stages.Compiled:
        name = f"the {bucket.tokens}-token step{' with adapters' * bucket.has_adapters}"
        return self.compiler.get(name, self._programs.lower_forward, bucket)

    def _sampler_program(self, sequences: int, stages: Stages) -> jax.stages.Compiled:
        name = f"the sampler for {sequences}" + ("" if stages == Stages.ALL else f" ({stages.name.lower()})")
        return self.compiler.get(name, self._programs.lower_sampler, sequences, stages)

    def _gather_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self.compiler.get(f"the {bucket.tokens}-token gather", self._programs.lower_gather, bucket)

    def _request_slot_program(self) -> jax.stages.Compiled:
        return self.compiler.get("the start from a prefix", self._programs.lower_request_slot_copy)

    def _head_program(self) -> jax.stages.Compiled:
        return self.compiler.get("the output head", self._programs.lower_head)
