"""A model's files behind an fsspec URL. The small ones are fetched whole, and weights by byte range."""

import re
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from moemesh.convert.model_files import ModelFiles
from moemesh.errors import CheckpointError, InputError, one_line
from moemesh.files import MAX_TEXT_BYTES
from moemesh.redaction import redact_logs, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4)  # the pause before each further attempt
SETTLED_SECONDS = 60  # after which no write can share a file's Last-Modified, even if clocks differ (RFC 9110, 8.8.2.2)
_URL = re.compile(r"[a-z][a-z0-9+]+://.+", re.ASCII)
_EXTRA_OF_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# What file systems call the identity of a file's content, and its time, which may be no finer than a second.
_TAG_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha", "ino")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "modify", "created")


class _Missing(CheckpointError):
    """The server does not have a file."""


class _Forbidden(_Missing):
    """The server refuses a file. A bucket that may be read but not listed answers so for a file that it lacks."""


class _Version(NamedTuple):
    """What a server tells of a file, by which a change to it can be seen."""

    size: int | None
    tag: str | None
    times: tuple[object, ...]
    last_modified: str | None  # from an HTTP server that gives no tag

    def shows_changes(self) -> bool:
        """Whether any later content of the file would have another version."""
        date = parsedate_tz(self.last_modified)
        if self.tag is not None:
            return True
        return date is not None and mktime_tz(date) < time.time() - SETTLED_SECONDS


class _ByteRange(NamedTuple):
    name: str
    offset: int = 0
    length: int | None = None  # None for the whole of a small file


