"""Reading and writing users' files, with errors that name the file."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from moemesh.errors import CheckpointError, InputError, MoemeshError, brief
from moemesh.redaction import without_secrets

MAX_TEXT_BYTES = 512 * 2**20  # Kimi-K3's tensor index, the largest known, is under 100 MB
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path, origin: object = None) -> Iterator[BinaryIO]:
    """Messages call the file `origin`, if it is a copy of one elsewhere."""
    name = without_secrets(str(origin or path))  # a URL may be given where only a path is taken
    try:
        with path.open("rb") as file:
            yield file
        return
    except FileNotFoundError:
        problem = f"{name} is missing"
    except OSError as error:
        problem = f"cannot read {name}: {error.strerror}"
    raise CheckpointError(problem)


def refuse_lfs_pointer(path: object, start: bytes | bytearray) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    return decode_text(_read_small(path, path), path, CheckpointError)


def decode_text(content: bytes, origin: object, error_type: type[MoemeshError]) -> str:
    """From UTF-8, with or without a byte-order mark."""
    _check_size(content, origin, error_type)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise error_type(_not_utf8(origin, error)) from None


def parse_json_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except UnicodeDecodeError as error:
        raise CheckpointError(_not_utf8(origin, error)) from None
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    except RecursionError:
        raise CheckpointError(f"{origin} is nested too deeply") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not {type(value).__name__}")
    return value


def read_json_object(path: Path, *, optional: bool = False, origin: object = None) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse_json_object(_read_small(path, origin or path), origin or path)


def _read_small(path: Path, origin: object) -> bytes:
    with opened(path, origin) as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    refuse_lfs_pointer(origin, content)
    _check_size(content, origin, CheckpointError)
    return content


def _check_size(content: bytes, origin: object, error_type: type[MoemeshError]) -> None:
    if len(content) > MAX_TEXT_BYTES:
        raise error_type(f"{origin} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")


def _not_utf8(origin: object, error: UnicodeDecodeError) -> str:
    return f"{origin} is not UTF-8 text (byte {error.start}); save it as UTF-8"


def check_inside(names: Iterable[str], origin: object) -> None:
    for name in names:
        if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{origin} names {brief(name)}, which is outside its folder")


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    """An interrupted write leaves the old file whole."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(content) + "\n", encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(f"cannot write {without_secrets(str(path))}: {error.strerror}") from None


@contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to fill, which becomes `path` only once all of it is on the disk."""
    if "://" in os.fspath(path):
        raise InputError(f"cannot write to the URL {brief(path)}; write to a folder, then upload that")
    try:
        target = Path(path).expanduser().resolve()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{path} already exists; name a new or empty folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as private:
            (draft := Path(private, "draft")).mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
