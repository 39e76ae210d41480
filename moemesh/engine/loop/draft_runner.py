"""Launches a drafter's programs: those that keep its cache up with the model's, and those that guess."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.stages import Compiled

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.hosts.orders import AcceptRuns, FeedDrafter
from moemesh.engine.live.drafter import LiveDrafter
from moemesh.engine.live.weights import LiveWeights
from moemesh.engine.loop.verifier import Drafted, PlainStep
from moemesh.engine.planning.sizing import Sizes
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.draft_gaps import DraftGaps, PageGaps, StateGaps, in_launches
from moemesh.engine.scheduling.sequences import Chunk, Decodes, RowBatch
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.draft_programs import DraftPrograms, guess_sizes, without_caches
from moemesh.engine.step.inputs import ON_DEVICE, Bucket, Step, in_batch_order, pack_step
from moemesh.engine.step.run_programs import DraftInput
from moemesh.engine.step.sampler import Stages
from moemesh.model.heads.head import DraftHead
from moemesh.sharding.mesh import put

type State = DeviceState[jax.Array]

_SHORT_FILL = 64  # tokens; a draft model catches up in launches of this size, or of a whole step's
_NONE = np.zeros(0, np.int32)
_NO_DECODES = Decodes[Request]([], request_slots=_NONE, positions=_NONE, pages=_NONE, window_pages=None)


class DraftRunner(ABC):
    """A `DeviceDrafter`. A head and a draft model guess alike, and differ in how their caches are filled."""

    def __init__(self, weights: LiveWeights, compiler: Compiler, sizes: Sizes, most_guesses: int) -> None:
        self.most_guesses = most_guesses
        self._weights = weights
        self._compiler = compiler
        self._programs = DraftPrograms(compiler.programs, self._drafter.module, most_guesses, sizes.entries)

        is_gpu = compiler.programs.kernels.static_loops
        self._guess_sizes = guess_sizes(sizes.sequences, is_gpu=is_gpu)
        self._has_greedy_program = is_gpu  # a CPU's one program skips the stages that no sequence needs

    @abstractmethod
    def feeds(self, step: Step, *, resolves_runs: bool) -> Iterator[FeedDrafter]:
        """In process 0, after each step's sampler: the orders that bring the drafter's cache up to date."""

    @abstractmethod
    def feed(self, order: FeedDrafter, state: State, step: PlainStep | None) -> State:
        """Carries out one of those orders."""

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            self._start_program(bucket)
        for sequences, is_greedy, is_first in itertools.product(self._guess_sizes, (False, True), (False, True)):
            self._guess_program(sequences, is_greedy=is_greedy, is_first=is_first)

    def draft(
        self, bucket: Bucket, order: AcceptRuns, state: State, guesses: jax.Array, step: DraftInput[jax.Array]
    ) -> Drafted:
        if not order.depth:
            return Drafted(state, guesses, None)

        guessing = self._start_program(bucket)(step)
        weights = (self._weights.arrays, self._drafter.arrays)
        tables = without_caches(state)
        cache = state.draft_cache
        for_host = None
        for made in range(order.depth):
            guess = self._guess_program(order.guessing, is_greedy=order.is_greedy, is_first=not made)
            cache, guessing, guesses, for_host = guess(*weights, cache, guessing, guesses, tables)
        return Drafted(state._replace(draft_cache=cache), guesses, for_host)

    @property
    def _drafter(self) -> LiveDrafter:
        """It is not kept here, so that closing the weights frees it."""
        assert self._weights.drafter is not None
        return self._weights.drafter

    def _start_program(self, bucket: Bucket) -> Compiled:
        return self._compiler.get(f"the start of guesses after {bucket.tokens}", self._programs.lower_start, bucket)

    def _guess_program(self, sequences: int, *, is_greedy: bool, is_first: bool) -> Compiled:
        size = next(size for size in self._guess_sizes if size >= sequences)
        takes_in_kept = is_first and self._programs.is_recurrent
        name = f"the first guess for {size}" if takes_in_kept else f"the guess for {size}"
        stages = Stages.FILTERS
        if is_greedy and self._has_greedy_program:
            name += " (greedy)"
            stages = Stages.GREEDY
        return self._compiler.get(name, self._programs.lower_guess, size, stages, takes_in_kept)


class HeadRunner(DraftRunner):
    """A head needs the model's states, which are gone after their step. So it follows every step, even at depth 0."""

    def __init__(self, weights: LiveWeights, compiler: Compiler, sizes: Sizes, most_guesses: int) -> None:
        super().__init__(weights, compiler, sizes, most_guesses)
        self._all_on_device: dict[int, jax.Array] = {}  # the next tokens of a step without runs, for each size

    def feeds(self, step: Step, *, resolves_runs: bool) -> Iterator[FeedDrafter]:
        if not resolves_runs and any(request.most_guesses for batch in step for request in batch.sequences):
            yield FeedDrafter()

    def feed(self, order: FeedDrafter, state: State, step: PlainStep | None) -> State:
        assert step is not None
        tokens = step.bucket.tokens
        if tokens not in self._all_on_device:
            programs = self._compiler.programs
            next_tokens = np.full((programs.shape.rows, tokens), ON_DEVICE, np.int32)
            self._all_on_device[tokens] = put(next_tokens, programs.by_row)
        return self._fill(step.bucket, state, step.packed, step.hidden, self._all_on_device[tokens])

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        super().warm_up(buckets)
        for bucket in buckets:
            self._fill_program(bucket)

    def draft(
        self, bucket: Bucket, order: AcceptRuns, state: State, guesses: jax.Array, step: DraftInput[jax.Array]
    ) -> Drafted:
        state = self._fill(bucket, state, step.packed, step.hidden, step.accepted.next_tokens)
        return super().draft(bucket, order, state, guesses, step)

    def _fill(self, bucket: Bucket, state: State, *of_step: jax.Array) -> State:
        fill = self._fill_program(bucket)
        cache = fill(self._weights.arrays, self._drafter.arrays, state.draft_cache, without_caches(state), *of_step)
        return state._replace(draft_cache=cache)

    def _fill_program(self, bucket: Bucket) -> Compiled:
        return self._compiler.get(f"the head's {bucket.tokens}-token fill", self._programs.lower_head_fill, bucket)


