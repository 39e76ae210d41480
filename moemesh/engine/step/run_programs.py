"""The two small programs that a step with runs has beside its others, and the shapes of what a drafter gets."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.stages import Lowered

from moemesh.engine.step.forward import add_row_axis
from moemesh.engine.step.inputs import Bucket
from moemesh.engine.step.programs import Programs, shardings_of
from moemesh.engine.step.run_inputs import RunLayout
from moemesh.engine.step.runs import Accepted, SlotState, Tables, accept, count_kept, record_pages, resolve
from moemesh.model.runs import commit_runs
from moemesh.type_aliases import PyTree


class DraftInput[Leaf](NamedTuple):
    """A step that has been accepted. Each array has a leading axis of data rows."""

    packed: Leaf  # int32 [rows, packed_length]: for `Bucket.unpack`, with every token, position and place resolved
    hidden: Leaf  # float32 [rows, tokens, hidden]: as in `Activations`, or else `ForwardOutput.head_states`
    accepted: Accepted[Leaf]


@dataclass(frozen=True)
class RunPrograms:
    """As `Programs`. Neither program reads a weight, so the forward programs need know nothing of guesses."""

    programs: Programs
    most_guesses: int  # of the drafter; 0 without one

    @property
    def slot_state(self) -> SlotState[ShapeDtypeStruct]:
        """The shapes. As in `DeviceState`, the first axis has the request slots of all rows."""
        per_slot = self.programs.state.last_tokens
        guesses = per_slot.update(shape=(*per_slot.shape, max(self.most_guesses, 1)))
        return SlotState(per_slot, per_slot, guesses)

    def layout(self, bucket: Bucket) -> RunLayout:
        return RunLayout(bucket, self.most_guesses, page_size=self.programs.state.history.shape[1])

    def draft_input(self, bucket: Bucket) -> DraftInput[ShapeDtypeStruct]:
        """The shapes of what a drafter gets after a step of this bucket."""
        rows_of = self.programs.rows_of
        per_sequence = rows_of((bucket.sequences,))
        is_kept = rows_of((bucket.sequences,), jnp.bool)
        accepted = Accepted(rows_of((bucket.tokens,)), is_kept, per_sequence, per_sequence)
        hidden = rows_of((bucket.tokens, self.programs.head_width), jnp.float32)
        return DraftInput(rows_of((bucket.packed_length,)), hidden, accepted)

    def lower_resolve(self, bucket: Bucket) -> Lowered:
        """Turns what `pack_runs` made into the input of the forward pass. It consumes the tables."""
        layout = self.layout(bucket)

        def resolve_runs(tables: Tables[Array], slots: SlotState[Array], packed: Array) -> tuple[Tables[Array], Array]:
            inputs = bucket.unpack(packed[0])
            runs = layout.unpack(packed[0])
            tables = record_pages(tables, inputs, runs, layout.page_size)
            resolved = resolve(inputs, runs, slots, tables, layout.page_size)
            return tables, jnp.concatenate([field.ravel() for field in jax.tree.leaves(resolved)])[None]

        programs = self.programs
        tables = Tables(programs.state.page_table, programs.state.window_table)
        arguments = (tables, self.slot_state, programs.rows_of((layout.packed_length,)))
        return programs.lower(resolve_runs, arguments, (shardings_of(tables), programs.by_row), donate=(0,))

    def lower_accept(self, bucket: Bucket) -> Lowered:
        """Follows the sampler. It consumes the slots' state, and where the bucket `has_runs` the cache too."""
        layout = self.layout(bucket)
        programs = self.programs

        def accept_runs(
            slots: SlotState[Array],
            cache: PyTree,
            pending: PyTree,
            packed: Array,
            resolved: Array,
            sampled: Array,
            cuts: Array,
        ) -> tuple[SlotState[Array], PyTree, Accepted[Array]]:
            inputs = bucket.unpack(resolved[0])
            runs = layout.unpack(packed[0])
            own_sampled = programs.own_row(sampled)
            kept = count_kept(inputs, runs, own_sampled, cuts[0])
            slots, accepted = accept(inputs, runs, slots, own_sampled, kept)
            if bucket.has_runs:
                cache = commit_runs(programs.model(programs.weights), cache, pending, kept + 1)
            return slots, cache, add_row_axis(accepted)

        cache = programs.state.cache if bucket.has_runs else None
        per_sequence = programs.rows_of((bucket.sequences,))
        packed = programs.rows_of((layout.packed_length,))
        resolved = programs.rows_of((bucket.packed_length,))
        sampled = per_sequence.update(sharding=programs.for_host)
        arguments = (self.slot_state, cache, programs.pending(bucket), packed, resolved, sampled, per_sequence)
        results = (shardings_of(self.slot_state), shardings_of(cache), programs.by_row)
        return programs.lower(accept_runs, arguments, results, donate=(0, 1))
