"""Safetensors files, read by byte range.

The `safetensors` package maps whole files and hides their offsets. Reading only one device's share straight
into its buffer needs the offsets, so the header is parsed here.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np

from moemesh.convert.hub import ModelFiles
from moemesh.errors import CheckpointError, brief
from moemesh.files import opened, parse_json_object, read_json_object, refuse_lfs_pointer

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: np.dtype
    shape: tuple[int, ...]
    path: Path = Path()
    offset: int = 0  # of its first byte in the file


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        names = _weight_files(files.folder)
        files.fetch(names)
        if names == [SINGLE_FILE] and not (files.folder / SINGLE_FILE).exists():
            raise CheckpointError(
                f"{files.hub_id or files.folder} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors "
                "are read. To run from the config alone, ask for random weights"
            )
        self.paths = [files.folder / name for name in names]
        self.tensors: dict[str, Tensor] = {}
        for path in self.paths:
            found = read_header(path)
            if twice := found.keys() & self.tensors.keys():
                name = min(twice)
                raise CheckpointError(f"{name} is in both {self.tensors[name].path} and {path}")
            self.tensors |= found

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's type with its elements from number `start` on."""
        tensor = self.tensors[name]
        with opened(tensor.path) as file:
            file.seek(tensor.offset + start * tensor.dtype.itemsize)
            if file.readinto(into.reshape(-1).view(np.uint8)) != into.nbytes:  # type: ignore[attr-defined]
                raise CheckpointError(f"{tensor.path} was cut short while {name} was being read")

    def drop_from_page_cache(self) -> None:
        """Frees the memory in which the system keeps the files, where it has a call for that."""
        if hasattr(os, "posix_fadvise"):
            for path in self.paths:
                with opened(path) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_header(path: Path) -> dict[str, Tensor]:
    with opened(path) as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(64)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:8], "little")
        if size < 8 or length > min(MAX_HEADER_BYTES, size - 8):
            raise CheckpointError(f"{path} is truncated or is not a safetensors file; download it again")
        file.seek(8)
        header = parse_json_object(file.read(length), f"the header of {path}")
    header.pop("__metadata__", None)
    return {name: _parse_entry(name, entry, path, 8 + length, size) for name, entry in header.items()}


def _parse_entry(name: str, entry: Any, path: Path, data_start: int, file_size: int) -> Tensor:
    try:
        dtype, shape, (begin, end) = DTYPES[entry["dtype"]], tuple(entry["shape"]), entry["data_offsets"]
        is_sound = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
        is_sound = is_sound and end - begin == math.prod(shape) * dtype.itemsize
    except (KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise CheckpointError(f"{path} has a damaged or unsupported entry for {brief(name)}: {brief(entry)}")
    if data_start + end > file_size:
        raise CheckpointError(
            f"{path} is truncated: it has {file_size} bytes, but {name} ends at {data_start + end}; download it again"
        )
    return Tensor(dtype, shape, path, data_start + begin)


def _weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise CheckpointError(f"{folder / INDEX_FILE} needs a weight_map from tensor names to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        if name.startswith("/") or "\0" in name or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{folder / INDEX_FILE} names {brief(name)}, which is outside its folder")
    return names
