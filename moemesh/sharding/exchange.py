"""The dropless exchange of tokens between devices. Everything here runs inside `shard_map`.

A token travels once to each host that holds any of its experts, to the device there that has the sender's place.
That device passes it on within the host, and sums the host's results before they go back. On one host there is only
the second stage. A buffer with a row for every token holds the worst case, so nothing is ever dropped.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.defaults import PADDED, RAGGED
from moemesh.kernels.plan import Plan, plan_dispatch
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR
from moemesh.sharding.wire import Peers, Sizes, send, swap

type RunExperts = Callable[[Array, Any], Array]


def own_share(x: Array) -> Array:
    """This device's slice of the tokens [tokens, ...] that its tensor group has in common."""
    tp = lax.axis_size(TENSOR)
    if tp == 1:
        return x
    x = jnp.pad(x, [(0, -len(x) % tp)] + [(0, 0)] * (x.ndim - 1))
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * (len(x) // tp), len(x) // tp)


def choose_replicas(experts: Array, slots: Array, first: Array, count: Array) -> Array:
    """The physical slot for each of `experts` [tokens, top_k]. Tokens take an expert's replicas in turn."""
    turn = jnp.arange(len(experts))[:, None] + lax.axis_index(ALL_DEVICES)
    return slots[first[experts] + turn % count[experts]]


def exchange(slots: Array, payloads: Any, run_experts: RunExperts, **settings: Any) -> Array:
    """`Exchange(**settings)`, with nothing to compute meanwhile."""
    return Exchange(**settings)(slots, payloads, run_experts)[0]


@dataclass(frozen=True)
class Exchange:
    slots_per_device: int
    wire_dtype: DTypeLike  # the type in which results travel back
    plan_version: str
    kind: str = PADDED  # whether whole buffers travel, or only their rows in use
    hosts: int = 1

    def __call__(
        self, slots: Array, payloads: Any, run_experts: RunExperts, meanwhile: Any = None
    ) -> tuple[Array, Any]:
        """Sends tokens to their experts, and sums what comes back. A stage has one collective each way.

        Args:
            slots: int32 [tokens, top_k], physical slots; -1 for padding.
            payloads: a tree of arrays [tokens, ...] that travel with the tokens.
            run_experts: takes the slots on this device [rows, top_k], with -1 for all others, and the payloads
                [rows, ...]; returns float32 [rows, width]. Rows with no slot here may hold anything, both ways.
            meanwhile: arrays that are to be computed while the tokens travel.

        Returns:
            float32 [tokens, width], and `meanwhile`.
        """
        devices = lax.axis_size(ALL_DEVICES)
        hosts = 1 if devices % self.hosts else self.hosts  # unequal hosts have no place in common
        stages = [Peers(hosts, stride=devices // hosts), Peers(devices // hosts)]
        return self._through([peers for peers in stages if peers.count > 1], slots, payloads, run_experts, meanwhile)

    def _through(
        self, stages: Sequence[Peers], slots: Array, payloads: Any, run_experts: RunExperts, meanwhile: Any = None
    ) -> tuple[Array, Any]:
        """The slots count from the first one that the stages reach."""
        if not stages:
            with jax.named_scope("experts"):
                return run_experts(slots, payloads), meanwhile
        peers, *later = stages
        slots_per_peer = self.slots_per_device * peers.stride
        # A padded buffer for each device of the host would hold all rows, so one copy serves them all.
        neighbours = later.pop() if later and self.kind == PADDED else Peers(1)
        with jax.named_scope("plan"):
            plan = plan_dispatch(slots, peers.count, slots_per_peer, version=self.plan_version)
            sizes = Sizes(plan.counts, swap(plan.counts, peers)) if self.kind == RAGGED else None
        with jax.named_scope("dispatch"):
            buffers = _pack(plan, slots, payloads, slots_per_peer)
            (numbers, payloads), meanwhile = send(buffers, sizes, meanwhile, peers, neighbours)
            slots = numbers - 1
            if neighbours.count > 1:
                slots = _slots_of(neighbours.own_index, slots, self.slots_per_device)
        results, _ = self._through(later, slots, payloads, run_experts)
        with jax.named_scope("combine"):
            if neighbours.count > 1:
                results = self._sum_within_host(results, slots, neighbours)
            returned = swap(results.astype(self.wire_dtype), peers, sizes and sizes.reversed())
            return _combine(plan, returned), meanwhile

    def _sum_within_host(self, results: Array, slots: Array, neighbours: Peers) -> Array:
        """From results [neighbours * rows, width] to the sums [rows, width] for the rows that this device passed on."""
        is_used = functools.reduce(jnp.maximum, slots.T) >= 0  # unlike a reduction, this fuses with the cast
        parts = swap(jnp.where(is_used[:, None], results, 0).astype(self.wire_dtype), neighbours)
        return functools.reduce(jnp.add, jnp.split(parts.astype(jnp.float32), neighbours.count))


def _slots_of(peer: Array, slots: Array, slots_per_peer: int) -> Array:
    """Counted from the peer's first, with -1 for those that it does not hold."""
    own = slots - peer * slots_per_peer
    return jnp.where((own >= 0) & (own < slots_per_peer), own, -1)


def _pack(plan: Plan, slots: Array, payloads: Any, slots_per_peer: int) -> tuple[Array, Any]:
    """The buffers [peers * tokens, ...]. Slots count from 1 in them, since a row that is not sent arrives as zeros."""
    token = plan.token.ravel()
    peer = jnp.arange(len(token))[:, None] // len(slots)
    slots, payloads = jax.tree.map(lambda array: _rows(array, token), (slots, payloads))
    return _slots_of(peer, slots, slots_per_peer) + 1, payloads


def _combine(plan: Plan, returned: Array) -> Array:
    """Sums each token's rows of [peers * tokens, width], in float32 and in the order of the peers."""
    peers, tokens = plan.row.shape
    total = jnp.zeros((tokens, returned.shape[1]), jnp.float32)
    for peer in range(peers):
        row = plan.row[peer]
        total += jnp.where(row[:, None] >= 0, _rows(returned, peer * tokens + jnp.maximum(row, 0)), 0)
    return total


def _rows(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
