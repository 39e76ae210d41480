"""The delta rule in plain JAX: token by token (the recurrent form), and a tile at a time (the chunked form)."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels.delta_rule.base import DeltaInputs
from moemesh.kernels.rounding import ceil_div
from moemesh.kernels.runs import is_run
from moemesh.kernels.sequences import Sequences

TILE = 16  # tokens; a tile holds a decay for every pair of them and every channel

# Takes a sequence's index, its state and the batch's outputs. Returns the last two, after the sequence's tokens.
type RunSequence = Callable[[Array, Array, Array], tuple[Array, Array]]

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def by_tokens(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, corrects: bool, has_runs: bool
) -> tuple[Array, Array]:
    """`api.delta_rule` for a CPU.

    Tiles would round according to where the batch cuts a prompt, which the batch's other members decide.
    """

    def run_token(token: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, outputs = carry
        own_inputs = jax.tree.map(lambda x: x[token], inputs)
        state, output = one_token(state, own_inputs, corrects)
        return state, outputs.at[token].set(output)

    def run_sequence(sequence: Array, state: Array, outputs: Array) -> tuple[Array, Array]:
        first = sequences.query_starts[sequence]
        return lax.fori_loop(first, first + sequences.query_lens[sequence], run_token, (state, outputs))

    is_held = is_run(sequences) if has_runs else None
    return _for_each_sequence(run_sequence, 0, jnp.zeros_like(inputs.v), states, layer, sequences, is_held)


def by_tiles(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, corrects: bool, has_runs: bool
) -> tuple[Array, Array]:
    """`api.delta_rule` for a GPU, which does best to make few launches: all decodes at once, then tiles of chunks."""
    tokens = len(inputs.q)
    tile_size = min(tokens, TILE)
    padded = jax.tree.map(lambda x: jnp.pad(x, ((0, tile_size), (0, 0), (0, 0))), inputs)

    def run_chunk(sequence: Array, state: Array, outputs: Array) -> tuple[Array, Array]:
        query_len = sequences.query_lens[sequence]

        def run_tile(tile: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            state, outputs = carry
            # A chunk's last tile runs on into the next chunk, which then overwrites those outputs.
            first = sequences.query_starts[sequence] + tile * tile_size
            is_in_chunk = (tile * tile_size + jnp.arange(tile_size) < query_len)[:, None, None]

            def take_tile(x: Array) -> Array:
                rows = lax.dynamic_slice_in_dim(x, first, tile_size)
                return jnp.where(is_in_chunk, rows, 0).swapaxes(0, 1)  # [heads, tile_size, ...]

            state, output = _many_tokens(state, jax.tree.map(take_tile, padded), corrects)
            return state, lax.dynamic_update_slice_in_dim(outputs, output.swapaxes(0, 1), first, 0)

        return lax.fori_loop(0, ceil_div(query_len, tile_size), run_tile, (state, outputs))

    decode = _all_runs if has_runs else all_decodes
    decoded, states = decode(inputs, states, layer, sequences, corrects)
    outputs = jnp.zeros_like(padded.v).at[: len(decoded)].set(decoded)
    if tokens > 1:
        outputs, states = _for_each_sequence(run_chunk, sequences.decode_count, outputs, states, layer, sequences)
    return outputs[:tokens], states


def whole_sequence(inputs: DeltaInputs, states: Array, layer: Array | int, corrects: bool) -> Array:
    """The outputs, in a form that has a gradient. The batch is one sequence, which starts from the first state."""
    tile_size = min(len(inputs.q), TILE)

    def in_tiles(x: Array) -> Array:
        return x.reshape(-1, tile_size, *x.shape[1:]).swapaxes(1, 2)  # [tiles, heads, tile_size, ...]

    tiles = jax.tree.map(in_tiles, inputs)
    # The backward pass keeps each tile's first state, and computes the decays of all its pairs of tokens again.
    run_tile = jax.checkpoint(partial(_many_tokens, corrects=corrects), prevent_cse=False)
    _, outputs = lax.scan(run_tile, states[layer, 0], tiles)
    return outputs.swapaxes(1, 2).reshape(inputs.v.shape)


def all_decodes(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, corrects: bool
) -> tuple[Array, Array]:
    """Runs the decodes with no loop. Returns outputs [sequences, heads, value], zeros past them, and the states."""
    max_sequences = len(sequences.request_slots)
    is_decode = jnp.arange(max_sequences) < sequences.decode_count
    is_new = (sequences.seq_lens == 1)[:, None, None, None]
    own_states = jnp.where(is_new, 0, states[layer, sequences.request_slots])  # [sequences, heads, key, value]
    own_inputs = jax.tree.map(lambda x: x[:max_sequences], inputs)
    own_states, outputs = jax.vmap(partial(one_token, corrects=corrects))(own_states, own_inputs)

    request_slots = jnp.where(is_decode, sequences.request_slots, -1)
    states = states.at[layer, request_slots].set(own_states, mode="drop", wrap_negative_indices=False)
    return jnp.where(is_decode[:, None, None], outputs, 0), states


def _all_runs(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, corrects: bool
) -> tuple[Array, Array]:
    """As `all_decodes`, where some are runs: the first entry of each, then the second of each, and so on."""
    max_sequences = len(sequences.request_slots)
    lengths = jnp.where(jnp.arange(max_sequences) < sequences.decode_count, sequences.query_lens, 0)

    def run_entries(depth: Array | int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        own_states, outputs = carry
        tokens = jnp.where(depth < lengths, sequences.query_starts + depth, -1)  # [sequences]
        own_inputs = jax.tree.map(lambda x: x[tokens], inputs)
        own_states, own_outputs = jax.vmap(partial(one_token, corrects=corrects))(own_states, own_inputs)
        return own_states, outputs.at[tokens].set(own_outputs, mode="drop", wrap_negative_indices=False)

    is_new = (sequences.seq_lens == sequences.query_lens)[:, None, None, None]
    own_states = jnp.where(is_new, 0, states[layer, sequences.request_slots])  # [sequences, heads, key, value]
    own_states, outputs = run_entries(0, (own_states, jnp.zeros_like(inputs.v[:max_sequences])))
    lone_slots = jnp.where(lengths == 1, sequences.request_slots, -1)
    states = states.at[layer, lone_slots].set(own_states, mode="drop", wrap_negative_indices=False)
    _, outputs = lax.fori_loop(1, lengths.max(), run_entries, (own_states, outputs))
    return outputs, states


def _for_each_sequence(
    run: RunSequence,
    first: Array | int,
    outputs: Array,
    states: Array,
    layer: Array | int,
    sequences: Sequences,
    is_held: Array | None = None,
) -> tuple[Array, Array]:
    """Runs each sequence from the `first` on, and stores its new state unless it `is_held`. Returns both arrays."""

    def advance(sequence: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        request_slot = sequences.request_slots[sequence]
        is_new = sequences.seq_lens[sequence] == sequences.query_lens[sequence]
        state = jnp.where(is_new, 0, states[layer, request_slot])  # [heads, key, value]
        state, outputs = run(sequence, state, outputs)
        if is_held is not None:
            state = jnp.where(is_held[sequence], states[layer, request_slot], state)
        return outputs, lax.dynamic_update_slice(states, state[None, None], (layer, request_slot, 0, 0, 0))

    return lax.fori_loop(first, sequences.sequence_count, advance, (outputs, states))


def _for_each_head(inputs: DeltaInputs) -> DeltaInputs:
    """Gives each head a copy of its group's q and k. The inputs' first axis counts the heads or the groups."""
    group_size = len(inputs.v) // len(inputs.k)
    q = jnp.repeat(inputs.q, group_size, axis=0)
    k = jnp.repeat(inputs.k, group_size, axis=0)
    return inputs._replace(q=q, k=k)


def one_token(state: Array, inputs: DeltaInputs, corrects: bool) -> tuple[Array, Array]:
    """The rule as it is defined, for inputs [heads, ...]. Returns the state [heads, key, value] and the output."""
    q, k, v, log_decay, beta = _for_each_head(inputs)
    state *= jnp.exp(log_decay)[:, :, None]
    if corrects:
        v -= (k[:, :, None] * state).sum(1)  # [heads, value]
    state += k[:, :, None] * (beta * v)[:, None, :]
    return state, (q[:, :, None] * state).sum(1)


def _many_tokens(state: Array, inputs: DeltaInputs, corrects: bool) -> tuple[Array, Array]:
    """The same for inputs [heads, tokens, ...], as matmuls and one triangular solve for all the corrections.

    In the shapes, t is a token and s is a token up to t.
    """
    q, k, v, log_decay, beta = _for_each_head(inputs)
    tokens = q.shape[1]

    # The decays are summed pair by pair: differences of running sums would lose a small one that follows a large one.
    is_causal = jnp.tri(tokens, dtype=bool)
    is_later = jnp.tri(tokens, k=-1, dtype=bool)
    later_decays = jnp.where(is_later[:, :, None], log_decay[:, :, None], 0)
    between = _einsum("tu,husd->htsd", is_causal.astype(jnp.float32), later_decays)  # from just after s through t
    decayed_keys = jnp.where(is_causal[:, :, None], jnp.exp(between) * k[:, None], 0)  # k[s] as t finds it
    from_start = jnp.exp(between[:, :, 0] + log_decay[:, :1])  # [heads, t, key]: the decay of the incoming state

    if corrects:
        # A token's correction depends on the earlier ones, as far as their keys overlap with its own.
        overlaps = beta * (k[:, :, None] * decayed_keys).sum(-1)  # [heads, t, s]
        recalled = _einsum("htd,hdv->htv", k * from_start, state)
        first_corrections = beta * (v - recalled)  # [heads, t, value], against the incoming state alone
        solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
        # A CUDA graph cannot hold the library's solver, and the host would then test the loops around it.
        written = lax.platform_dependent(overlaps, first_corrections, cpu=solve, default=solve_by_halves)
    else:
        written = beta * v  # [heads, t, value]

    output = _einsum("htd,hdv->htv", q * from_start, state)
    matches = (q[:, :, None] * decayed_keys).sum(-1)  # [heads, t, s]
    output += _einsum("hts,hsv->htv", matches, written)

    decayed_state = from_start[:, -1, :, None] * state
    return decayed_state + _einsum("hsd,hsv->hdv", decayed_keys[:, -1], written), output


def solve_by_halves(lower: Array, right: Array) -> Array:
    """Solves (I + the strictly lower part of `lower` [heads, n, n]) @ x = `right` [heads, n, columns], by matmuls.

    Each round joins the inverses of neighbouring diagonal blocks. A power series would need as few matmuls, but its
    terms grow large and cancel.
    """
    size = lower.shape[1]
    row, column = np.indices((size, size))

    def coupling(block: int) -> Array:
        """The entries that tie each odd diagonal block to the one before it, with zeros elsewhere."""
        is_odd_block = row // block % 2 == 1
        is_previous_block = column // block == row // block - 1
        return jnp.where(is_odd_block & is_previous_block, lower, 0)

    inverse = np.eye(size, dtype=np.float32) - coupling(1)  # of the diagonal blocks of 2 x 2
    block = 2
    while block < size:
        inverse -= _einsum("hab,hbc,hcd->had", inverse, coupling(block), inverse)
        block *= 2
    return _einsum("hts,hsv->htv", inverse, right)
