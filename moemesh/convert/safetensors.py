"""The header of a safetensors file.

The `safetensors` package maps whole files and hides their offsets. Reading only one device's share straight
into its buffer needs the offsets, so the header is parsed here.
"""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from moemesh.convert.model_files import ModelFiles
from moemesh.errors import CheckpointError, brief
from moemesh.files import parse_json_object, refuse_lfs_pointer

LENGTH_BYTES = 8  # a file starts with the length of its header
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
    file: str = ""
    offset: int = 0  # of its first byte in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(files: ModelFiles, file: str) -> tuple[bytes, dict[str, Tensor]]:
    """The header as it is stored, and its tensors."""
    size = files.size(file)
    label = files.label(file)
    files.read(file, 0, start := bytearray(min(size, 64)))
    refuse_lfs_pointer(label, start)
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > min(MAX_HEADER_BYTES, size - LENGTH_BYTES):
        raise CheckpointError(f"{label} is truncated or is not a safetensors file; download it again")
    files.read(file, LENGTH_BYTES, header := bytearray(length))
    tensors = parse_header(bytes(header), file, label)
    for name, tensor in tensors.items():
        if (end := tensor.offset + tensor.nbytes) > size:
            raise CheckpointError(
                f"{label} is truncated: it has {size} bytes, but {name} ends at {end}; download it again"
            )
    return bytes(header), tensors


def parse_header(header: bytes, file: str, label: str) -> dict[str, Tensor]:
    def parse_entry(name: str, entry: Any) -> Tensor:
        try:
            dtype = DTYPES[entry["dtype"]]
            shape = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            is_sound = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
            is_sound = is_sound and end - begin == math.prod(shape) * dtype.itemsize
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise CheckpointError(f"{label} has a damaged or unsupported entry for {brief(name)}: {brief(entry)}")
        return Tensor(dtype, shape, file, LENGTH_BYTES + len(header) + begin)

    entries = parse_json_object(header, f"the header of {label}")
    return {name: parse_entry(name, entry) for name, entry in entries.items() if name != "__metadata__"}
