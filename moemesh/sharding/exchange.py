"""The dropless exchange of tokens between devices. Everything here runs inside `shard_map`.

A token travels once to each host that holds any of its experts, to the device there that has the sender's place.
That device passes it on within the host, and sums the host's results before they go back. On one host there is only
the second stage. A buffer with a row for every token holds the worst case, so nothing is ever dropped.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.defaults import PADDED, RAGGED
from moemesh.kernels.exchange import Plan, SumNorm, plan_dispatch, slots_of_peer, unpack, unpack_own
from moemesh.kernels.exchange.combine import combine
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR
from moemesh.sharding.wire import ALONE, Peers, Sizes, send, swap

type RunExperts = Callable[[Array, Any], Array]


def own_share(x: Array) -> Array:
    """This device's slice of the tokens [tokens, ...] that its tensor group has in common."""
    tp = lax.axis_size(TENSOR)
    if tp == 1:
        return x
    x = jnp.pad(x, [(0, -len(x) % tp)] + [(0, 0)] * (x.ndim - 1))
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * (len(x) // tp), len(x) // tp)


def exchange(slots: Array, payloads: Any, run_experts: RunExperts, **settings: Any) -> Array:
    """`Exchange(**settings)`, with nothing to compute meanwhile."""
    return Exchange(**settings)(slots, payloads, run_experts)[0]


@dataclass(frozen=True)
class Exchange:
    slots_per_device: int
    wire_dtype: DTypeLike  # the type in which results travel back
    plan_version: str  # of the kernels that plan, unpack and combine
    kind: str = PADDED  # whether whole buffers travel within a host, or only their rows in use
    hosts: int = 1

    def __call__(
        self, slots: Array, payloads: Any, run_experts: RunExperts, meanwhile: Any = None, norm: SumNorm | None = None
    ) -> tuple[Array, Any]:
        """Sends tokens to their experts, and sums what comes back. A stage has one collective each way.

        Args:
            slots: int32 [tokens, top_k], physical slots; -1 for padding.
            payloads: a tree of arrays [tokens, ...] that travel with the tokens.
            run_experts: takes the slots on this device [rows, top_k], with -1 for all others, and the payloads
                [rows, ...]; returns float32 [rows, width]. Rows with no slot here may hold anything, both ways.
            meanwhile: arrays that are to be computed while the tokens travel.
            norm: of the sums.

        Returns:
            The sums [tokens, width], and `meanwhile`. They are float32, or `wire_dtype` after a norm.
        """
        devices = lax.axis_size(ALL_DEVICES)
        hosts = 1 if devices % self.hosts else self.hosts  # unequal hosts have no place in common
        across = Peers(hosts, stride=devices // hosts)
        within = Peers(devices // hosts)
        run_experts = jax.named_scope("experts")(run_experts)
        if devices == 1:
            sums = run_experts(slots, payloads)
            return sums if norm is None else norm.apply(sums, self.wire_dtype), meanwhile
        if hosts == 1:
            return self._stage(within, slots, payloads, run_experts, meanwhile, norm)
        # XLA makes a ragged collective between hosts from an all-gather, which sends every buffer to every host.
        padded = replace(self, kind=PADDED)
        # A padded buffer for each device of a host would hold all rows, so one copy of them serves all.
        if self.kind == PADDED or within == ALONE:
            return padded._stage(across, slots, payloads, run_experts, meanwhile, norm, neighbours=within)

        def run_host(host_slots: Array, arrived: Any) -> Array:
            return self._stage(within, host_slots, arrived, run_experts)[0]

        return padded._stage(across, slots, payloads, run_host, meanwhile, norm)

    def _stage(
        self,
        peers: Peers,
        slots: Array,
        payloads: Any,
        run: RunExperts,
        meanwhile: Any = None,
        norm: SumNorm | None = None,
        neighbours: Peers = ALONE,
    ) -> tuple[Array, Any]:
        """There and back. The slots count from the first peer's first. Each peer shares the work with `neighbours`."""

        def unpack_here(words: Array, packed: Sequence[Array]) -> list[Array]:
            if neighbours == ALONE:
                numbers, *others = unpack(words, packed)
                return [numbers - 1, *others]
            device = lax.axis_index(ALL_DEVICES)
            return unpack_own(words, packed, device, neighbours.count, self.slots_per_device, version=self.plan_version)

        slots_per_peer = self.slots_per_device * peers.stride
        with jax.named_scope("plan"):
            plan = plan_dispatch(slots, peers.count, slots_per_peer, version=self.plan_version)
            sizes = Sizes(plan.counts, swap(plan.counts, peers)) if self.kind == RAGGED else None
        with jax.named_scope("dispatch"):
            buffers = _fill_buffers(plan, slots, payloads, slots_per_peer)
            (own_slots, arrived), meanwhile = send(buffers, sizes, meanwhile, peers, neighbours, unpack_here)
        results = run(own_slots, arrived)
        with jax.named_scope("combine"):
            if neighbours != ALONE:
                results = self._sum_within_host(results, own_slots, neighbours)
            returned = swap(results.astype(self.wire_dtype), peers, sizes and sizes.reversed())
            return combine(returned, plan.row, norm, version=self.plan_version), meanwhile

    def _sum_within_host(self, results: Array, slots: Array, neighbours: Peers) -> Array:
        """From results [neighbours * rows, width] to the sums [rows, width] for the rows that this device passed on."""
        is_used = functools.reduce(jnp.maximum, slots.T) >= 0  # unlike a reduction, this fuses with the cast
        parts = swap(jnp.where(is_used[:, None], results, 0).astype(self.wire_dtype), neighbours)
        return functools.reduce(jnp.add, jnp.split(parts.astype(jnp.float32), neighbours.count))


def _fill_buffers(plan: Plan, slots: Array, payloads: Any, slots_per_peer: int) -> tuple[Array, Any]:
    """Each is [peers * tokens, ...]. Slots count from 1 in them, because a row that is not sent arrives as zeros."""
    token = plan.token.ravel()
    peer = jnp.arange(len(token))[:, None] // len(slots)

    def take(array: Array) -> Array:
        return array.at[token].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return slots_of_peer(take(slots), peer, slots_per_peer) + 1, jax.tree.map(take, payloads)
