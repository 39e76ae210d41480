"""Owns the cache on the devices, and launches every program that uses it."""

import itertools
from contextlib import suppress
from typing import assert_never, overload

import jax
import numpy as np

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.hosts.host_copies import FetchFromHost, SaveToHost, WriteFetched
from moemesh.engine.hosts.messages import StageReply
from moemesh.engine.hosts.orders import (
    AcceptRuns,
    CallModel,
    CommitChange,
    ComputeLogits,
    ComputeScores,
    CopyRequestSlots,
    DiscardChange,
    FeedDrafter,
    MoveExperts,
    Order,
    RunForward,
    RunSampler,
    SetSleep,
    StageChange,
    WarmUp,
)
from moemesh.engine.live.model_calls import ModelCalls
from moemesh.engine.live.offload import WeightOffload
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.loop.compiled_programs import CompiledPrograms
from moemesh.engine.loop.host_store import HostStore
from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.loop.verifier import DeviceDrafter, Verifier
from moemesh.engine.planning.sizing import Sizes
from moemesh.engine.requests.prompt_scores import GivenTokens, TokenScores
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.request_slots import RequestSlotCopy
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, RowBatch
from moemesh.engine.step.batch_invariance import smallest_cpu_bucket
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.forward import ForwardOutput
from moemesh.engine.step.inputs import (
    SMALLEST_GPU_BUCKET,
    Step,
    in_batch_order,
    make_buckets,
    pack_banned,
    pack_biases,
    pack_copies,
    pack_step,
)
from moemesh.engine.step.programs import HEAD_ROWS
from moemesh.engine.step.run_inputs import pack_cuts, pack_runs
from moemesh.engine.step.sampler import SamplerInput, SamplerOutput, Stages, stages_for
from moemesh.errors import one_line
from moemesh.sharding.mesh import put

_NO_COPY = RequestSlotCopy(NO_REQUEST_SLOT, NO_REQUEST_SLOT, [], [])


