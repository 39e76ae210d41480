"""The reads of the residual stream as Mosaic GPU kernels. A block takes one token, and holds it in registers."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.mosaic import LANES
from moemesh.kernels.residual import Count, Norm

STAGES = 3
LOWEST = float(jnp.finfo(jnp.float32).min)


def add_and_normalize_on_gpu(
    stream: Array, update: Array, norm: Norm, layer: Array | int, scale: float, version: str
) -> tuple[Array, Array]:
    def add_and_normalize(token: Array, layer_ref: Any, stream_ref: Any, update_ref: Any, *refs: Any) -> None:
        gains_ref, total_ref, normalized_ref = refs
        total = stream_ref[token] + scale * update_ref[token]
        gains = gains_ref[layer_ref[0]]
        normalized = total * _inverse_rms(total, norm.epsilon) * gains
        total_ref[token] = total
        normalized_ref[token] = normalized

    result = jax.ShapeDtypeStruct(stream.shape, jnp.float32)
    kernel = mosaic.launch(add_and_normalize, (result, result), blocks=len(stream), version=version)
    return kernel(jnp.int32(layer)[None], stream, update, norm.gains)


def attend_over_depth_on_gpu(
    entries: Array,
    queries: Array,
    key_norm: Norm,
    norm: Norm,
    layer: Array | int,
    count: Count,
    version: str,
) -> Array:
    """Reads each entry that counts once, with an online softmax."""
    _, tokens, hidden = entries.shape
    shape = hidden // LANES, LANES  # of a vector, since no side of a copy may be longer than 256

    def attend_over_depth(token: Array, layer_ref: Any, entries_ref: Any, queries_ref: Any, *refs: Any) -> None:
        key_gains_ref, gains_ref, result_ref, entries_smem, arrived = refs
        layer = layer_ref[0]
        query = queries_ref[layer] * key_gains_ref[layer]

        def fetch(index: Array, stage: Array) -> None:
            plgpu.copy_gmem_to_smem(entries_ref.at[index, token], entries_smem.at[stage], arrived.at[stage])

        def add_entry(index: Array, stage: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, mass, total = state
            plgpu.barrier_wait(arrived.at[stage])
            entry = entries_smem[stage]
            score = (entry * query).sum() * _inverse_rms(entry, key_norm.epsilon)
            new_peak = jnp.maximum(peak, score)
            weight = jnp.exp(score - new_peak)
            fade = jnp.exp(peak - new_peak)
            return new_peak, mass * fade + weight, total * fade + weight * entry

        start = jnp.float32(LOWEST), jnp.float32(0), jnp.where(False, query, 0.0)  # zeros in the vectors' layout
        _, mass, total = mosaic.pipeline(count(layer), STAGES, fetch, add_entry, start)
        mean = total * (1 / mass)
        result_ref[token] = mean * _inverse_rms(mean, norm.epsilon) * gains_ref[layer]

    scratch = [plgpu.SMEM((STAGES, *shape), jnp.float32), plgpu.Barrier(num_barriers=STAGES)]
    result = jax.ShapeDtypeStruct((tokens, *shape), jnp.float32)
    kernel = mosaic.launch(attend_over_depth, result, blocks=tokens, scratch=scratch, version=version)
    weights = (stack.reshape(-1, *shape) for stack in (queries, key_norm.gains, norm.gains))
    return kernel(jnp.int32(layer)[None], entries.reshape(-1, tokens, *shape), *weights).reshape(tokens, hidden)


def sinkhorn_on_gpu(matrices: Array, rounds: int, epsilon: float, version: str) -> Array:
    tokens, size, _ = matrices.shape

    def balance_columns(rows: list[list[Array]]) -> list[list[Array]]:
        """Returns the transpose."""
        columns = list(zip(*rows, strict=True))
        factors = [1 / (sum(column) + epsilon) for column in columns]
        return [[x * factor for x in column] for column, factor in zip(columns, factors, strict=True)]

    def sinkhorn(token: Array, matrices_ref: Any, result_ref: Any) -> None:
        rows = [[matrices_ref[token, row, column] for column in range(size)] for row in range(size)]
        columns = lax.fori_loop(1, rounds, lambda _, x: balance_columns(balance_columns(x)), balance_columns(rows))
        for row, column in itertools.product(range(size), repeat=2):
            result_ref[token, row, column] = columns[column][row]

    result = jax.ShapeDtypeStruct(matrices.shape, jnp.float32)
    return mosaic.launch(sinkhorn, result, blocks=tokens, version=version)(matrices)


def _inverse_rms(vector: Array, epsilon: float) -> Array:
    return lax.rsqrt((vector * vector).sum() / vector.size + epsilon)
