"""The layout of the cache's entries, which all versions of attention read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EntryLayout:
    """Where a cache entry keeps its value. Its key is at the start, as wide as a query.

    The value follows the key, except in latent attention, where it is a part of the key.
    """

    value_start: int
    value_width: int

    @property
    def value_columns(self) -> slice:
        return slice(self.value_start, self.value_start + self.value_width)
