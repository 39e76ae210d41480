"""The operations by which a half of a layer reads the residual stream, for each kind of stream."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.kernels import usage
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA

WIDEST = 8192  # a block's registers hold three vectors this long
MOST_STREAMS = 8


def rms_normalize(x: Array, epsilon: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


class Norm(NamedTuple):
    """An RMSNorm. Its results are float32, rounded to `dtype`: XLA then has nothing to convert before a matmul."""

    gains: Array  # float32 [layers, hidden]
    epsilon: float
    dtype: DTypeLike = jnp.float32

    def __call__(self, x: Array, layer: Array | int) -> Array:
        x = rms_normalize(x, self.epsilon) * self.gains[layer]
        return x.astype(self.dtype).astype(jnp.float32)


class Depth(NamedTuple):
    """Where attention over depth is in its stack of entries."""

    finished: Array | int  # the entries before the latest
    is_latest_finished: Array | bool


# Of a layer. A kernel works it out itself, which saves a launch.
type FindDepth = Callable[[Array | int], Depth]


def add_and_normalize(
    stream: Array, update: Array, norm: Norm, layer: Array | int, *, scale: float = 1.0, version: str = XLA
) -> tuple[Array, Array]:
    """`stream + scale * update`, and the same normalised. All are float32 [tokens, hidden]."""
    if _runs_on_gpu(version, fits=_fits_registers(stream)):
        from moemesh.kernels.residual.gpu import add_and_normalize_on_gpu

        return add_and_normalize_on_gpu(stream, update, norm, layer, scale, version)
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
    version: str = XLA,
) -> tuple[Array, Array]:
    """Averages each token's finished entries and its latest one, by the softmax of their scores.

    Args:
        entries: float32 [entries, tokens, hidden], with room for the latest.
        latest: float32 [tokens, hidden].
        queries: float32 [layers, 1, hidden], which score the entries after `key_norm`.

    Returns:
        The average after `norm`; and the entries, in which the latest has its place if it is finished.
    """
    if _runs_on_gpu(version, fits=_fits_registers(entries)):
        from moemesh.kernels.residual.gpu import attend_over_depth_on_gpu

        return attend_over_depth_on_gpu(entries, latest, queries, key_norm, norm, layer, find_depth, version)
    finished = find_depth(layer).finished
    entries = lax.dynamic_update_index_in_dim(entries, latest, finished, 0)
    scores = (key_norm(entries, layer) * queries[layer]).sum(-1, keepdims=True)  # [entries, tokens, 1]
    shares = jax.nn.softmax(scores, axis=0, where=jnp.arange(len(entries))[:, None, None] <= finished)
    return norm((shares * entries).sum(0), layer), entries


def sinkhorn(matrices: Array, rounds: int, epsilon: float, *, version: str = XLA) -> Array:
    """Scales the columns of float32 [tokens, n, n] to sum to 1; then, in each further round, rows and columns."""
    if _runs_on_gpu(version, fits=matrices.shape[1] <= MOST_STREAMS):
        from moemesh.kernels.residual.gpu import sinkhorn_on_gpu

        return sinkhorn_on_gpu(matrices, rounds, epsilon, version)

    def balance(matrices: Array, axis: int) -> Array:
        return matrices / (matrices.sum(axis, keepdims=True) + epsilon)

    return lax.fori_loop(1, rounds, lambda _, matrices: balance(balance(matrices, 2), 1), balance(matrices, 1))


def _fits_registers(stream: Array) -> bool:
    return stream.shape[-1] % 128 == 0 and stream.shape[-1] <= WIDEST


def _runs_on_gpu(version: str, *, fits: bool) -> bool:
    is_taken = version in MOSAIC_VERSIONS and fits
    usage.record("residual", version if is_taken else XLA)
    return is_taken
