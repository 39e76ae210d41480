"""A batch of whole sequences of one length, which needs no cache from an earlier step and leaves none.

Feed-forwards take all its tokens at once. A mixer takes one sequence at a time, as its differentiable kernels do.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.attention import FP8
from moemesh.kernels.sequences import Sequences
from moemesh.model.adapters import Adapters
from moemesh.model.batch import Batch, LayerContext
from moemesh.model.blocks import AnyMixer
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, Capacity
from moemesh.model.steering import Steering
from moemesh.type_aliases import PyTree


def whole_sequences(token_ids: Array, adapters: Adapters | None, steering: Steering | None) -> Batch:
    """The batch of `token_ids` [sequences, whole pages of tokens]. Padding follows a sequence, so changes nothing."""
    count, length = token_ids.shape
    each = jnp.arange(count)
    places = jnp.arange(count * length)
    lengths = jnp.full(count, length)
    sequences = Sequences(
        sequence_count=jnp.int32(count),
        decode_count=jnp.int32(0),
        query_starts=each * length,
        query_lens=lengths,
        seq_lens=lengths,
        request_slots=each,
        page_table=jnp.arange(count * length // PAGE_SIZE).reshape(count, -1),
        sequence_ids=places // length,
    )
    size = jnp.int32(count * length)
    positions = places % length
    return Batch(size, token_ids.ravel(), positions, places, sequences, adapters, is_training=True, steering=steering)


def one_sequence(batch: Batch) -> Batch:
    """The batch as a mixer sees it. It is the same for every sequence, since no mixer reads the ids."""
    count = len(batch.sequences.seq_lens)
    return whole_sequences(batch.token_ids.reshape(count, -1)[:1], batch.adapters, steering=None)


def mix_each_sequence(mixer: AnyMixer, x: Array, plan: PyTree, context: LayerContext) -> tuple[Array, PyTree]:
    """Runs one layer of a mixer on x [tokens, hidden]. Returns its output, and its handover to the next layer."""
    batch = one_sequence(context.batch)
    length = len(batch.token_ids)
    capacity = Capacity(pages=length // PAGE_SIZE, page_size=PAGE_SIZE, request_slots=1, context=length)
    buffers = mixer.cache_buffers(capacity)
    target = mixer.scope.target

    def empty(buffer: CacheBuffer) -> Array:
        dtype = target.dtype if buffer.dtype == FP8 else buffer.dtype  # no gradient would pass through E4M3's bits
        return jnp.zeros(buffer.shard_shape(target.mesh), dtype)

    def mix(inputs: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        sequence, handover = inputs  # [length, hidden]
        cache = jax.tree.map(empty, buffers)
        output = mixer(sequence, cache, plan, context._replace(batch=batch, handover=handover))
        return output.hidden, output.handover

    if len(x) == length:
        return mix((x, context.handover))
    by_sequence = jax.tree.map(lambda rows: rows.reshape(-1, length, *rows.shape[1:]), (x, context.handover))
    return jax.tree.map(lambda rows: lax.collapse(rows, 0, 2), lax.map(mix, by_sequence))