@dataclass(frozen=True, kw_only=True)
class RemoteFiles(ModelFiles):
    """`folder` is a temporary one, with copies of the small files. Weights are never copied to the disk."""

    url: str = field(repr=False)
    query: str = field(repr=False)  # of a signed URL, with its question mark. It follows each file's name
    file_system: "AbstractFileSystem" = field(repr=False)
    _absences: dict[str, _Missing] = field(default_factory=dict, repr=False)  # the error for each missing file
    _checksums: dict[_ByteRange, int] = field(default_factory=dict, repr=False)  # of reads that no version vouches for
    concurrency = 32

    @classmethod
    def connect(cls, url: str, storage_options: Mapping[str, object], described_by: Sequence[str]) -> "RemoteFiles":
        """Copies the small files `described_by`, of which the first must exist."""
        redact_logs("fsspec.http")
        file_system = _open_file_system(url, storage_options)
        address, query = _split_query(url)
        folder = Path(tempfile.mkdtemp(prefix="moemesh-"))
        files = cls(folder, url=address.rstrip("/"), query=query, file_system=file_system)
        weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
        files.copy_description(described_by)
        return files

    def copy_description(self, names: Sequence[str]) -> None:
        """Copies to `folder` those of these small files that exist."""
        self._version(names[0])  # this one must be there
        self.watch(names)
        self._refuse_forbidden()
        present = [name for name in names if self.exists(name)]
        self._map_in_threads(self._copy, present)

    def label(self, name: str = "") -> str:
        address = without_secrets(self.url + self.query).partition("?")[0]
        return f"{address.rstrip('/')}/{name}"

    def exists(self, name: str) -> bool:
        self.watch([name])
        return self._versions[name] is not None

    def size(self, name: str) -> int:
        size = self._version(name).size
        if size is None:
            raise CheckpointError(f"the server does not give the size of {self.label(name)}")
        return size

    def read(self, name: str, offset: int, into: bytearray | memoryview) -> None:
        if len(into):
            byte_range = _ByteRange(name, offset, len(into))
            memoryview(into)[:] = self._read(byte_range)

    def check_unchanged(self) -> None:
        """Where a version cannot show that a file is the same, its bytes are read again."""
        super().check_unchanged()
        self._map_in_threads(self._read, list(self._checksums))

    def _version(self, name: str) -> _Version:
        """The version that was noted for a file. Raises if the file is missing."""
        if not self.exists(name):
            raise self._absences[name]
        version = self._versions[name]
        assert isinstance(version, _Version)
        return version

    def _current_versions(self, names: list[str]) -> dict[str, Hashable]:
        def look_up(name: str) -> _Version | None:
            try:
                return self._with_retries(name, self._request_version)
            except _Missing as absence:
                self._absences[name] = absence
                return None

        versions = self._map_in_threads(look_up, names)
        return dict(zip(names, versions, strict=True))

    def _request_version(self, path: str) -> _Version:
        self.file_system.invalidate_cache(path)  # fsspec shares file systems, and with them any listing made earlier
        details = self.file_system.info(path)
        tags = [details[name] for name in _TAG_FIELDS if details.get(name)]
        tag = str(tags[0]) if tags else None
        times = tuple(details.get(name) for name in _TIME_FIELDS)
        last_modified = None if tag else details.get("Last-Modified")  # mirrors of one file may differ in it
        return _Version(details.get("size"), tag, times, last_modified)

    def _refuse_forbidden(self) -> None:
        """A server that calls some files missing means what it says when it forbids another."""
        forbidden = [absence for absence in self._absences.values() if isinstance(absence, _Forbidden)]
        if 0 < len(forbidden) < len(self._absences):
            raise forbidden[0]

    def _copy(self, name: str) -> None:
        size = self._version(name).size
        if size is not None and size > MAX_TEXT_BYTES:
            raise CheckpointError(f"{self.label(name)} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")

        content = self._read(_ByteRange(name))
        copy = self.folder / name
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)

    def _read(self, byte_range: _ByteRange) -> bytes:
        """Reads part of a file. If its version would not show a change, this compares it with any earlier read."""
        version = self._version(byte_range.name)
        needs_checksum = not version.shows_changes()
        content = self._with_retries(byte_range.name, partial(self._request_bytes, byte_range, version))

        if needs_checksum:
            checksum = zlib.crc32(content)
            first_checksum = self._checksums.setdefault(byte_range, checksum)
            if checksum != first_checksum:
                raise self._changed_error(byte_range.name)
        return content

    def _request_bytes(self, byte_range: _ByteRange, version: _Version, path: str) -> bytes:
        options: dict[str, object] = {}
        if byte_range.length is not None:
            options = {"start": byte_range.offset, "end": byte_range.offset + byte_range.length}
        elif version.size is None:
            options = {"start": 0, "end": MAX_TEXT_BYTES + 1}
        if _is_http(path):
            options["headers"] = self._http_headers(version)
        content = self.file_system.cat_file(path, **options)

        if byte_range.length is not None and len(content) > byte_range.length:
            raise CheckpointError(f"the server of {self.label(byte_range.name)} ignores requests for byte ranges")
        expected = version.size if byte_range.length is None else byte_range.length
        if expected is not None and len(content) < expected:
            raise EOFError(f"it is truncated: {len(content)} of {expected} bytes came")
        return content

    def _http_headers(self, version: _Version) -> dict[str, str]:
        """The user's headers, and those that ask for exactly this version of a file."""
        headers = {**self.file_system.kwargs.get("headers", {})}
        headers["Accept-Encoding"] = "identity"  # a compressed copy has a tag and ranges of its own
        if version.tag and version.tag.startswith('"'):  # a weak tag would never match
            headers["If-Match"] = version.tag
        return headers

    def _with_retries[T](self, name: str, request: Callable[[str], T]) -> T:
        """Calls `request` with the file's URL until it works, or fails in a way that no retry would mend."""
        path = f"{self.url}/{quote(name)}{self.query}" if _is_http(self.url) else f"{self.url}/{name}"
        for pause in (0, *RETRY_SECONDS):
            time.sleep(pause)
            try:
                return request(path)
            except CheckpointError:
                raise
            except Exception as error:  # each file system raises those of its own client
                status, reason = self._diagnose(error)

            # These are raised outside the handler, so that they hold on to no error with a signed URL in it.
            if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise _Missing(f"{self.label(name)} is missing")
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise _Forbidden(f"{self.label(name)} is missing, or may not be read: {reason}")
            if status == HTTPStatus.PRECONDITION_FAILED:
                raise self._changed_error(name)
        raise CheckpointError(f"cannot read {self.label(name)} in {len(RETRY_SECONDS) + 1} attempts: {reason}")

    def _diagnose(self, error: BaseException) -> tuple[int | None, str]:
        """The HTTP status that an error stands for, if any, and its text."""
        # Over HTTP, fsspec reports any failure to describe a file as a missing file, with the real cause attached.
        if _is_http(self.url) and isinstance(error, FileNotFoundError) and error.__cause__:
            error = error.__cause__

        reason = one_line(error)
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return HTTPStatus.NOT_FOUND, reason
        if isinstance(error, PermissionError):
            return HTTPStatus.FORBIDDEN, reason
        return getattr(error, "status", None), reason

    def _map_in_threads[Item, T](self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(function, items))


def is_url(model: object) -> bool:
    return isinstance(model, str) and bool(_URL.fullmatch(model))


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _split_query(url: str) -> tuple[str, str]:
    """The address, and the query with its question mark. Only an HTTP URL has a query."""
    if not _is_http(url):
        return url, ""
    address, mark, query = url.partition("?")
    return address, mark + query.replace(" ", "%20")  # in a message, a space would end the URL before its secrets


def _open_file_system(url: str, storage_options: Mapping[str, object]) -> "AbstractFileSystem":
    import fsspec  # only URLs need it

    protocol = url.partition("://")[0]
    try:
        file_system, _ = fsspec.url_to_fs(url, **storage_options)
        return file_system
    except ImportError as error:
        extra = _EXTRA_OF_PROTOCOL.get(protocol)
        advice = f"install moemesh with the extra [{extra}]" if extra else one_line(error)
        problem = f"{protocol}:// needs another package: {advice}"
    except Exception as error:  # some file systems connect at once, and raise their client's errors
        problem = f"cannot use this {protocol}:// URL: {one_line(error)}"
    raise InputError(problem)
