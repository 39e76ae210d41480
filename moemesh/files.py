"""Reading the files that come with a model, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from moemesh.errors import CheckpointError, MoemeshError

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


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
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
