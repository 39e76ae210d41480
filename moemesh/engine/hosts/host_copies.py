"""The orders that copy cached prefixes between the devices and host memory.

Each moves one batch of one kind of entry in every data row. A process keeps its own devices' shards, at the places
that process 0 names, so no entry ever crosses the network.
"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

type EntryKind = Literal["page", "window", "state"]  # a full page, a window page, or a request slot's recurrent state
ENTRY_KINDS: tuple[EntryKind, ...] = get_args(EntryKind.__value__)

NO_ENTRY = -1  # pads a row's batch, at its end


@dataclass(frozen=True)
class SaveToHost:
    """Reads entries on the devices, before any later order can change them, and starts their copy to the host."""

    ticket: int  # copies are done in the order of their tickets
    kind: EntryKind
    device_indices: np.ndarray  # int32 [rows, batch]: pages or request slots
    host_indices: np.ndarray  # int32 [rows, batch]


@dataclass(frozen=True)
class FetchFromHost:
    """Starts copying entries to the devices, where they wait beside the cache."""

    ticket: int
    kind: EntryKind
    host_indices: np.ndarray  # int32 [rows, batch]


@dataclass(frozen=True)
class WriteFetched:
    """Writes the entries of a fetch that is done into the cache. Those without an index are dropped."""

    ticket: int  # of the fetch
    kind: EntryKind
    device_indices: np.ndarray  # int32 [rows, batch]


type HostCopy = SaveToHost | FetchFromHost | WriteFetched
