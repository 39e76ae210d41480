"""A drafter's programs, with the shapes and shardings of their arguments.

One launch makes one guess for every sequence, and the launches of a step are queued without any wait between them. So
the programs do not depend on the depth, which a GPU could not read from an argument without asking its host.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, ShapeDtypeStruct
from jax.stages import Lowered

from moemesh.engine.cache.buffers import DeviceState
from moemesh.engine.requests.sampling_settings import SETTINGS_WORDS
from moemesh.engine.step.drafting import Guessing, fill_head, fill_model, guess_next, start_guessing
from moemesh.engine.step.forward import add_row_axis
from moemesh.engine.step.inputs import SMALLEST_GPU_BUCKET, Bucket
from moemesh.engine.step.programs import Programs, shardings_of
from moemesh.engine.step.run_programs import DraftInput, RunPrograms
from moemesh.engine.step.sampler import Stages
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter
from moemesh.model.heads.head import DraftHead
from moemesh.model.layer_stack import Cache

_GUESS_SIZES = (1, 4, 16, 64, 256)  # sequences


class DraftPrograms:
    """As `Programs`. Each takes the state without its `draft_cache`, and consumes that cache as an argument apart.

    Args:
        sequences: the most that any bucket has.
    """

    def __init__(self, programs: Programs, drafter: Drafter, most_guesses: int, sequences: int) -> None:
        self._programs = programs
        self._runs = RunPrograms(programs, most_guesses)
        self._sequences = max(sequences, SMALLEST_GPU_BUCKET)  # the room in a `Guessing`
        self._state_width = drafter.state_width if isinstance(drafter, DraftHead) else None
        self.is_recurrent = drafter.is_recurrent
        self._state = without_caches(programs.state)
        self._cache = programs.state.draft_cache

        self._graph, variables = nnx.split(drafter)
        self._structure = jax.tree.structure(variables)
        weights = jax.tree.leaves(variables, is_leaf=lambda node: isinstance(node, nnx.Variable))
        self._weights = [programs.abstract(weight.buffer) for weight in weights]

    def lower_head_fill(self, bucket: Bucket) -> Lowered:
        """Adds a step of the model to a head's cache."""
        programs = self._programs

        def fill(
            model_weights: list[Array],
            weights: list[Array],
            cache: Cache,
            state: DeviceState[Array],
            packed: Array,
            model_states: Array,
            next_tokens: Array,
        ) -> Cache:
            head = self._drafter(weights)
            assert isinstance(head, DraftHead)
            state = state._replace(draft_cache=cache)
            inputs = bucket.unpack(packed[0])
            return fill_head(head, programs.model(model_weights), state, inputs, model_states[0], next_tokens[0])

        step = self._runs.draft_input(bucket)
        of_step = (step.packed, step.hidden, step.accepted.next_tokens)
        arguments = (programs.weights, self._weights, self._cache, self._state, *of_step)
        return programs.lower(fill, arguments, shardings_of(self._cache), donate=(2,))

    def lower_model_fill(self, bucket: Bucket) -> Lowered:
        """Adds what `pack_step` made to a draft model's cache."""

        def fill(weights: list[Array], cache: Cache, state: DeviceState[Array], packed: Array) -> Cache:
            drafter = self._drafter(weights)
            assert isinstance(drafter, Decoder)
            return fill_model(drafter, state._replace(draft_cache=cache), bucket.unpack(packed[0]))

        arguments = (self._weights, self._cache, self._state, self._programs.rows_of((bucket.packed_length,)))
        return self._programs.lower(fill, arguments, shardings_of(self._cache), donate=(1,))

    def lower_start(self, bucket: Bucket) -> Lowered:
        """Turns an accepted step into the input of the first guess, whose shapes are the same for all buckets."""

        def start(step: DraftInput[Array]) -> Guessing[Array]:
            step = jax.tree.map(lambda array: array[0], step)
            model_states = None if self._state_width is None else step.hidden
            guessing = start_guessing(
                bucket.unpack(step.packed), step.accepted, model_states, self._sequences, is_recurrent=self.is_recurrent
            )
            return add_row_axis(guessing)

        return self._programs.lower(start, (self._runs.draft_input(bucket),), self._programs.by_row)

    def lower_guess(self, sequences: int, stages: Stages, takes_in_kept: bool = False) -> Lowered:
        """Makes the next guess. It consumes the cache, the `Guessing` and the table, and gives that table twice."""
        programs = self._programs

        def guess(
            model_weights: list[Array],
            weights: list[Array],
            cache: Cache,
            guessing: Guessing[Array],
            table: Array,
            state: DeviceState[Array],
        ) -> tuple[Cache, Guessing[Array], Array, Array]:
            guessing, cache, table = guess_next(
                self._drafter(weights),
                programs.model(model_weights),
                state._replace(draft_cache=cache),
                jax.tree.map(lambda array: array[0], guessing),
                table,
                sequences=sequences,
                sampled_vocab=programs.sampled_vocab,
                stages=stages,
                takes_in_kept=takes_in_kept,
            )
            return cache, add_row_axis(guessing), table, table

        table = self._runs.slot_state.guesses
        arguments = (programs.weights, self._weights, self._cache, self._guessing(), table, self._state)
        results = (shardings_of(self._cache), programs.by_row, programs.by_row, programs.for_host)
        return programs.lower(guess, arguments, results, donate=(2, 3, 4))

    def _guessing(self) -> Guessing[ShapeDtypeStruct]:
        rows_of = self._programs.rows_of
        each = rows_of((self._sequences,))
        before = each if self._state_width is None else rows_of((self._sequences, self._state_width), jnp.float32)
        settings = rows_of((self._sequences, SETTINGS_WORDS))
        return Guessing(rows_of(()), each, each, settings, each, each, before)

    def _drafter(self, weights: list[Array]) -> Drafter:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, weights))


def guess_sizes(most_sequences: int, *, is_gpu: bool) -> list[int]:
    """The numbers of sequences to which guesses are padded, each with a program of its own."""
    sizes = [size for size in _GUESS_SIZES if size < most_sequences] + [most_sequences]
    return sorted({max(size, SMALLEST_GPU_BUCKET if is_gpu else 1) for size in sizes})


def without_caches[Leaf](state: DeviceState[Leaf]) -> DeviceState[Leaf]:
    """The small arrays of a state, which a drafter only reads."""
    return state._replace(cache=None, draft_cache=None)