class DraftModelRunner(DraftRunner):
    """A draft model needs only tokens, so it rests while nothing is guessed, and catches up afterwards."""

    def __init__(self, weights: LiveWeights, compiler: Compiler, sizes: Sizes, most_guesses: int) -> None:
        super().__init__(weights, compiler, sizes, most_guesses)
        capacity = sizes.capacity
        self._page_size = capacity.page_size
        self._gaps: list[DraftGaps[Request]] = [
            StateGaps() if self._programs.is_recurrent else PageGaps(capacity.pages, capacity.page_size)
            for _ in range(compiler.programs.shape.rows)
        ]
        lengths = sorted({min(_SHORT_FILL, sizes.step_tokens), sizes.step_tokens})
        self._buckets = [Bucket(tokens, min(tokens, sizes.sequences)) for tokens in lengths]

    def feeds(self, step: Step, *, resolves_runs: bool) -> Iterator[FeedDrafter]:
        largest = self._buckets[-1]
        launches_of_rows = [
            in_launches(gaps.after_step(batch), largest.tokens, largest.sequences)
            for gaps, batch in zip(self._gaps, step, strict=True)
        ]
        for chunks_of_rows in itertools.zip_longest(*launches_of_rows, fillvalue=list[Chunk[Request]]()):
            batches = [in_batch_order(RowBatch(_NO_DECODES, chunks)) for chunks in chunks_of_rows]
            tokens = max(batch.token_count for batch in batches)
            index = next(index for index, bucket in enumerate(self._buckets) if bucket.tokens >= tokens)
            yield FeedDrafter(index, pack_step(batches, self._buckets[index], self._page_size))

    def feed(self, order: FeedDrafter, state: State, step: PlainStep | None) -> State:
        assert order.packed_input is not None
        fill = self._fill_program(self._buckets[order.bucket_index])
        packed = put(order.packed_input, self._compiler.programs.by_row)
        return state._replace(draft_cache=fill(self._drafter.arrays, state.draft_cache, without_caches(state), packed))

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        super().warm_up(buckets)
        for bucket in self._buckets:
            self._fill_program(bucket)

    def _fill_program(self, bucket: Bucket) -> Compiled:
        name = f"the draft model's {bucket.tokens}-token step"
        return self._compiler.get(name, self._programs.lower_model_fill, bucket)


def make_draft_runner(weights: LiveWeights, compiler: Compiler, sizes: Sizes, most_guesses: int) -> DraftRunner | None:
    if weights.drafter is None:
        return None
    kind = HeadRunner if isinstance(weights.drafter.module, DraftHead) else DraftModelRunner
    return kind(weights, compiler, sizes, most_guesses)
