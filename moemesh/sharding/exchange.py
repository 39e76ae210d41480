"""The dropless exchange of tokens between devices. Everything here runs inside `shard_map`.

A token travels once to each host that holds any of its experts, to the device there that has the sender's place.
That device passes it on within the host, and sums the host's results before they go back. On one host there is only
the second stage. A buffer with a row for every token holds the worst case, so nothing is ever dropped.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from moemesh.defaults import PADDED, RAGGED
from moemesh.kernels.exchange import Plan, SumNorm, combine, plan_dispatch, slots_of_peer, unpack, unpack_own
from moemesh.kernels.selection import KernelVersion
from moemesh.sharding.mesh import ALL_DEVICES, TENSOR
from moemesh.sharding.wire import ALONE, Peers, Sizes, reverse, send, swap

type RunExperts[Payloads] = Callable[[Array, Payloads], Array]  # see `Exchange.__call__`


def own_share(x: Array) -> Array:
    """This device's slice of the tokens [tokens, ...] that its tensor group has in common."""
    tp = lax.axis_size(TENSOR)
    if tp == 1:
        return x
    padding = [(0, 0)] * x.ndim
    padding[0] = (0, -len(x) % tp)
    x = jnp.pad(x, padding)
    share = len(x) // tp
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * share, share)


@dataclass(frozen=True)
class Exchange:
    """Expert parallelism's dispatch and combine, around a function that runs one device's experts."""

    slots_per_device: int
    wire_dtype: DTypeLike  # the type in which results travel back
    plan_version: KernelVersion  # of the kernels that plan, unpack and combine
    kind: str = PADDED  # within a host, whole buffers travel if `PADDED`, and only their rows in use if `RAGGED`
    hosts: int = 1

    def __call__[Payloads](
        self,
        slots: Array,
        payloads: Payloads,
        run_experts: RunExperts[Payloads],
        meanwhile: Array | None = None,
        norm: SumNorm | None = None,
    ) -> tuple[Array, Array | None]:
        """Sends tokens to their experts, and sums what comes back. A stage has one collective each way.

        Args:
            slots: int32 [tokens, top_k], physical slots; -1 for padding.
            payloads: a tree of arrays [tokens, ...] that travel with the tokens.
            run_experts: takes the slots on this device [rows, top_k], with -1 for all others, and the payloads
                [rows, ...]; returns float32 [rows, width]. Rows with no slot here may hold anything, both ways.
            meanwhile: an array that is to be computed while the tokens travel.
            norm: is applied to the sums.

        Returns:
            The sums [tokens, width], and `meanwhile`. The sums are float32, or `wire_dtype` after a norm.
        """
        devices = lax.axis_size(ALL_DEVICES)
        run_experts = jax.named_scope("experts")(run_experts)
        if devices == 1:
            sums = run_experts(slots, payloads)
            if norm is not None:
                sums = norm.apply(sums, self.wire_dtype)
            return sums, meanwhile

        hosts = self.hosts if devices % self.hosts == 0 else 1  # unequal hosts have no place in common
        across_hosts = Peers(hosts, stride=devices // hosts)
        within_host = Peers(devices // hosts)
        if hosts == 1:
            return self._stage(self.kind, within_host, slots, payloads, run_experts, meanwhile, norm)

        # Between hosts the buffers are always padded: XLA makes a ragged collective there from an all-gather, which
        # sends every buffer to every host.
        if self.kind == PADDED or within_host == ALONE:
            # A padded buffer for each device of a host would hold all rows, so one copy of them serves all.
            return self._stage(PADDED, across_hosts, slots, payloads, run_experts, meanwhile, norm, within_host)

        def run_host(host_slots: Array, arrived: Payloads) -> Array:
            sums, _ = self._stage(self.kind, within_host, host_slots, arrived, run_experts)
            return sums

        return self._stage(PADDED, across_hosts, slots, payloads, run_host, meanwhile, norm)

    def _stage[Payloads](
        self,
        kind: str,
        peers: Peers,
        slots: Array,
        payloads: Payloads,
        run: RunExperts[Payloads],
        meanwhile: Array | None = None,
        norm: SumNorm | None = None,
        neighbours: Peers = ALONE,
    ) -> tuple[Array, Array | None]:
        """Dispatches to the peers, calls `run` on what arrives, and combines the results.

        The slots count from the first peer's first. Each peer shares the work with its `neighbours`.
        """

        def unpack_here(words: Array, packed: Sequence[Array]) -> list[Array]:
            if neighbours == ALONE:
                slots_from_one, *others = unpack(words, packed)
                return [slots_from_one - 1, *others]
            device = lax.axis_index(ALL_DEVICES)
            return unpack_own(words, packed, device, neighbours.count, self.slots_per_device, version=self.plan_version)

        slots_per_peer = self.slots_per_device * peers.stride
        with jax.named_scope("plan"):
            plan = plan_dispatch(slots, peers.count, slots_per_peer, version=self.plan_version)
            sizes = None
            if kind == RAGGED:
                sizes = Sizes(sent=plan.counts, received=swap(plan.counts, peers))

        with jax.named_scope("dispatch"):
            buffers = _fill_buffers(plan, slots, payloads, slots_per_peer)
            arrived, meanwhile = send(buffers, sizes, meanwhile, peers, neighbours, unpack_here)

        own_slots, own_payloads = arrived  # each [neighbours * peers * tokens, ...]
        results = run(own_slots, own_payloads)

        with jax.named_scope("combine"):
            if neighbours != ALONE:
                results = self._sum_within_host(results, own_slots, neighbours)
            returned = swap(results.astype(self.wire_dtype), peers, reverse(sizes))  # [peers * tokens, width]
            return combine(returned, plan.row, norm, version=self.plan_version), meanwhile

    def _sum_within_host(self, results: Array, slots: Array, neighbours: Peers) -> Array:
        """From results [neighbours * rows, width] to the sums [rows, width] for the rows that this device passed on."""
        is_used = functools.reduce(jnp.maximum, slots.T) >= 0  # unlike a reduction, this fuses with the cast
        results = jnp.where(is_used[:, None], results, 0).astype(self.wire_dtype)
        parts = swap(results, neighbours).astype(jnp.float32)
        return functools.reduce(jnp.add, jnp.split(parts, neighbours.count))


def _fill_buffers[Payloads](
    plan: Plan, slots: Array, payloads: Payloads, slots_per_peer: int
) -> tuple[Array, Payloads]:
    """The slots and the payloads to send, each [peers * tokens, ...].

    Slots count from 1 in a buffer, because a row that is not sent arrives as zeros.
    """
    token = plan.token.ravel()  # of each row
    peer = jnp.arange(len(token))[:, None] // len(slots)

    def take(array: Array) -> Array:
        return array.at[token].get(mode="promise_in_bounds", wrap_negative_indices=False)

    slots_from_one = slots_of_peer(take(slots), peer, slots_per_peer) + 1
    return slots_from_one, jax.tree.map(take, payloads)
