"""The small layers that all others are made of. Activations are float32 between matmuls."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.kernels.hopper import WGMMA_ROWS
from moemesh.kernels.matmul import grouped_matmul, training_matmul
from moemesh.kernels.packed import code_values
from moemesh.kernels.residual import Norm, rms_normalize
from moemesh.model.batch import LayerContext
from moemesh.model.matrix import Matrix, multiply
from moemesh.model.matrix_stack import MatrixStack, format_in
from moemesh.model.quantization import Role
from moemesh.model.weights import Scope, Source
from moemesh.sharding.mesh import TENSOR, Axis
from moemesh.sharding.tensor_group import join_shares, sum_parts


class Linear(Matrix):
    """x @ weight.T + bias. If the input axis is split over devices, their products are summed.

    `name` is that of the matrix within `scope`. `dtype` and `quantize` are as for `Matrix`.
    """

    def __init__(
        self,
        scope: Scope,
        out: Axis,
        in_: Axis,
        *,
        bias: bool = False,
        name: str = "weight",
        dtype: DTypeLike | None = None,
        quantize: bool = True,
    ) -> None:
        super().__init__(scope, scope.sources(name), out, in_, dtype=dtype, quantize=quantize)
        self.bias = nnx.data(scope.weight("bias", out, dtype=jnp.float32) if bias else None)
        self.sums_parts = in_.shards(scope.target.mesh) > 1  # an owner that clears this takes the sum itself
        self.wire_dtype = jnp.dtype(scope.target.dtype)  # in which the products travel to be summed

    def __call__(self, x: Array, context: LayerContext) -> Array:
        (y,) = project(x, context, self)  # [tokens, out]
        return y


def project(x: Array, context: LayerContext, *linears: Linear) -> list[Array]:
    """Applies several linear layers to one input [tokens, in], in a single kernel call."""
    sizes = context.batch.size[None]  # [1]: all the tokens are one group
    products = multiply(x, linears, context, sizes, context.batch.adapters)

    outputs = []
    for linear, y in zip(linears, products, strict=True):  # y is [tokens, out]
        if linear.sums_parts:
            y = sum_parts(y, linear.wire_dtype)
        if linear.bias is not None:
            y = y + linear.bias[context.layer]
        outputs.append(y)
    return outputs


class RMSNorm(nnx.Module):
    """Normalises the last axis.

    Args:
        published: the type that its weight has in published checkpoints.
        zero_centered: whether the gain is 1 + the weight.
    """

    def __init__(
        self,
        scope: Scope,
        width: int,
        epsilon: float,
        *,
        published: DTypeLike = jnp.bfloat16,
        zero_centered: bool = False,
    ) -> None:
        neutral = 0.0 if zero_centered else 1.0
        self.weight = scope.weight("weight", Axis("width", width), dtype=jnp.float32, published=published, fill=neutral)
        self.epsilon = epsilon
        self.zero_centered = zero_centered

    def __call__(self, x: Array, context: LayerContext) -> Array:
        return rms_normalize(x, self.epsilon) * self._gains(self.weight[context.layer])

    def for_kernels(self, dtype: DTypeLike) -> Norm:
        """This norm as the residual stream's kernels take it, which round its results to `dtype`."""
        return Norm(self._gains(self.weight[...]), self.epsilon, dtype)

    def _gains(self, weights: Array) -> Array:
        return 1 + weights if self.zero_centered else weights


class Vocabulary(MatrixStack):
    """A matrix [vocab, hidden], split by token: the embedding, the output head, or both.

    A checkpoint can have it quantised if it `is_only_head`.
    """

    def __init__(
        self, scope: Scope, sources: list[Source], vocab: int, hidden: int, *, is_only_head: bool = False
    ) -> None:
        quantization = scope.target.quantization if is_only_head else None
        format_ = format_in(0, sources, Role.HEAD, quantization)
        is_packed = format_ is not None or scope.target.quantize == "int8_all"
        tile = WGMMA_ROWS if is_packed else 1  # XLA, which takes any number of rows, is slow to decode them
        super().__init__(scope, sources, (Axis("vocab", vocab, tile), Axis("hidden", hidden)), Role.HEAD, format_)
        self.size = vocab

    def embed(self, token_ids: Array) -> Array:
        """Looks up float32 [tokens, hidden]. Each device gives the rows that it has, and zeros for the others."""
        table = self.weight[...]  # [1, this device's share of the vocabulary, hidden]
        local_vocab = table.shape[1]
        local_ids = token_ids - lax.axis_index(TENSOR) * local_vocab  # [tokens]
        is_here = (local_ids >= 0) & (local_ids < local_vocab)  # [tokens]
        rows = table[0, local_ids]  # [tokens, hidden]
        if self.row_scales is not None:
            rows = (code_values(rows, "int8", 0) * self.row_scales[0, local_ids]).astype(self.dtype)
        return sum_parts(jnp.where(is_here[:, None], rows.astype(jnp.float32), 0), self.dtype)

    def score(self, hidden: Array, rows: Array, *, is_training: bool) -> Array:
        """Computes the logits [len(hidden), vocab] of the first `rows` of `hidden`. The others are zeros."""
        matmul = training_matmul if is_training else grouped_matmul
        (local_logits,) = matmul(hidden, [self.arrays], 0, rows[None], version=self.version)
        return join_shares(local_logits, self.size, jnp.float32, axis=1)  # in float32, as rounding would make ties
