"""The gated delta rule of Kimi Delta Attention, with a state of fixed size for each sequence.

For each head, with the state S [key, value]:

    S = exp(log_decay)[:, None] * S;    S += beta * outer(k, v - k @ S);    output = q @ S
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.selection import DIFFERENTIABLE, XLA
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
    """The outputs [tokens, heads, value], and `states` [layers, seats, heads, key, value] after this batch."""
    tokens = len(inputs.q)
    tile = min(tokens, TILE)
    if version == DIFFERENTIABLE:
        tiles = [x.reshape(-1, tile, *x.shape[1:]).swapaxes(1, 2) for x in inputs]
        _, outputs = lax.scan(lambda state, own: _many_tokens(state, *own), states[layer, 0], tiles)
        return outputs.swapaxes(1, 2).reshape(inputs.v.shape), states
    padded = jax.tree.map(lambda x: jnp.pad(x, ((0, tile), (0, 0), (0, 0))), inputs)

    def run_decode(sequence: Array, state: Array, outputs: Array) -> tuple[Array, Array]:
        state, output = _one_token(state, *(x[sequence] for x in inputs))
        return state, outputs.at[sequence].set(output)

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

    def advance(
        run: Callable[..., tuple[Array, Array]], sequence: Array, carry: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        (outputs, states), seat = carry, sequences.seats[sequence]
        is_new = sequences.length[sequence] == sequences.queries[sequence]
        state, outputs = run(sequence, jnp.where(is_new, 0, states[layer, seat]), outputs)
        return outputs, lax.dynamic_update_slice(states, state[None, None], (layer, seat, 0, 0, 0))

    carry = jnp.zeros_like(padded.v), states
    if version != XLA and (on_gpu := _decodes_on_gpu(inputs, states, layer, sequences, version)):
        carry = carry[0].at[: len(sequences.seats)].set(on_gpu[0]), on_gpu[1]
    else:
        carry = lax.fori_loop(0, sequences.decodes, partial(advance, run_decode), carry)
    if tokens > 1:
        carry = lax.fori_loop(sequences.decodes, sequences.size, partial(advance, run_chunk), carry)
    return carry[0][:tokens], carry[1]


def _decodes_on_gpu(
    inputs: DeltaInputs, states: Array, layer: Array | int, sequences: Sequences, version: str
) -> tuple[Array, Array] | None:
    from moemesh.kernels.delta_rule_gpu import decode_on_gpu, takes

    if not takes(states):
        return None
    outputs, states = decode_on_gpu(inputs, states, layer, sequences, version)
    return jnp.where(jnp.arange(len(outputs))[:, None, None] < sequences.decodes, outputs, 0), states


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
    corrections = lax.linalg.triangular_solve(overlaps, surprises, left_side=True, lower=True, unit_diagonal=True)
    output = _einsum("htd,hdv->htv", q * from_start, state)
    output += _einsum("hts,hsv->htv", (q[:, :, None] * faded_keys).sum(-1), corrections)
    return from_start[:, -1, :, None] * state + _einsum("hsd,hsv->hdv", faded_keys[:, -1], corrections), output
