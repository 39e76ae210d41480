"""Turns the scheduler's batches into orders."""

import itertools

import jax
import numpy as np

from moemesh.engine.hosts.orders import (
    AcceptRuns,
    ComputeLogits,
    ComputeScores,
    CopyRequestSlots,
    RunForward,
    RunSampler,
    WarmUp,
)
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.loop.executor import Executor
from moemesh.engine.loop.host_store import HostStore
from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.loop.verifier import DeviceDrafter
from moemesh.engine.planning.sizing import Sizes
from moemesh.engine.requests.prompt_scores import GivenTokens, TokenScores
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.request_slots import RequestSlotCopy
from moemesh.engine.scheduling.sequences import NO_REQUEST_SLOT, RowBatch
from moemesh.engine.step.batch_invariance import smallest_cpu_bucket
from moemesh.engine.step.compiler import Compiler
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
from moemesh.engine.step.sampler import Stages, stages_for

_NO_COPY = RequestSlotCopy(NO_REQUEST_SLOT, NO_REQUEST_SLOT, [], [])


class ModelRunner(Executor):
    """An executor that also gives orders, with the methods here. Only process 0 calls those; the others `follow`."""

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
        self._capacity = sizes.capacity
        self._rows = compiler.programs.shape.rows

        is_gpu = compiler.programs.kernels.static_loops
        smallest = SMALLEST_GPU_BUCKET if is_gpu else smallest_cpu_bucket(weights.model)
        self._has_window = weights.model.window is not None
        self._is_recurrent = weights.model.is_recurrent
        buckets = make_buckets(
            sizes.step_tokens,
            sizes.entries,
            has_adapters=sizes.lora_rank > 0,
            has_window=self._has_window,
            is_recurrent=self._is_recurrent,
            smallest=smallest,
        )
        super().__init__(weights, compiler, buckets, drafter, host_store=host_store, speculates=speculates)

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

    def _choose_bucket(self, step: Step) -> int:
        """The index of the smallest bucket that holds every row's batch."""
        tokens = max(batch.token_count for batch in step)
        has_adapters = bool(self.weights.adapter_pool.factors) and any(map(_uses_adapters, step))
        has_runs = self._is_recurrent and any(run.count for batch in step for run in batch.runs)
        for index, bucket in enumerate(self._buckets):
            if bucket.tokens >= tokens and (bucket.has_adapters, bucket.has_runs) == (has_adapters, has_runs):
                return index
        raise AssertionError(f"no bucket holds {tokens} tokens")

    def _head_tiles(self, array: np.ndarray) -> np.ndarray:
        """Cuts [tokens, ...] into [launches, rows, HEAD_ROWS, ...]. The last token is repeated as padding."""
        padding = -len(array) % (self._rows * HEAD_ROWS)
        padded = np.concatenate([array, array[-1:].repeat(padding, axis=0)])
        return padded.reshape(-1, self._rows, HEAD_ROWS, *array.shape[1:])


def _samples(batch: RowBatch[Request]) -> bool:
    return bool(batch.decodes.sequences) or any(chunk.samples for chunk in batch.chunks)


def _uses_adapters(batch: RowBatch[Request]) -> bool:
    return any(request.rank_range for request in batch.sequences)


def _needs_activations(batch: RowBatch[Request]) -> bool:
    return any(chunk.sequence.needs_activations for chunk in batch.chunks)
