"""Which version of each operation a program really holds. A fast one hands shapes that it does not take to XLA."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type Usage = dict[str, set[str]]  # the versions of each operation

_usages: ContextVar[tuple[Usage, ...]] = ContextVar("usages", default=())  # one for each open `recording`


@contextmanager
def recording(usage: Usage) -> Iterator[None]:
    """Adds to `usage` each operation that this thread traces inside the `with` block."""
    token = _usages.set((*_usages.get(), usage))
    try:
        yield
    finally:
        _usages.reset(token)


def record(operation: str, version: str) -> None:
    """Each operation calls this as it is traced, once it knows which version takes its shapes."""
    for usage in _usages.get():
        usage.setdefault(operation, set()).add(version)
