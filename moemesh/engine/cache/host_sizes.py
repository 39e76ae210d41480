"""The sizes of the host cache, which keeps the prefixes that the devices evict."""

from dataclasses import dataclass

from moemesh.engine.hosts.host_copies import EntryKind


@dataclass(frozen=True)
class HostPoolSize:
    """The room for one kind of entry."""

    entries: int  # for each group of data rows, which are those on the same hosts
    batch: int  # the entries of each row that one copy moves
    batch_bytes: int  # on each device


@dataclass(frozen=True)
class HostCacheSizes:
    """Copies that are under way take memory on each device, which the last three limit."""

    pools: dict[EntryKind, HostPoolSize]  # of the kinds that the model has
    backlog_bytes: int  # while more than this is being saved, no request starts
    save_bytes: int  # beyond this, what running requests evict is lost, since they never wait
    fetch_bytes: int

    @property
    def staging_bytes(self) -> int:
        """With a blank batch of each kind, for the fetches in which a row has no part."""
        return self.save_bytes + self.fetch_bytes + sum(pool.batch_bytes for pool in self.pools.values())
