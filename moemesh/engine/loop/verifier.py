"""Launches what a step with runs adds on the devices, and keeps what one such step leaves for the next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.hosts.orders import AcceptRuns, FeedDrafter
from moemesh.engine.step.compiler import Compiler
from moemesh.engine.step.forward import ForwardOutput
from moemesh.engine.step.inputs import Bucket, Step
from moemesh.engine.step.run_programs import DraftInput, RunPrograms
from moemesh.engine.step.runs import SlotState, Tables
from moemesh.sharding.mesh import owned, put
from moemesh.type_aliases import PyTree


class Drafted(NamedTuple):
    state: DeviceState[jax.Array]
    guesses: jax.Array  # the new `SlotState.guesses`
    for_host: jax.Array | None  # a copy of it, with the sharding `Programs.for_host`; None if nothing was guessed


class PlainStep(NamedTuple):
    """A step without runs, after its forward pass."""

    bucket: Bucket
    packed: jax.Array
    hidden: jax.Array  # as in `DraftInput`


class DeviceDrafter(Protocol):
    """Guesses on the devices. Every process calls it alike."""

    @property
    def most_guesses(self) -> int:
        """That it makes for one sequence at once."""

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        """Compiles its programs for these buckets."""

    def feeds(self, step: Step, *, resolves_runs: bool) -> Iterator[FeedDrafter]:
        """Only process 0 asks, after each step's sampler: the orders that bring the drafter's cache up to date."""

    def feed(self, order: FeedDrafter, state: DeviceState[jax.Array], step: PlainStep | None) -> DeviceState[jax.Array]:
        """Carries out one of those orders. It may consume `state`."""

    def draft(
        self,
        bucket: Bucket,
        order: AcceptRuns,
        state: DeviceState[jax.Array],
        guesses: jax.Array,
        step: DraftInput[jax.Array],
    ) -> Drafted:
        """Launches its programs, and waits for none. It may consume `state` and `guesses`.

        Args:
            order: with a depth of 0, it has only to add the step's tokens to its cache.
            guesses: as in `SlotState`. Those of the sequences that it does not guess for must stay as they are.
        """


class _OpenStep(NamedTuple):
    """A step between its forward pass and its acceptance."""

    bucket: Bucket
    packed: jax.Array  # as the host sent it
    resolved: jax.Array
    hidden: jax.Array | None = None
    pending: PyTree = None
    sampled: jax.Array | None = None


class Verifier:
    """A part of `Executor`, which every process has. Each method takes the state, and returns the new one."""

    def __init__(self, compiler: Compiler, drafter: DeviceDrafter | None) -> None:
        self.drafter = drafter
        self.programs = RunPrograms(compiler.programs, 0 if drafter is None else drafter.most_guesses)
        self._compiler = compiler
        self._slots: SlotState[jax.Array] | None = None  # its `last_tokens` are stale: the state has those
        self._open: _OpenStep | None = None
        self._plain: PlainStep | None = None  # the latest step, if it had no runs and there is a drafter
        self._zeros: dict[tuple[int, bool], jax.Array] = {}

    def warm_up(self, buckets: Sequence[Bucket]) -> None:
        for bucket in buckets:
            if self.drafter is not None or bucket.has_runs:
                self._resolve_program(bucket)
                self._accept_program(bucket)
        if self.drafter is not None:
            self.drafter.warm_up(buckets)

    def forget(self) -> None:
        """Lets go of everything on the devices, as when the cache is freed or lost."""
        self._slots = None
        self._open = None
        self._plain = None
        self._zeros.clear()

    def resolve(
        self, bucket: Bucket, state: DeviceState[jax.Array], packed: jax.Array
    ) -> tuple[DeviceState[jax.Array], jax.Array]:
        """Opens a step. Also returns the input of its forward pass."""
        tables = Tables(state.page_table, state.window_table)
        tables, resolved = self._resolve_program(bucket)(tables, self._slot_state(state), packed)
        self._open = _OpenStep(bucket, packed, resolved)
        return state._replace(page_table=tables.page_table, window_table=tables.window_table), resolved

    def note_forward(self, bucket: Bucket, packed: jax.Array, output: ForwardOutput) -> None:
        hidden = output.activations.hidden if output.head_states is None else output.head_states
        self._plain = None
        if self._open is not None:
            self._open = self._open._replace(hidden=hidden, pending=output.pending)
        elif self.drafter is not None:
            self._plain = PlainStep(bucket, packed, hidden)

    def feed(self, order: FeedDrafter, state: DeviceState[jax.Array]) -> DeviceState[jax.Array]:
        assert self.drafter is not None
        return self.drafter.feed(order, state, self._plain)

    def note_sampled(self, tokens: jax.Array) -> None:
        if self._open is not None:
            self._open = self._open._replace(sampled=tokens)

    def accept(
        self, order: AcceptRuns, state: DeviceState[jax.Array]
    ) -> tuple[DeviceState[jax.Array], jax.Array | None]:
        """Closes the open step, and has the drafter guess. Also returns any new guesses, as `Drafted.for_host`."""
        step = self._open
        self._open = None
        assert step is not None and step.hidden is not None
        bucket = step.bucket

        sampled = self._blank(bucket, for_host=True) if step.sampled is None else step.sampled
        cuts = self._blank(bucket) if order.cuts is None else put(order.cuts, self._compiler.programs.by_row)
        cache = state.cache if bucket.has_runs else None
        program = self._accept_program(bucket)
        slots = self._slot_state(state)
        slots, cache, accepted = program(slots, cache, step.pending, step.packed, step.resolved, sampled, cuts)
        self._slots = slots
        state = state._replace(last_tokens=slots.last_tokens, cache=cache if bucket.has_runs else state.cache)
        if self.drafter is None:
            return state, None

        draft_input = DraftInput(step.resolved, step.hidden, accepted)
        drafted = self.drafter.draft(bucket, order, state, slots.guesses, draft_input)
        self._slots = slots._replace(guesses=drafted.guesses)
        return drafted.state, drafted.for_host

    def _slot_state(self, state: DeviceState[jax.Array]) -> SlotState[jax.Array]:
        if self._slots is None:
            self._slots = SlotState._make(
                owned(put(np.zeros(shape.shape, shape.dtype), shape.sharding)) for shape in self.programs.slot_state
            )
        return self._slots._replace(last_tokens=state.last_tokens)

    def _blank(self, bucket: Bucket, *, for_host: bool = False) -> jax.Array:
        """int32 [rows, sequences]: zeros, which are sent to the devices only once."""
        key = (bucket.sequences, for_host)
        if key not in self._zeros:
            programs = self._compiler.programs
            zeros = np.zeros((programs.shape.rows, bucket.sequences), np.int32)
            self._zeros[key] = put(zeros, programs.for_host if for_host else programs.by_row)
        return self._zeros[key]

    def _resolve_program(self, bucket: Bucket) -> jax.stages.Compiled:
        return self._compiler.get(f"the start of {bucket.tokens}-token runs", self.programs.lower_resolve, bucket)

    def _accept_program(self, bucket: Bucket) -> jax.stages.Compiled:
        name = f"the end of {bucket.tokens}-token runs"
        if bucket.has_runs:
            name += " on recurrent states"
        return self._compiler.get(name, self.programs.lower_accept, bucket)
