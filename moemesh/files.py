"""Reading and writing users' files, with errors that name the file.

Where a function takes an `origin`, that is what its messages call the file.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath

from moemesh.errors import CheckpointError, InputError, MoemeshError, brief
from moemesh.redaction import without_secrets
from moemesh.type_aliases import JsonObject

MAX_TEXT_BYTES = 512 * 2**20  # Kimi-K3's tensor index, the largest known, is under 100 MB
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path, origin: object = None) -> Iterator[BufferedReader]:
    """Opens a file to read its bytes. A failure to open it or to read it becomes a `CheckpointError`."""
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


def refuse_lfs_pointer(origin: object, first_bytes: bytes | bytearray) -> None:
    """Raises for the stub that a clone without Git LFS has in place of a large file."""
    if first_bytes.startswith(_LFS_POINTER):
        raise CheckpointError(f"{origin} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path) -> str:
    """Reads one of a model's text files."""
    content = _read_small_file(path, path)
    return decode_text(content, path, CheckpointError)


def decode_text(content: bytes, origin: object, error_type: type[MoemeshError]) -> str:
    """Decodes UTF-8, with or without a byte-order mark."""
    _check_size(content, origin, error_type)
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise error_type(_not_utf8(origin, error)) from None


def parse_json_object(text: str | bytes, origin: object) -> JsonObject:
    """Parses JSON that must be an object."""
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


def read_json_object(path: Path, *, optional: bool = False, origin: object = None) -> JsonObject:
    """Reads a file that must hold a JSON object. An optional file that is missing gives an empty one."""
    if optional and not path.exists():
        return {}
    if origin is None:
        origin = path
    content = _read_small_file(path, origin)
    return parse_json_object(content, origin)


def check_inside(names: Iterable[str], origin: object) -> None:
    """Refuses a file that names other files outside its own folder."""
    for name in names:
        if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{origin} names {brief(name)}, which is outside its folder")


def write_json(path: str | os.PathLike[str], content: object) -> None:
    """Writes a draft and then renames it, so that an interrupted write leaves the old file whole."""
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
    """Gives a draft folder to fill, which becomes `path` only once all of it is on the disk."""
    if "://" in os.fspath(path):
        raise InputError(f"cannot write to the URL {brief(path)}; write to a folder, then upload that")

    try:
        target = Path(path).expanduser().resolve()
        if target.exists() and not _is_empty_folder(target):
            raise InputError(f"{path} already exists; name a new or empty folder")
        target.parent.mkdir(parents=True, exist_ok=True)

        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as private:
            draft = Path(private, "draft")
            draft.mkdir()
            yield draft
            _flush_to_disk(draft)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _read_small_file(path: Path, origin: object) -> bytes:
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


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
