"""The choice of the data row in which a waiting sequence starts."""

from dataclasses import dataclass
from typing import NamedTuple

from moemesh.engine.scheduling.data_row import DataRow
from moemesh.engine.scheduling.host_cache import HostCache
from moemesh.engine.scheduling.host_match import HostLookup, HostMatch
from moemesh.engine.scheduling.resuming import PrefixMatch
from moemesh.engine.scheduling.sequences import RowBatch, Sequence

TOKENS_PER_NEIGHBOUR = 64  # a row that has this many more tokens cached is worth one more running sequence
WORTH_ON_HOST = 0.75  # of a token that must come back first, beside one that the row has


@dataclass(slots=True)
class RowPlan[S: Sequence]:
    """One row's batch, while a step is being scheduled."""

    row: DataRow[S]
    batch: RowBatch[S]
    budget: int  # the tokens that still fit


class RowChoice[S: Sequence](NamedTuple):
    plan: RowPlan[S]
    match: PrefixMatch
    on_host: HostMatch | None  # what the host adds to that


def best_row[S: Sequence](
    sequence: S, plans: list[RowPlan[S]], max_running: int, host_cache: HostCache[S] | None
) -> RowChoice[S] | None:
    """Of the rows that have room, the one that has most of the sequence cached, unless it is crowded."""
    if host_cache is not None and host_cache.is_backed_up:
        return None

    best = None
    lowest_cost = 0.0
    lookup = None if host_cache is None else HostLookup(sequence)
    for plan in plans:
        row = plan.row
        neighbours = len(row.running) + (host_cache.restoring[row] if host_cache else 0)
        match = row.match(sequence) if plan.budget and neighbours < max_running else None
        if match is None:
            continue
        on_host = lookup.find(row, host_cache.pools_of[row], match) if lookup and host_cache else None
        if on_host is not None and not _has_window_pages(row, sequence, on_host):
            continue

        cached = match.cached_tokens + (len(on_host.tokens) * WORTH_ON_HOST if on_host else 0)
        cost = neighbours * TOKENS_PER_NEIGHBOUR - cached
        if best is None or cost < lowest_cost:
            best = RowChoice(plan, match, on_host)
            lowest_cost = cost
    return best


def _has_window_pages(row: DataRow, sequence: Sequence, on_host: HostMatch) -> bool:
    """As in `DataRow.match`, for the later point at which the sequence would resume."""
    if row.windows is None:
        return True
    needed = row.windows.pages_to_start(on_host.path, on_host.tokens.stop, sequence.length)
    return needed + len(row.running) <= row.windows.available
