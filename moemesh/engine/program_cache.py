"""The folder in which compiled programs are kept from one start to the next.

It stands in for JAX's own store. With a size limit, that one reads every entry at each write, under a lock. Without
one, it lets a process read what another is still writing.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

CACHE_BYTES = 2 * 2**30
MAX_ENTRIES = 16384  # keeps pruning quick, however small the programs are
SHARE_AFTER_PRUNING = 0.9  # so that many writes pass before the next pruning

_open_jax_cache = compilation_cache.get_file_cache


class ProgramCache(CacheInterface):
    """A file for each program. Processes share it with no lock, since a file gets its name only once it is whole."""

    def __init__(self, folder: Path, limit: int = CACHE_BYTES) -> None:
        self._path = folder
        self._limit = limit
        self._room = 0  # what this process may still write before it looks at the folder again

    def get(self, key: str) -> bytes | None:
        try:
            program = (self._path / key).read_bytes()
        except FileNotFoundError:
            return None
        with suppress(OSError):  # the folder is read-only, or another process has just pruned the file
            os.utime(self._path / key)
        return program

    def put(self, key: str, value: bytes) -> None:
        unfinished = self._path / f"{uuid.uuid4().hex}.part"
        try:
            unfinished.write_bytes(value)
            unfinished.replace(self._path / key)
        finally:
            unfinished.unlink(missing_ok=True)
        self._room -= self._charge(len(value))
        if self._room < 0:
            self._prune()

    def _prune(self) -> None:
        """Removes the programs that were used longest ago."""
        files = []
        for entry in os.scandir(self._path):
            with suppress(FileNotFoundError):
                if entry.is_file():  # XLA keeps its autotuning in a folder here
                    files.append((entry.stat().st_mtime_ns, entry.name, self._charge(entry.stat().st_size)))
        used = sum(size for _, _, size in files)
        for _, name, size in sorted(files):
            if used <= SHARE_AFTER_PRUNING * self._limit:
                break
            (self._path / name).unlink(missing_ok=True)
            used -= size
        self._room = self._limit - used

    def _charge(self, size: int) -> int:
        return max(size, self._limit // MAX_ENTRIES)


def keep_programs_in(folder: Path) -> None:
    """JAX has no setting for another store. Any other folder that it is given later still gets its own."""

    def open_cache(path: str) -> tuple[CacheInterface, str] | None:
        return (ProgramCache(folder), path) if path == str(folder) else _open_jax_cache(path)

    compilation_cache.get_file_cache = open_cache
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides once whether it has a cache, and may have done so
