"""The functions that the exchange calls. All three count as the operation "plan" of `Kernels`."""

from collections.abc import Sequence

from jax import Array

from moemesh.kernels import usage
from moemesh.kernels.exchange import xla
from moemesh.kernels.exchange.base import Plan, SumNorm, slots_of_peer
from moemesh.kernels.exchange.words import unpack
from moemesh.kernels.selection import MOSAIC_VERSIONS, XLA, KernelVersion


def plan_dispatch(slots: Array, peers: int, slots_per_peer: int, *, version: KernelVersion = XLA) -> Plan:
    """Gives a token one row for each peer that it needs. Rows are handed out in token order.

    Args:
        slots: int32 [tokens, top_k], the physical slots of each token's experts; -1 for none.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange import plan_gpu

        usage.record("plan", version)
        return plan_gpu.plan_dispatch(slots, peers, slots_per_peer, version)

    usage.record("plan", XLA)
    return xla.plan_dispatch(slots, peers, slots_per_peer)


def unpack_own(
    words: Array,
    packed: Sequence[Array],
    device: Array,
    devices: int,
    slots_per_device: int,
    *,
    version: KernelVersion = XLA,
) -> list[Array]:
    """`unpack` for one of a host's `devices`, which all have the same words. It is the `device`-th of the mesh.

    The first array holds slots, counted from 1 on the host. It comes out counted from 0 on the device, with -1 for
    the slots of others. In a row that is left with none, the other arrays may hold anything.
    """
    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange import unpack_gpu

        if unpack_gpu.supports(words, packed):
            usage.record("plan", version)
            return unpack_gpu.unpack_own(words, packed, device, devices, slots_per_device, version)

    usage.record("plan", XLA)
    slots_from_one, *payloads = unpack(words, packed)
    own_slots = slots_of_peer(slots_from_one - 1, device % devices, slots_per_device)
    return [own_slots, *payloads]


def combine(returned: Array, rows: Array, norm: SumNorm | None = None, *, version: KernelVersion = XLA) -> Array:
    """Sums what comes back for each token, in float32 and in the order of the peers.

    XLA fuses the plain sum into what reads it. It cannot fuse a norm with it, so a kernel does that.

    Args:
        returned: [peers * tokens, width], a buffer from each peer.
        rows: int32 [peers, tokens], each token's row in each buffer; -1 for none.

    Returns:
        [tokens, width]: float32, or after a norm the type of `returned`.
    """
    if norm is None:
        return xla.sum_rows(returned, rows)

    if version in MOSAIC_VERSIONS:
        from moemesh.kernels.exchange import combine_gpu

        if combine_gpu.supports(returned):
            usage.record("plan", version)
            return combine_gpu.combine_and_normalize(returned, rows, norm, version)
        usage.record("plan", XLA)
    return norm.apply(xla.sum_rows(returned, rows), returned.dtype)
