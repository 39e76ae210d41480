"""The small layers that all others are made of. Activations are float32 between matmuls."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from moemesh.kernels.matmul import grouped_matmul
from moemesh.kernels.residual import rms_normalize
from moemesh.model.batch import Site
from moemesh.model.matrix import Matrix, multiply
from moemesh.model.weights import Scope, Source
from moemesh.sharding.mesh import TENSOR, Axis
from moemesh.sharding.tensor_group import join_shares, sum_parts


class Linear(Matrix):
    """x @ weight.T + bias. If the input axis is split over devices, their products are summed."""

    def __init__(
        self, scope: Scope, out: Axis, in_: Axis, *, bias: bool = False, name: str = "weight", **storage: Any
    ) -> None:
        super().__init__(scope, scope.sources(name), out, in_, **storage)
        self.bias = nnx.data(scope.weight("bias", out, dtype=jnp.float32) if bias else None)
        self.sums_parts = in_.shards(scope.target.mesh) > 1  # an owner that clears this takes the sum itself
        self.wire_dtype = jnp.dtype(scope.target.dtype)

    def __call__(self, x: Array, site: Site) -> Array:
        return project(x, site, self)[0]


def project(x: Array, site: Site, *linears: Linear) -> list[Array]:
    """Applies several layers to one input [tokens, in], in a single kernel call."""
    products = multiply(x, linears, site.layer, site.batch.size[None], site.batch.adapters)
    results = []
    for linear, y in zip(linears, products, strict=True):
        y = sum_parts(y, linear.wire_dtype) if linear.sums_parts else y
        results.append(y if linear.bias is None else y + linear.bias[site.layer])
    return results


class RMSNorm(nnx.Module):
    def __init__(self, scope: Scope, width: int, epsilon: float, *, published: Any = jnp.bfloat16) -> None:
        self.weight = scope.weight("weight", Axis("width", width), dtype=jnp.float32, published=published, fill=1.0)
        self.epsilon = epsilon

    def __call__(self, x: Array, site: Site) -> Array:
        return rms_normalize(x, self.epsilon) * self.weight[site.layer]


class Vocabulary(nnx.Module):
    """A matrix [vocab, hidden], split by token: the embedding, the output head, or both."""

    def __init__(self, scope: Scope, sources: list[Source], vocab: int, hidden: int) -> None:
        self.weight = scope.weight(sources, Axis("vocab", vocab), Axis("hidden", hidden))
        self.size = vocab
        self.version = scope.target.kernels.grouped_matmul

    def embed(self, token_ids: Array) -> Array:
        table = self.weight[...]  # [1, this device's tokens, hidden]
        own = token_ids - lax.axis_index(TENSOR) * table.shape[1]
        is_here = (own >= 0) & (own < table.shape[1])
        rows = jnp.where(is_here[:, None], table[0, own].astype(jnp.float32), 0)
        return sum_parts(rows, table.dtype)

    def score(self, hidden: Array, rows: Array) -> Array:
        """Logits [len(hidden), vocab]; zeros past the first `rows`."""
        (logits,) = grouped_matmul(hidden, [self.weight[...]], 0, rows[None], version=self.version)
        return join_shares(logits, self.size, jnp.float32, axis=1)  # rounding would make ties
