"""A step with guesses, for the layers that keep states. `kernels/runs.py` says how it works.

    cache = begin_runs(model, cache, batch.sequences)
    cache, pending = end_runs(model.forward(batch, cache).cache)
    cache = commit_runs(model, cache, pending, kept)  # after the sampler

A mixer needs no code for it: it declares its states with `state_buffer` or `rule_buffer`, and hands them to kernels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from moemesh.kernels.runs import Logged, Runs, State, find_runs, join_runs, most_runs
from moemesh.kernels.sequences import Sequences
from moemesh.model.cache import PAGE_SIZE, CacheBuffer, Capacity, StateBuffer
from moemesh.model.decoder import Decoder
from moemesh.model.layer_stack import Cache
from moemesh.model.weights import Buffer
from moemesh.sharding.mesh import Axis
from moemesh.type_aliases import PyTree


class Pending(NamedTuple):
    """What a forward pass leaves for the commit. It has no arrays if the model has no states."""

    logs: list[PyTree]  # one for each array of state, in the order of the cache's leaves
    runs: Runs[PyTree] | None


def pending_buffers(model: Decoder, entries: int) -> Pending:
    """Declares the `Pending` of all data rows together, for steps of at most `entries` decodes in each row."""
    buffers = jax.tree.leaves(_cache_buffers(model, entries))
    logs = [buffer.log() for buffer in buffers if isinstance(buffer, StateBuffer)]
    if not logs:
        return Pending([], None)
    each_run = Buffer((Axis("request_slots", most_runs(entries) * model.target.mesh.rows),), jnp.dtype(jnp.int32))
    return Pending(logs, Runs(each_run, each_run, each_run, each_run))


def begin_runs(model: Decoder, cache: Cache, sequences: Sequences) -> Cache:
    """The cache for a forward pass in which adjacent decodes that share a request slot are a run."""
    if not model.is_recurrent:
        return cache
    joined = join_runs(sequences)

    def empty(buffer: Buffer) -> Array:
        return lax.empty(buffer.shard_shape(model.target.mesh), buffer.dtype)

    def with_log(buffer: CacheBuffer, array: Array) -> State:
        if not isinstance(buffer, StateBuffer):
            return array
        return Logged(array, jax.tree.map(empty, buffer.log()), joined)

    return jax.tree.map(with_log, _cache_buffers(model, len(sequences.request_slots)), cache)


def end_runs(cache: Cache) -> tuple[Cache, Pending]:
    """Takes the logs out of the cache that such a pass returned. The runs' states are still those from before it."""
    leaves, structure = jax.tree.flatten(cache, is_leaf=lambda node: isinstance(node, Logged))
    logged = [leaf for leaf in leaves if isinstance(leaf, Logged)]
    if not logged:
        return cache, Pending([], None)
    arrays = [leaf.array if isinstance(leaf, Logged) else leaf for leaf in leaves]
    pending = Pending([state.log for state in logged], find_runs(logged[0].sequences))
    return jax.tree.unflatten(structure, arrays), pending


def commit_runs(model: Decoder, cache: Cache, pending: Pending, kept: Array) -> Cache:
    """Takes each run's states to where plain decoding of its kept entries would leave them. It reads no weight.

    Args:
        kept: int32 [entries]. At a run's first entry: how many of its entries are kept, the real token included.
    """
    runs = pending.runs
    if runs is None:
        return cache
    logs = iter(pending.logs)

    def commit(buffer: CacheBuffer, array: Array) -> Array:
        if not isinstance(buffer, StateBuffer):
            return array
        return buffer.commit(array, next(logs), runs, kept, model.target.kernels.delta_rule)

    with jax.named_scope("commit"):
        return jax.tree.map(commit, _cache_buffers(model, len(kept)), cache)


def _cache_buffers(model: Decoder, entries: int) -> Cache:
    """A log has a row for each entry where its state has one for each request slot."""
    return model.cache_buffers(Capacity(pages=1, page_size=PAGE_SIZE, request_slots=entries, context=PAGE_SIZE))
