"""The gated delta rule of Kimi Delta Attention, with a state of fixed size for each sequence.

For each head, with the state S [key, value]:

    S = exp(log_decay)[:, None] * S;    S += beta * outer(k, v - k @ S);    output = q @ S
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.selection import DIFFERENTIABLE, MOSAIC_VERSIONS, XLA
from moemesh.kernels.sequences import Sequences

TILE = 16  # tokens; a tile holds a decay for every pair of them and every channel

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


class DeltaInputs(NamedTuple):
    """All float32. A row of zeros leaves the state as it is."""

    q: Array  # [tokens, heads, key]
    k: Array  # [tokens, heads, key]
    v: Array  # [tokens, heads, value]
    log_decay: Array  # [tokens, heads, key], not above 0
    beta: Array  # [tokens, heads, 1]


def delta_rule(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, *, version: str = XLA
) -> tuple[Array, Array]:
    """The outputs [tokens, heads, value], and `states` [layers, request_slots, heads, key, value] after this batch.

    The outputs of padding are zeros, whatever its inputs are.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.delta_rule.gpu import delta_rule_on_gpu, takes

        if takes(states):
            usage.record("delta_rule", version)
            return delta_rule_on_gpu(inputs, states, layer, sequences, version)
    usage.record("delta_rule", XLA)
    if version == DIFFERENTIABLE:
        tile = min(len(inputs.q), TILE)
        tiles = [x.reshape(-1, tile, *x.shape[1:]).swapaxes(1, 2) for x in inputs]
        _, outputs = lax.scan(lambda state, own: _many_tokens(state, *own), states[layer, 0], tiles)
        return outputs.swapaxes(1, 2).reshape(inputs.v.shape), states
    arguments = inputs, states, layer, sequences
    return lax.platform_dependent(cpu=partial(_by_tokens, *arguments), default=partial(_by_tiles, *arguments))


