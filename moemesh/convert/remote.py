"""A model's files behind an fsspec URL. The small ones are fetched whole, and weights by byte range."""

import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import fsspec

from moemesh.convert.hub import ModelFiles
from moemesh.errors import CheckpointError, InputError, one_line
from moemesh.files import MAX_TEXT_BYTES

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4)  # the pause before each further attempt
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


class _Missing(CheckpointError):
    pass


@dataclass(frozen=True, kw_only=True)
class RemoteFiles(ModelFiles):
    url: str = field(repr=False)
    system: Any = field(repr=False)
    concurrency = 32

    @classmethod
    def connect(cls, url: str, storage_options: Mapping[str, Any], described_by: Sequence[str]) -> "RemoteFiles":
        protocol = url.partition("://")[0]
        try:
            system, _ = fsspec.url_to_fs(url, **storage_options)
        except ImportError as error:
            advice = f"install moemesh with the extra [{_EXTRAS[protocol]}]" if protocol in _EXTRAS else one_line(error)
            raise InputError(f"{protocol}:// needs another package: {advice}") from None
        except (TypeError, ValueError, OSError) as error:
            raise InputError(f"cannot use this {protocol}:// URL: {one_line(error)}") from None
        files = cls(Path(tempfile.mkdtemp(prefix="moemesh-")), url=url.rstrip("/"), system=system)
        weakref.finalize(files, shutil.rmtree, files.folder, ignore_errors=True)
        files._copy(described_by[0])

        def copy_if_there(name: str) -> None:
            with suppress(_Missing):
                files._copy(name)

        with ThreadPoolExecutor(cls.concurrency) as pool:
            list(pool.map(copy_if_there, described_by[1:]))
        return files

    def label(self, name: str = "") -> str:
        return _CREDENTIALS.sub("", f"{self.url}/{name}")

    def exists(self, name: str) -> bool:
        try:
            return self.size(name) >= 0
        except _Missing:
            return False

    def size(self, name: str) -> int:
        if (size := self._retry(name, self.system.size)) is None:
            raise CheckpointError(f"the server does not give the size of {self.label(name)}")
        return size

    def read(self, name: str, offset: int, into: Any) -> None:
        def read_range(path: str) -> bytes:
            content = self.system.cat_file(path, start=offset, end=offset + len(into))
            if len(content) > len(into):
                raise CheckpointError(f"the server of {self.label(name)} ignores requests for byte ranges")
            if len(content) < len(into):
                raise EOFError("it is truncated")
            return content

        if len(into):
            memoryview(into)[:] = self._retry(name, read_range)

    def _copy(self, name: str) -> None:
        def read_whole(path: str) -> bytes:
            size = self.system.size(path)  # servers refuse any range of an empty file
            return b"" if size == 0 else self.system.cat_file(path, start=0, end=min(size or 2**62, MAX_TEXT_BYTES + 1))

        content = self._retry(name, read_whole)
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(content)

    def _retry[T](self, name: str, request: Callable[[str], T]) -> T:
        path, pauses = f"{self.url}/{quote(name) if self.url.startswith('http') else name}", iter(RETRY_SECONDS)
        while True:
            try:
                return request(path)
            except CheckpointError:
                raise
            except Exception as error:  # each file system raises those of its own client
                # Over HTTP, fsspec reports any failure to learn a size as a missing file, with the real cause attached.
                cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
                status, reason = getattr(cause, "status", None), _CREDENTIALS.sub("", one_line(cause))
                is_passing = isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError)
                if isinstance(error, FileNotFoundError) and not is_passing and (status or 404) == 404:
                    raise _Missing(f"{self.label(name)} is missing") from None
                # A bucket that may be read but not listed answers so for a file that it lacks.
                if isinstance(error, PermissionError) or status in (401, 403):
                    raise _Missing(f"{self.label(name)} is missing, or may not be read: {reason}") from None
                if (pause := next(pauses, None)) is None:
                    attempts = len(RETRY_SECONDS) + 1
                    raise CheckpointError(f"cannot read {self.label(name)} in {attempts} attempts: {reason}") from None
                time.sleep(pause)
