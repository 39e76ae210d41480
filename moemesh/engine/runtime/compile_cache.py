"""Keeps compiled programs in a folder, from one start to the next.

`ProgramCache` stands in for JAX's own store. With a size limit, that one reads every entry at each write, under a
lock. Without one, it lets a process read what another is still writing. And it never replaces a damaged entry.
"""

import logging
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface
from jax._src.lru_cache import LRUCache

CACHE_BYTES = 2 * 2**30
MAX_ENTRIES = 16384  # keeps pruning quick, however small the programs are
SHARE_AFTER_PRUNING = 0.9  # so that many writes pass before the next pruning
CHECKSUM_BYTES = 4

_open_jax_cache = compilation_cache.get_file_cache

logger = logging.getLogger(__name__)


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache. Whatever the user has set for it stays as it is."""
    if not jax.config.jax_enable_compilation_cache:
        return
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir:
        replace_damaged_programs()
        return

    try:
        folder = _cache_home().expanduser() / "programs"
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        logger.warning("Compiled programs will not be kept (%s); set MOEMESH_CACHE to a folder you can write.", error)
        return
    keep_programs_in(folder)


def _cache_home() -> Path:
    if chosen := os.environ.get("MOEMESH_CACHE"):
        return Path(chosen)
    user_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(user_caches, "moemesh")


class _Entry(NamedTuple):
    """A file in the cache. Entries sort with the least recently used first."""

    last_used_ns: int
    name: str
    charge: int  # the bytes that it counts for


class ProgramCache(CacheInterface):
    """A file for each program. Processes share it with no lock, since a file gets its name only once it is whole.

    A crash or a copy can still damage one, so each ends with a checksum. A damaged program counts as absent, and is
    replaced once it has been compiled again.
    """

    def __init__(self, folder: Path, limit: int = CACHE_BYTES) -> None:
        self._path = folder
        self._limit = limit
        self._room = 0  # what this process may still write before it looks at the folder again

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self._path / key).read_bytes()
        except OSError:
            return None
        program = entry[:-CHECKSUM_BYTES]
        if not program or entry[-CHECKSUM_BYTES:] != _checksum(program):
            return None
        with suppress(OSError):  # the folder is read-only, or another process has just pruned the file
            os.utime(self._path / key)
        return program

    def put(self, key: str, value: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)  # the user may have cleared the cache since the start
        unfinished = self._path / f"{uuid.uuid4().hex}.part"
        try:
            unfinished.write_bytes(value + _checksum(value))
            unfinished.replace(self._path / key)
        finally:
            unfinished.unlink(missing_ok=True)
        self._room -= self._charge(len(value))
        if self._room < 0:
            self._prune()

    def _prune(self) -> None:
        """Removes the programs that were used longest ago."""
        entries = self._entries()
        used = sum(entry.charge for entry in entries)
        for entry in sorted(entries):
            if used <= SHARE_AFTER_PRUNING * self._limit:
                break
            (self._path / entry.name).unlink(missing_ok=True)
            used -= entry.charge
        self._room = self._limit - used

    def _entries(self) -> list[_Entry]:
        entries = []
        for file in os.scandir(self._path):
            with suppress(FileNotFoundError):  # another process has just pruned it
                if file.is_file():  # the kernels' trials have a folder here
                    status = file.stat()
                    entries.append(_Entry(status.st_mtime_ns, file.name, self._charge(status.st_size)))
        return entries

    def _charge(self, size: int) -> int:
        """Small programs count for more than their size, so that the folder holds at most `MAX_ENTRIES`."""
        return max(size, self._limit // MAX_ENTRIES)


class ReplacingCache(CacheInterface):
    """JAX's own store, for a folder that the user gave to JAX and that other programs may read."""

    def __init__(self, store: LRUCache) -> None:
        self._store = store
        self._path = store.path

    def get(self, key: str) -> bytes | None:
        return self._store.get(key)

    def put(self, key: str, value: bytes) -> None:
        """JAX writes only what it could not read, so an entry that is already there may be damaged."""
        with suppress(OSError):
            (self._path / f"{key}-cache").unlink()
        self._store.put(key, value)


def keep_programs_in(folder: Path) -> None:
    """Makes JAX keep its programs in a `ProgramCache` in this folder.

    JAX has no setting for another store, so this replaces the function that opens one. Any other folder that JAX is
    given later still gets JAX's own store.
    """

    def open_cache(path: str) -> tuple[CacheInterface, str] | None:
        if path == str(folder):
            return ProgramCache(folder), path
        return _open_replacing_cache(path)

    # XLA would keep its autotuning here too, with no limit, and fail to compile if one of those files were damaged.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.get_file_cache = open_cache
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX decides once whether it has a cache, and may have done so


def replace_damaged_programs() -> None:
    """Makes JAX overwrite the entries that it cannot read, in the folder that the user gave to it."""
    if compilation_cache.get_file_cache is _open_jax_cache:
        compilation_cache.get_file_cache = _open_replacing_cache
        compilation_cache.reset_cache()


def _open_replacing_cache(path: str) -> tuple[CacheInterface, str] | None:
    opened = _open_jax_cache(path)
    if opened is None:
        return None
    store, opened_path = opened
    if isinstance(store, LRUCache):
        return ReplacingCache(store), opened_path
    return opened


def _checksum(program: bytes) -> bytes:
    return zlib.crc32(program).to_bytes(CHECKSUM_BYTES)
