"""Owns the cache on the devices, and launches every program that uses it."""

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
from moemesh.engine.loop.verifier import DeviceDrafter, Verifier
from moemesh.engine.requests.prompt_scores import GivenTokens
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.forward import ForwardOutput
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.sampler import SamplerInput, SamplerOutput, Stages
from moemesh.errors import one_line
from moemesh.sharding.mesh import put


class Executor:
    """Carries out orders on this process's devices. Every process has one, and all get the same orders.

    It is not thread-safe. In process 0, only the engine's thread calls it.

    Args:
        speculates: whether requests guess by default, so that a warm-up should compile what only guesses need.
    """

    def __init__(
        self,
        weights: LiveWeights,
        compiler: Compiler,
        buckets: list[Bucket],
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
        self._buckets = buckets
        self._sampler_stages = list(Stages) if compiler.programs.kernels.static_loops else [Stages.ALL]

        self._blank_extras: dict[int, list[jax.Array]] = {}  # zero biases and masks, for each number of sequences
        self._sampler_input: SamplerInput | None = None  # from the forward pass that awaits its sampler
        self._state: DeviceState[jax.Array] | None = None  # stays so in a sleep, after a failure, and once closed
        self._state = self._current_state()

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

    def recover(self, error: Exception) -> None:
        """Has the next step start from a blank cache, since the one that failed may have consumed the old one.

        A job on many hosts cannot recover, and ends.
        """
        self._state = None
        self.verifier.forget()
        if self.host_store is not None:
            self.host_store.forget()
        self.cluster.fail(error)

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

    def _put(self, rows: np.ndarray) -> jax.Array:
        """Sends each data row its part of an array [rows, ...]."""
        return put(rows, self._programs.by_row)