def _by_tokens(inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences) -> tuple[Array, Array]:
    """For a CPU. Tiles would round according to where the batch cuts a prompt, which its other members decide."""

    def run_token(token: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        state, outputs = carry
        state, output = _one_token(state, *(x[token] for x in inputs))
        return state, outputs.at[token].set(output)

    def run_sequence(sequence: Array, state: Array, outputs: Array) -> tuple[Array, Array]:
        first = sequences.first_query[sequence]
        return lax.fori_loop(first, first + sequences.queries[sequence], run_token, (state, outputs))

    return _advance(run_sequence, 0, jnp.zeros_like(inputs.v), states, layer, sequences)


def _by_tiles(inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences) -> tuple[Array, Array]:
    """For a GPU, which does best to make few launches."""
    tokens = len(inputs.q)
    tile = min(tokens, TILE)
    padded = jax.tree.map(lambda x: jnp.pad(x, ((0, tile), (0, 0), (0, 0))), inputs)

    def run_chunk(sequence: Array, state: Array, outputs: Array) -> tuple[Array, Array]:
        count = sequences.queries[sequence]

        def run_tile(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            # A chunk's last tile runs on into the next chunk, which then overwrites those outputs.
            first = sequences.first_query[sequence] + index * tile
            is_own = (index * tile + jnp.arange(tile) < count)[:, None, None]
            own = (jnp.where(is_own, lax.dynamic_slice_in_dim(x, first, tile), 0) for x in padded)
            state, output = _many_tokens(carry[0], *(x.swapaxes(0, 1) for x in own))
            return state, lax.dynamic_update_slice_in_dim(carry[1], output.swapaxes(0, 1), first, 0)

        return lax.fori_loop(0, -(-count // tile), run_tile, (state, outputs))

    decoded, states = all_decodes(inputs, states, layer, sequences)
    outputs = jnp.zeros_like(padded.v).at[: len(decoded)].set(decoded)
    if tokens > 1:
        outputs, states = _advance(run_chunk, sequences.decodes, outputs, states, layer, sequences)
    return outputs[:tokens], states


def _advance(
    run: Callable[[Array, Array, Array], tuple[Array, Array]],
    first: Array | int,
    outputs: Array,
    states: Array,
    layer: Array | int,
    sequences: Sequences,
) -> tuple[Array, Array]:
    """Calls `run(sequence, state, outputs)` for each sequence from the `first` on, and stores its new state."""

    def advance(sequence: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        outputs, states = carry
        request_slot = sequences.request_slots[sequence]
        is_new = sequences.length[sequence] == sequences.queries[sequence]
        state, outputs = run(sequence, jnp.where(is_new, 0, states[layer, request_slot]), outputs)
        return outputs, lax.dynamic_update_slice(states, state[None, None], (layer, request_slot, 0, 0, 0))

    return lax.fori_loop(first, sequences.size, advance, (outputs, states))


def all_decodes(inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences) -> tuple[Array, Array]:
    """With no loop: the outputs [sequence slots, heads, value], which are zeros past the decodes, and the states."""
    slots = len(sequences.request_slots)
    is_decode = jnp.arange(slots) < sequences.decodes
    own = jnp.where((sequences.length == 1)[:, None, None, None], 0, states[layer, sequences.request_slots])
    own, outputs = jax.vmap(_one_token)(own, *(x[:slots] for x in inputs))
    request_slots = jnp.where(is_decode, sequences.request_slots, -1)
    states = states.at[layer, request_slots].set(own, mode="drop", wrap_negative_indices=False)
    return jnp.where(is_decode[:, None, None], outputs, 0), states


def solve_by_halves(lower: Array, right: Array) -> Array:
    """Solves (I + the strictly lower part of `lower` [heads, n, n]) @ x = `right` [heads, n, columns], by matmuls.

    Each round joins the inverses of neighbouring diagonal blocks. A power series would need as few matmuls, but its
    terms grow large and cancel.
    """
    row, column = np.indices(lower.shape[1:])
    inverse = np.eye(len(row), dtype=np.float32) - jnp.where((row % 2 == 1) & (column == row - 1), lower, 0)
    for size in (2**power for power in range(1, (len(row) - 1).bit_length())):
        joins = (row // size % 2 == 1) & (column // size == row // size - 1)
        inverse -= _einsum("hab,hbc,hcd->had", inverse, jnp.where(joins, lower, 0), inverse)
    return _einsum("hts,hsv->htv", inverse, right)


def _one_token(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    state *= jnp.exp(log_decay)[:, :, None]
    correction = beta * (v - (k[:, :, None] * state).sum(1))  # [heads, value]
    state += k[:, :, None] * correction[:, None, :]
    return state, (q[:, :, None] * state).sum(1)


def _many_tokens(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    """The same for inputs [heads, tokens, ...], as matmuls and one triangular solve for all the corrections."""
    is_causal = jnp.tri(q.shape[1], dtype=bool)
    # Summed pair by pair: differences of running sums would lose a small decay that follows a large one.
    steps = jnp.where(jnp.tri(q.shape[1], k=-1, dtype=bool)[:, :, None], log_decay[:, :, None], 0)
    between = _einsum("tu,husd->htsd", is_causal.astype(jnp.float32), steps)  # from just after s through t
    faded_keys = jnp.where(is_causal[:, :, None], jnp.exp(between) * k[:, None], 0)  # k[s] as t finds it
    from_start = jnp.exp(between[:, :, 0] + log_decay[:, :1])  # [heads, tokens, key]

    overlaps = beta * (k[:, :, None] * faded_keys).sum(-1)  # [heads, t, s]
    surprises = beta * (v - _einsum("htd,hdv->htv", k * from_start, state))
    solve = partial(lax.linalg.triangular_solve, left_side=True, lower=True, unit_diagonal=True)
    # A CUDA graph cannot hold the library's solver, and the host would then test the loops around it.
    corrections = lax.platform_dependent(overlaps, surprises, cpu=solve, default=solve_by_halves)
    output = _einsum("htd,hdv->htv", q * from_start, state)
    output += _einsum("hts,hsv->htv", (q[:, :, None] * faded_keys).sum(-1), corrections)
    return from_start[:, -1, :, None] * state + _einsum("hsd,hsv->hdv", faded_keys[:, -1], corrections), output