class ModelRunner:
    """Process 0 turns the scheduler's batches into orders, and every process executes those on its own devices.

    It is not thread-safe. In process 0, only the engine's thread calls it.

    Args:
        speculates: whether requests guess by default, so that a warm-up should compile what only guesses need.
    """

    def __init__(
        self,
        weights: LiveWeights,
        compiler: Compiler,
        sizes: Sizes,
        drafter: DeviceDrafter | None = None,
        *,
        host_store: HostStore | None = None,
        speculates: bool = False,
    ) -> None:
        self.weights = weights
        self.compiler = compiler
        self.cluster = weights.cluster
        self.model_calls = ModelCalls(weights, compiler.programs)
        self.verifier = Verifier(compiler, drafter)
        self.host_store = host_store
        self._speculates = speculates or drafter is not None
        self._offload = WeightOffload(weights)
        self._compiled = CompiledPrograms(compiler)
        self._programs = compiler.programs
        self._capacity = sizes.capacity
        self._rows = compiler.programs.shape.rows

        is_gpu = compiler.programs.kernels.static_loops
        smallest = SMALLEST_GPU_BUCKET if is_gpu else smallest_cpu_bucket(weights.model)
        self._has_window = weights.model.window is not None
        self._is_recurrent = weights.model.is_recurrent
        self._buckets = make_buckets(
            sizes.step_tokens,
            sizes.entries,
            has_adapters=sizes.lora_rank > 0,
            has_window=self._has_window,
            is_recurrent=self._is_recurrent,
            smallest=smallest,
        )
        self._sampler_stages = list(Stages) if is_gpu else [Stages.ALL]

        self._blank_extras: dict[int, list[jax.Array]] = {}  # zero biases and masks, for each number of sequences
        self._sampler_input: SamplerInput | None = None  # from the forward pass that awaits its sampler
        self._state: DeviceState[jax.Array] | None = None  # stays so in a sleep, after a failure, and once closed
        self._state = self._current_state()

    # What process 0 calls

    def launch(self, step: Step) -> LaunchedStep:
        """Starts a step's forward pass, and returns without waiting for it. `sample` and `accept` must follow."""
        step = [in_batch_order(batch) for batch in step]
        index = self._choose_bucket(step)
        bucket = self._buckets[index]
        packed = pack_step(step, bucket, self._capacity.page_size)
        gathers = not self.cluster.is_alone and any(map(_needs_activations, step))

        # Only the host need judge its own guesses, unless they go through recurrent states.
        is_drafted = self.verifier.drafter is not None and any(batch.runs for batch in step)
        resolves_runs = is_drafted or bucket.has_runs
        if resolves_runs:
            packed = pack_runs(step, self.verifier.programs.layout(bucket), packed)

        output = self.execute(RunForward(index, packed, gathers, resolves_runs))
        if output.slot_counts is not None:
            output.slot_counts.copy_to_host_async()
        return LaunchedStep(step, bucket, self.weights.placement, output.activations, output.slot_counts, resolves_runs)

    def sample(self, launched: LaunchedStep) -> None:
        """Starts the sampler of the step that was launched last, with the requests' masks as they are now."""
        step = launched.step
        if not any(map(_samples, step)):
            return  # the middle of a prompt, or a request for logits or an embedding

        biases = pack_biases(step, launched.bucket)
        banned = pack_banned(step, launched.bucket)
        stages = Stages.ALL
        if len(self._sampler_stages) > 1:
            settings = []
            for batch in step:
                settings += [request.settings for request in batch.sequences]
            stages = stages_for(settings, has_biases_or_bans=biases is not None or banned is not None)

        launched.sampled = self.execute(RunSampler(int(stages), biases, banned))
        for array in jax.tree.leaves(launched.sampled):
            array.copy_to_host_async()  # so the copy follows the sampler at once, and not the host's asking

    def accept(self, launched: LaunchedStep) -> None:
        """Starts what follows the sampler in a step with runs, which must be settled, or with a drafter."""
        if self.verifier.drafter is not None:
            for order in self.verifier.drafter.feeds(launched.step, resolves_runs=launched.resolves_runs):
                self.execute(order)
        if not launched.resolves_runs:
            return

        drafted = [[run for run in batch.runs if run.depth] for batch in launched.step]
        runs = list(itertools.chain(*drafted))
        depth = max((run.depth for run in runs), default=0)
        is_greedy = all(run.sequence.options.temperature == 0 for run in runs)
        cuts = pack_cuts(launched.step, launched.bucket)
        launched.guesses = self.execute(AcceptRuns(cuts, depth, max(map(len, drafted)), is_greedy))
        if launched.guesses is not None:
            launched.guesses.copy_to_host_async()

    def copy_request_slots(self, copies: list[list[RequestSlotCopy]]) -> None:
        """Makes each data row's copies, in order. One launch makes the next copy of every row."""
        for next_copies in itertools.zip_longest(*copies, fillvalue=_NO_COPY):
            packed = pack_copies(next_copies, self._capacity.pages_per_sequence, has_window=self._has_window)
            self.execute(CopyRequestSlots(packed))

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        """Runs the output head on final hidden states [tokens, hidden], and waits for the logits [tokens, vocab]."""
        self._offload.check_on_devices()
        parts: list[np.ndarray] = []
        for tile in self._head_tiles(hidden):
            logits = self.execute(ComputeLogits(tile))  # [rows, HEAD_ROWS, vocab]
            parts.extend(np.asarray(logits))
        return np.concatenate(parts)[: len(hidden)]

    def scores(self, given: GivenTokens[np.ndarray]) -> TokenScores[np.ndarray]:
        """As `logits`, but only the scores of the given tokens reach the host."""
        tiles = zip(*map(self._head_tiles, given), strict=True)
        parts = jax.device_get([self.execute(ComputeScores(*tile)) for tile in tiles])  # each [rows, HEAD_ROWS, ...]
        return jax.tree.map(lambda *arrays: np.concatenate(np.concatenate(arrays))[: len(given.hidden)], *parts)

    def warm_up(self) -> None:
        """Has every process compile every program, and waits for them all."""
        self.execute(WarmUp())

    def recover(self, error: Exception) -> None:
        """Has the next step start from a blank cache, since the one that failed may have consumed the old one.

        A job on many hosts cannot recover, and ends.
        """
        self._state = None
        self.verifier.forget()
        if self.host_store is not None:
            self.host_store.forget()
        self.cluster.fail(error)

    # What every process runs

    def follow(self) -> None:
        """Executes the orders of process 0, until its engine is closed."""
        for order in self.cluster.orders():
            self.execute(order)
        self.close()

    @overload
    def execute(self, order: RunForward) -> ForwardOutput: ...
    @overload
    def execute(self, order: RunSampler) -> SamplerOutput: ...
    @overload
    def execute(self, order: AcceptRuns) -> jax.Array | None: ...
    @overload
    def execute(self, order: SetSleep) -> str | None: ...
    @overload
    def execute(self, order: Order) -> object: ...

    def execute(self, order: Order) -> object:
        """Carries out an order in this process. Process 0 first sends it to the others, which then call this too."""
        if self.cluster.is_leader:
            self.cluster.send(order)

        match order:
            case RunForward():
                return self._run_forward(order)
            case RunSampler():
                return self._run_sampler(order)
            case AcceptRuns():
                self._state, guesses = self.verifier.accept(order, self._current_state())
                return guesses
            case FeedDrafter():
                self._state = self.verifier.feed(order, self._current_state())
            case CopyRequestSlots():
                copy = self._compiled.copy()
                self._state = copy(self._current_state(), self._put(order.packed_copies))
            case SaveToHost() | FetchFromHost() | WriteFetched():
                assert self.host_store is not None
                self._state = self.host_store.execute(order, self._current_state())
            case ComputeLogits():
                head = self._compiled.head()
                return head(self.weights.arrays, self._put(order.hidden))
            case ComputeScores():
                given = jax.tree.map(self._put, GivenTokens(**vars(order)))
                score = self._compiled.scores()
                return score(self.weights.arrays, given)
            case WarmUp():
                self._warm_up()
            case CommitChange():
                self.weights.commit()
            case MoveExperts():
                return self.weights.move_experts(order.layers, order.physical_to_logical)
            case SetSleep():
                return self._set_sleep(order)
            # Process 0 sends these two from `LiveWeights`, where a caller's thread does its own part.
            case StageChange():
                self.weights.stage_as_follower(order)
            case DiscardChange():
                self.weights.discard_as_follower()
            case CallModel():  # process 0 sends it from `ModelCalls.lead`, which has the arrays
                self.model_calls.follow(order)
            case _:
                assert_never(order)
        return None

    def close(self) -> None:
        """Waits for the devices, then lets go of everything on them."""
        self._free_cache()
        self.compiler.compiled.clear()
        self._offload.close()
        self.weights.close()
        if self.host_store is not None:
            self.host_store.close()
        self.cluster.close()

    def _warm_up(self) -> None:
        buckets = [bucket for bucket in self._buckets if self._speculates or not bucket.has_runs]
        self._compiled.warm_up(buckets, self._sampler_stages, gathers=not self.cluster.is_alone)
        self.verifier.warm_up(buckets)
        self.weights.warm_up()
        if self.host_store is not None:
            self.host_store.warm_up()
        self.cluster.wait_for_followers()  # or a step would wait for their compiling, and seem to hang

    def _set_sleep(self, order: SetSleep) -> str | None:
        """Returns why it failed, if it did. No collective is involved, so one process's failure stalls no other."""
        problem = None
        try:
            if order.frees_cache:
                self._free_cache()
            if order.offloads_weights:
                self._offload.to_host()
            else:
                self._offload.to_devices()
            if not order.frees_cache:
                self._state = jax.block_until_ready(self._current_state())
        except (MemoryError, jax.errors.JaxRuntimeError) as error:
            problem = one_line(error)
        if not self.cluster.is_leader:
            self.cluster.send(StageReply(order.ticket, problem, samples={}))
        return problem

    def _free_cache(self) -> None:
        with suppress(jax.errors.JaxRuntimeError):  # nobody is left to hear of the last step's failure
            jax.block_until_ready(self._state)
        self._state = None
        self._sampler_input = None
        self._blank_extras.clear()
        self.verifier.forget()
        if self.host_store is not None:
            self.host_store.free()

    def _choose_bucket(self, step: Step) -> int:
        """The index of the smallest bucket that holds every row's batch."""
        tokens = max(batch.token_count for batch in step)
        has_adapters = bool(self.weights.adapter_pool.factors) and any(map(_uses_adapters, step))
        has_runs = self._is_recurrent and any(run.count for batch in step for run in batch.runs)
        for index, bucket in enumerate(self._buckets):
            if bucket.tokens >= tokens and (bucket.has_adapters, bucket.has_runs) == (has_adapters, has_runs):
                return index
        raise AssertionError(f"no bucket holds {tokens} tokens")

    def _run_forward(self, order: RunForward) -> ForwardOutput:
        bucket = self._buckets[order.bucket_index]
        program = self._compiled.forward(bucket)
        factors = self.weights.adapter_pool.factors if bucket.has_adapters else None
        state = self._current_state()
        packed = self._put(order.packed_input)
        if order.resolves_runs:
            state, packed = self.verifier.resolve(bucket, state, packed)
        output = program(self.weights.arrays, factors, state, packed)
        self.verifier.note_forward(bucket, packed, output)
        self._state = output.state
        self._sampler_input = output.sampler_input

        if order.gathers:
            gather = self._compiled.gather(bucket)
            return output._replace(activations=gather(output.activations))
        return output

    def _run_sampler(self, order: RunSampler) -> SamplerOutput:
        state = self._state
        inputs = self._sampler_input
        self._sampler_input = None
        assert state is not None and inputs is not None

        sequences = inputs.request_slots.shape[1]
        if sequences not in self._blank_extras:
            shapes = self._programs.sampler_extras(sequences)
            self._blank_extras[sequences] = [self._put(np.zeros(shape.shape, shape.dtype)) for shape in shapes]
        biases, banned = self._blank_extras[sequences]
        if order.biases is not None:
            biases = self._put(order.biases)
        if order.banned is not None:
            banned = self._put(order.banned)

        program = self._compiled.sampler(sequences, Stages(order.stages))
        last_tokens, output = program(state.last_tokens, state.page_table, state.history, inputs, biases, banned)
        self._state = state._replace(last_tokens=last_tokens)
        self.verifier.note_sampled(output.tokens)
        return output

    def _current_state(self) -> DeviceState[jax.Array]:
        """The state that the last program left, or a blank one after a failure."""
        if self._state is not None:
            return self._state
        make_blank_state = self._compiled.blank_state()
        return make_blank_state()

    def _head_tiles(self, array: np.ndarray) -> np.ndarray:
        """Cuts [tokens, ...] into [launches, rows, HEAD_ROWS, ...]. The last token is repeated as padding."""
        padding = -len(array) % (self._rows * HEAD_ROWS)
        padded = np.concatenate([array, array[-1:].repeat(padding, axis=0)])
        return padded.reshape(-1, self._rows, HEAD_ROWS, *array.shape[1:])

    def _put(self, rows: np.ndarray) -> jax.Array:
        """Sends each data row its part of an array [rows, ...]."""
        return put(rows, self._programs.by_row)


def _samples(batch: RowBatch[Request]) -> bool:
    return bool(batch.decodes.sequences) or any(chunk.samples for chunk in batch.chunks)


def _uses_adapters(batch: RowBatch[Request]) -> bool:
    return any(request.rank_range for request in batch.sequences)


def _needs_activations(batch: RowBatch[Request]) -> bool:
    return any(chunk.sequence.needs_activations for chunk in batch.chunks)
