"""The functions that a residual stream calls, each with its XLA version."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels import usage
from moemesh.kernels.hopper import LANES
from moemesh.kernels.residual.base import FindDepth, Norm
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion

WIDEST = 8192  # a block's registers hold three vectors this long
MOST_STREAMS = 8  # for the kernel of `sinkhorn`, which keeps a whole matrix in scalars


def add_and_normalize(
    stream: Array, update: Array, norm: Norm, layer: Array | int, *, scale: float = 1.0, version: KernelVersion = XLA
) -> tuple[Array, Array]:
    """`stream + scale * update`, and the same normalised. All are float32 [tokens, hidden]."""
    if version in MOSAIC_VERSIONS and _fits_registers(stream):
        from moemesh.kernels.residual import gpu

        usage.record("residual", version)
        return gpu.add_and_normalize(stream, update, norm, layer, scale, version)

    usage.record("residual", XLA)
    stream += scale * update
    return stream, norm(stream, layer)


def attend_over_depth(
    entries: Array,
    latest: Array,
    queries: Array,
    key_norm: Norm,
    norm: Norm,
    layer: Array | int,
    *,
    find_depth: FindDepth,
    version: KernelVersion = XLA,
) -> tuple[Array, Array]:
    """Averages each token's finished entries and its latest one, by the softmax of their scores.

    Args:
        entries: float32 [entries, tokens, hidden], with room for the latest.
        latest: float32 [tokens, hidden].
        queries: float32 [layers, 1, hidden], which score the entries after `key_norm`.

    Returns:
        The average after `norm`; and the entries, in which the latest has its place if it is finished.
    """
    if version in MOSAIC_VERSIONS and _fits_registers(entries):
        from moemesh.kernels.residual import gpu

        usage.record("residual", version)
        return gpu.attend_over_depth(entries, latest, queries, key_norm, norm, layer, find_depth, version)

    usage.record("residual", XLA)
    finished = find_depth(layer).finished
    entries = lax.dynamic_update_index_in_dim(entries, latest, finished, 0)
    scores = (key_norm(entries, layer) * queries[layer]).sum(-1, keepdims=True)  # [entries, tokens, 1]
    is_seen = jnp.arange(len(entries))[:, None, None] <= finished
    weights = jax.nn.softmax(scores, axis=0, where=is_seen)
    average = (weights * entries).sum(0)  # [tokens, hidden]
    return norm(average, layer), entries


def sinkhorn(matrices: Array, rounds: int, epsilon: float, *, version: KernelVersion = XLA) -> Array:
    """Scales the columns of float32 [tokens, n, n] to sum to 1; then, in each further round, rows and columns."""
    if version in MOSAIC_VERSIONS and matrices.shape[1] <= MOST_STREAMS:
        from moemesh.kernels.residual import gpu

        usage.record("residual", version)
        return gpu.sinkhorn(matrices, rounds, epsilon, version)

    usage.record("residual", XLA)

    def normalize(matrices: Array, axis: int) -> Array:
        return matrices / (matrices.sum(axis, keepdims=True) + epsilon)

    def run_round(_: Array, matrices: Array) -> Array:
        matrices = normalize(matrices, axis=2)
        return normalize(matrices, axis=1)

    return lax.fori_loop(1, rounds, run_round, normalize(matrices, axis=1))


def _fits_registers(stream: Array) -> bool:
    hidden = stream.shape[-1]
    return hidden % LANES == 0 and hidden <= WIDEST
