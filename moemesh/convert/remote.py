"""A model's files behind an fsspec URL. The small ones are fetched whole, and weights by byte range."""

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
from typing import Any, NamedTuple
from urllib.parse import quote

import fsspec

from moemesh.convert.model_files import ModelFiles
from moemesh.errors import CheckpointError, InputError, one_line
from moemesh.files import MAX_TEXT_BYTES
from moemesh.redaction import redact_logs, without_secrets

RETRY_SECONDS = (0.2, 0.5, 1, 2, 4)  # the pause before each further attempt
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# What file systems call the identity of a file's content, and its time, which may be no finer than a second.
_TAG_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha", "ino")
_TIME_FIELDS = ("LastModified", "last_modified", "mtime", "modify", "created")
SETTLED_SECONDS = 60  # after which no write can share a file's Last-Modified, even if clocks differ (RFC 9110, 8.8.2.2)


class _Missing(CheckpointError):
    pass


class _Forbidden(_Missing):
    """A bucket that may be read but not listed answers so for a file that it lacks."""


class _Version(NamedTuple):
    size: int | None
    tag: str | None
    times: tuple[object, ...]
    last_modified: str | None  # from an HTTP server that gives no tag

    def shows_changes(self) -> bool:
        """Whether any later content of the file would have another version."""
        date = parsedate_tz(self.last_modified)
        return self.tag is not None or (date is not None and mktime_tz(date) < time.time() - SETTLED_SECONDS)


class _Span(NamedTuple):
    name: str
    offset: int = 0
    length: int | None = None  # None for the whole of a small file


@dataclass(frozen=True, kw_only=True)
class RemoteFiles(ModelFiles):
    url: str = field(repr=False)
    query: str = field(repr=False)  # of a signed URL, with its question mark. It follows each file's name
    system: Any = field(repr=False)
    _absences: dict[str, _Missing] = field(default_factory=dict, repr=False)  # why each missing file is so
    _checksums: dict[_Span, int] = field(default_factory=dict, repr=False)  # of reads that no version vouches for
    concurrency = 32

    @classmethod
    def connect(cls, url: str, storage_options: Mapping[str, Any], described_by: Sequence[str]) -> "RemoteFiles":
        redact_logs("fsspec.http")
        system = _file_system(url, storage_options)
        address, mark, query = url.partition("?") if _is_http(url) else (url, "", "")
        query = query.replace(" ", "%20")  # in a message, a space would end the URL before its secrets
        folder = Path(tempfile.mkdtemp(prefix="moemesh-"))
        files = cls(folder, url=address.rstrip("/"), query=mark + query, system=system)
        weakref.finalize(files, shutil.rmtree, files.folder, ignore_errors=True)
        files._version(described_by[0])  # this one must be there
        files.watch(described_by)
        files._refuse_forbidden()
        files._for_each(files._copy, filter(files.exists, described_by))
        return files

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

    def read(self, name: str, offset: int, into: Any) -> None:
        if len(into):
            memoryview(into)[:] = self._read(_Span(name, offset, len(into)))

    def check_unchanged(self) -> None:
        """Where a version cannot show that a file is the same, its bytes are read again."""
        super().check_unchanged()
        self._for_each(self._read, list(self._checksums))

    def _version(self, name: str) -> _Version:
        if not self.exists(name):
            raise self._absences[name]
        version = self._versions[name]
        assert isinstance(version, _Version)
        return version

    def _current_versions(self, names: list[str]) -> dict[str, Hashable]:
        def look_up(name: str) -> _Version | None:
            try:
                return self._retry(name, self._describe)
            except _Missing as absence:
                self._absences[name] = absence
                return None

        return dict(zip(names, self._for_each(look_up, names), strict=True))

    def _describe(self, path: str) -> _Version:
        self.system.invalidate_cache(path)  # fsspec shares file systems, and with them any listing made earlier
        details = self.system.info(path)
        tag = next((str(details[name]) for name in _TAG_FIELDS if details.get(name)), None)
        last_modified = None if tag else details.get("Last-Modified")  # mirrors of one file may differ in it
        return _Version(details.get("size"), tag, tuple(map(details.get, _TIME_FIELDS)), last_modified)

    def _refuse_forbidden(self) -> None:
        """A server that calls some files missing means what it says when it forbids another."""
        forbidden = [absence for absence in self._absences.values() if isinstance(absence, _Forbidden)]
        if 0 < len(forbidden) < len(self._absences):
            raise forbidden[0]

    def _copy(self, name: str) -> None:
        if (self._version(name).size or 0) > MAX_TEXT_BYTES:
            raise CheckpointError(f"{self.label(name)} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        content = self._read(_Span(name))
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_bytes(content)

    def _read(self, span: _Span) -> bytes:
        version = self._version(span.name)
        needs_checksum = not version.shows_changes()
        content = self._retry(span.name, partial(self._request, span, version))
        if needs_checksum:
            checksum = zlib.crc32(content)
            if self._checksums.setdefault(span, checksum) != checksum:
                raise self._changed(span.name)
        return content

    def _request(self, span: _Span, version: _Version, path: str) -> bytes:
        options: dict[str, Any] = {}
        if span.length is not None:
            options = {"start": span.offset, "end": span.offset + span.length}
        elif version.size is None:
            options = {"start": 0, "end": MAX_TEXT_BYTES + 1}
        if _is_http(path):  # a compressed copy has a tag and ranges of its own
            options["headers"] = {**self.system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
            if version.tag and version.tag.startswith('"'):  # a weak tag would never match
                options["headers"]["If-Match"] = version.tag
        content = self.system.cat_file(path, **options)
        if span.length is not None and len(content) > span.length:
            raise CheckpointError(f"the server of {self.label(span.name)} ignores requests for byte ranges")
        expected = span.length or version.size or 0
        if len(content) < expected:
            raise EOFError(f"it is truncated: {len(content)} of {expected} bytes came")
        return content

    def _retry[T](self, name: str, request: Callable[[str], T]) -> T:
        """Errors are raised outside the handler, so that they hold on to none with a signed URL in it."""
        path = f"{self.url}/{quote(name)}{self.query}" if _is_http(self.url) else f"{self.url}/{name}"
        for pause in (0, *RETRY_SECONDS):
            time.sleep(pause)
            try:
                return request(path)
            except CheckpointError:
                raise
            except Exception as error:  # each file system raises those of its own client
                status, reason = self._diagnose(error)
            if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
                raise _Missing(f"{self.label(name)} is missing")
            if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise _Forbidden(f"{self.label(name)} is missing, or may not be read: {reason}")
            if status == HTTPStatus.PRECONDITION_FAILED:
                raise self._changed(name)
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

    def _for_each[Item, T](self, function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
        with ThreadPoolExecutor(self.concurrency) as pool:
            return list(pool.map(function, items))


def _file_system(url: str, storage_options: Mapping[str, Any]) -> Any:
    protocol = url.partition("://")[0]
    try:
        return fsspec.url_to_fs(url, **storage_options)[0]
    except ImportError as error:
        advice = f"install moemesh with the extra [{_EXTRAS[protocol]}]" if protocol in _EXTRAS else one_line(error)
        problem = f"{protocol}:// needs another package: {advice}"
    except Exception as error:  # some file systems connect at once, and raise their client's errors
        problem = f"cannot use this {protocol}:// URL: {one_line(error)}"
    raise InputError(problem)


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))
