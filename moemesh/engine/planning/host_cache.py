"""How large the host cache is, on each host and on each device. Arithmetic only: nothing is allocated."""

from dataclasses import dataclass

from moemesh.engine.cache.host_sizes import HostCacheSizes, HostPoolSize
from moemesh.engine.cache.moved_arrays import MovedArray, moved_arrays
from moemesh.engine.cache.window_pool import pages_behind
from moemesh.engine.hosts.host_copies import EntryKind
from moemesh.errors import CapacityError
from moemesh.kernels.rounding import ceil_div
from moemesh.model.cache import PAGE_SIZE, CacheBuffer
from moemesh.sharding.mesh import MeshShape
from moemesh.type_aliases import PyTree

FEWEST_RESUME_POINTS = 16  # each is a window, or a recurrent state, or both
TOKENS_PER_RESUME_POINT = 128  # at the least
BATCH_BYTES = 16 * 2**20  # on each device; enough to reach the bandwidth of its link
BATCH_PAGES = 64  # at the most
FEWEST_BATCHES = 8  # in a pool, which would otherwise be filled by pages that are saved ahead of their eviction
COPY_BYTES = 256 * 2**20  # that may be under way in each direction, unless steps or states need more


@dataclass(frozen=True)
class HostCachePlan:
    """The host cache of one model on one mesh."""

    tokens: int  # as the user asked
    sizes: HostCacheSizes
    bytes_by_kind: dict[EntryKind, int]  # on each host

    @property
    def host_bytes(self) -> int:
        return sum(self.bytes_by_kind.values())

    def check_fits(self, free_bytes: int) -> None:
        """The arrays take memory only as they fill, so without this the process would be killed hours later."""
        if self.host_bytes > free_bytes:
            raise CapacityError(
                f"host_cache_tokens={self.tokens} needs {self.host_bytes / 2**30:.1f} GiB of memory on each host, "
                f"but only {max(free_bytes, 0) / 2**30:.1f} GiB are left for it; use a smaller host_cache_tokens"
            )


def plan_host_cache(
    tokens: int, state_buffers: PyTree, mesh: MeshShape, *, window: int | None, step_tokens: int, sequences: int
) -> HostCachePlan:
    """`state_buffers` may be of any capacity. Rows on the same hosts share a cache, and those share `tokens` evenly."""
    arrays = moved_arrays(state_buffers)
    pages = ceil_div(tokens, PAGE_SIZE * min(mesh.rows, mesh.hosts))
    entry_bytes = {kind: _entry_bytes_on_host(arrays[kind], mesh) for kind in arrays}
    window_pages = 0 if window is None else pages_behind(window, PAGE_SIZE) + 1  # that `WindowPool.keep` marks

    # Resume points get as many bytes as the full pages.
    point_bytes = window_pages * entry_bytes.get("window", 0) + entry_bytes.get("state", 0)
    affordable = pages * entry_bytes["page"] // max(point_bytes, 1)
    points = max(min(affordable, pages * PAGE_SIZE // TOKENS_PER_RESUME_POINT), FEWEST_RESUME_POINTS)
    if not any(isinstance(array.buffer, CacheBuffer) for array in arrays["page"]):  # no layer has full pages
        points = max(points, ceil_div(pages, window_pages) if window_pages else 0)
    entries = {"page": pages, "window": min(points * window_pages, pages), "state": min(points, pages)}

    largest = {"page": BATCH_PAGES, "window": min(window_pages, BATCH_PAGES), "state": 1}
    pools = {kind: _pool_size(entries[kind], largest[kind], arrays[kind], mesh) for kind in arrays}
    step_pages = ceil_div(step_tokens, PAGE_SIZE)
    largest_batch = max(pool.batch_bytes for pool in pools.values())
    backlog_bytes = max(COPY_BYTES, 2 * _saved_bytes(pools, step_pages))  # two steps are launched at any time
    fetch_bytes = max(COPY_BYTES, largest_batch)
    save_bytes = backlog_bytes + _saved_bytes(pools, step_pages + sequences)
    sizes = HostCacheSizes(pools, backlog_bytes, save_bytes, fetch_bytes)
    return HostCachePlan(tokens, sizes, {kind: entries[kind] * entry_bytes[kind] for kind in arrays})


def _pool_size(entries: int, largest_batch: int, arrays: list[MovedArray], mesh: MeshShape) -> HostPoolSize:
    entry_bytes = sum(array.entry_bytes(mesh) for array in arrays)
    batch = max(min(BATCH_BYTES // entry_bytes, largest_batch, entries // FEWEST_BATCHES), 1)
    return HostPoolSize(entries, batch, batch * entry_bytes)


def _saved_bytes(pools: dict[EntryKind, HostPoolSize], pages: int) -> int:
    """The batches that save so many pages of each kind, and two states: for a request's slot, and for its prompt."""
    batches = {kind: ceil_div(2 if kind == "state" else pages, pool.batch) for kind, pool in pools.items()}
    return sum(batches[kind] * pool.batch_bytes for kind, pool in pools.items())


def _entry_bytes_on_host(arrays: list[MovedArray], mesh: MeshShape) -> int:
    """What a host keeps of one entry: each shard that its devices of the row have, once."""
    own_devices = min(mesh.tp, ceil_div(mesh.devices, mesh.hosts))
    return sum(array.entry_bytes(mesh) * len(set(array.parts(mesh)[:own_devices])) for array in arrays)
