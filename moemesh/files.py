"""Reading and writing users' files, with errors that name the file."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from moemesh.errors import CheckpointError, InputError, MoemeshError, brief

MAX_TEXT_BYTES = 512 * 2**20  # Kimi-K3's tensor index, the largest known, is under 100 MB
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def refuse_lfs_pointer(path: object, start: bytes | bytearray) -> None:
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    with opened(path) as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    refuse_lfs_pointer(path, content)
    return decode_text(content, path, CheckpointError)


def decode_text(content: bytes, origin: object, error_type: type[MoemeshError]) -> str:
    """From UTF-8 or (as some Windows tools write) UTF-16, without the byte-order mark."""
    if len(content) > MAX_TEXT_BYTES:
        raise error_type(f"{origin} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise error_type(f"{origin} is not UTF-8 text (byte {error.start})") from None


def parse_json_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}") from None
    except RecursionError:
        raise CheckpointError(f"{origin} is nested too deeply") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not {type(value).__name__}")
    return value


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse_json_object(read_text(path), path)


def check_inside(names: Iterable[str], origin: object) -> None:
    for name in names:
        if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{origin} names {brief(name)}, which is outside its folder")


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    """An interrupted write leaves the old file whole."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(content) + "\n")
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise InputError(f"cannot write {path}: {error.strerror}") from None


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
