"""The reads of the residual stream as Mosaic GPU kernels. A block takes one token, and holds it in registers."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from moemesh.kernels import mosaic
from moemesh.kernels.hopper import LANES
from moemesh.kernels.residual.api import FindDepth, Norm

STAGES = 3


def add_and_normalize_on_gpu(
    stream: Array, update: Array, norm: Norm, layer: Array | int, scale: float, version: str
) -> tuple[Array, Array]:
    def add_and_normalize(token: Array, layer_ref: Any, stream_ref: Any, update_ref: Any, *refs: Any) -> None:
        gains_ref, total_ref, normalized_ref = refs
        total = stream_ref[token] + scale * update_ref[token]
        gains = gains_ref[layer_ref[0]]
        normalized = total * _inverse_rms(total, norm.epsilon) * gains
        total_ref[token] = total
        normalized_ref[token] = normalized.astype(norm.dtype)

    results = [jax.ShapeDtypeStruct(stream.shape, dtype) for dtype in (jnp.float32, norm.dtype)]
    kernel = mosaic.launch(add_and_normalize, results, blocks=len(stream), version=version)
    total, normalized = kernel(mosaic.scalar(layer), stream, update, norm.gains)
    return total, normalized.astype(jnp.float32)


def attend_over_depth_on_gpu(
    entries: Array,
    latest: Array,
    queries: Array,
    key_norm: Norm,
    norm: Norm,
    layer: Array | int,
    find_depth: FindDepth,
    version: str,
) -> tuple[Array, Array]:
    """Reads each finished entry once, with an online softmax, and stores the latest in place."""
    tokens, hidden = latest.shape
    shape = hidden // LANES, LANES  # of a vector, since no side of a copy may be longer than 256
    entries_ref = jax.new_ref(entries.reshape(-1, tokens, *shape))

    def attend_over_depth(token: Array, layer_ref: Any, latest_ref: Any, queries_ref: Any, *refs: Any) -> None:
        key_gains_ref, gains_ref, result_ref, entries_smem, arrived = refs
        layer = layer_ref[0]
        depth = find_depth(layer)
        query = queries_ref[layer] * key_gains_ref[layer]
        latest = latest_ref[token]

        def score_of(entry: Array) -> Array:
            return (entry * query).sum() * _inverse_rms(entry, key_norm.epsilon)

        def fetch(index: Array, stage: Array) -> None:
            plgpu.copy_gmem_to_smem(entries_ref.at[index, token], entries_smem.at[stage], arrived.at[stage])

        def add_entry(index: Array, stage: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, mass, total = state
            plgpu.barrier_wait(arrived.at[stage])
            entry = entries_smem[stage]
            score = score_of(entry)
            new_peak = jnp.maximum(peak, score)
            weight = jnp.exp(score - new_peak)
            fade = jnp.exp(peak - new_peak)
            return new_peak, mass * fade + weight, total * fade + weight * entry

        @pl.when(depth.is_latest_finished)
        def store_latest() -> None:
            entries_ref[depth.finished, token] = latest

        start = score_of(latest), jnp.float32(1), latest
        _, mass, total = mosaic.pipeline(depth.finished, STAGES, fetch, add_entry, start)
        mean = total * (1 / mass)
        result_ref[token] = (mean * _inverse_rms(mean, norm.epsilon) * gains_ref[layer]).astype(norm.dtype)

    scratch = [plgpu.SMEM((STAGES, *shape), jnp.float32), plgpu.Barrier(num_barriers=STAGES)]
    result = jax.ShapeDtypeStruct((tokens, *shape), norm.dtype)
    kernel = mosaic.launch(attend_over_depth, result, blocks=tokens, scratch=scratch, version=version)
    vectors = (stack.reshape(-1, *shape) for stack in (latest, queries, key_norm.gains, norm.gains))
    normalized = kernel(mosaic.scalar(layer), *vectors).reshape(tokens, hidden)
    return normalized.astype(jnp.float32), jax.freeze(entries_ref).reshape(entries.shape)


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
