"""The format of a converted checkpoint: an Orbax checkpoint of the published tensors, and a manifest of them.

Each Orbax array is one tensor, or the same tensor of many experts, stacked. It is stored as one uncompressed
chunk, so a device reads its share by byte range, as it does from safetensors.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from moemesh.convert.model_files import MANIFEST_FILE, ModelFiles
from moemesh.convert.safetensors import Tensor, parse_header
from moemesh.errors import CheckpointError, brief
from moemesh.files import check_inside

FORMAT = "moemesh.checkpoint"
VERSION = 1
WEIGHTS_FOLDER = "weights"
STACK_BYTES = 2**30  # bounds the memory that converting takes
_MAX_KEY_LENGTH = 200
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")
_UNSAFE_IN_FOLDER_NAME = re.compile(r"[^\w.-]|^\.", re.ASCII)


@dataclass(frozen=True)
class Manifest:
    headers: dict[str, bytes]  # of the original files, which can so be rebuilt bit for bit
    arrays: dict[str, list[str]]  # the tensors that each Orbax array stacks, by its key

    @classmethod
    def of(cls, headers: dict[str, bytes], tensors: Mapping[str, Tensor]) -> "Manifest":
        """Decides which of a checkpoint's tensors go into each array."""
        arrays: dict[str, list[str]] = {}
        for names in _group_experts(tensors):
            per_array = max(STACK_BYTES // tensors[names[0]].nbytes, 1)
            for first in range(0, len(names), per_array):
                key = _UNSAFE_IN_FOLDER_NAME.sub("_", names[first])[:_MAX_KEY_LENGTH]  # Orbax names a folder by it
                if key in arrays:
                    key = f"{key}-{len(arrays)}"
                arrays[key] = names[first : first + per_array]
        return cls(headers, arrays)

    @classmethod
    def read(cls, files: ModelFiles) -> "Manifest":
        """Reads and checks the manifest of a converted checkpoint."""
        content = files.read_json(MANIFEST_FILE)
        label = files.label(MANIFEST_FILE)
        if content.get("format") != FORMAT:
            raise CheckpointError(f"{label} is not the manifest of a converted checkpoint")
        if content.get("version") != VERSION:
            raise CheckpointError(f"{label} has version {brief(content.get('version'))}; this moemesh reads {VERSION}")

        try:
            headers = {file: text.encode() for file, text in content["headers"].items()}
            manifest = cls(headers, content["arrays"])
            check_inside([*manifest.headers, *manifest.arrays], label)
            lost = [name for name, tensor in manifest.stored_tensors() if tensor.nbytes and not tensor.file]
        except (AttributeError, KeyError, TypeError, UnicodeError) as error:
            raise CheckpointError(f"{label} is damaged: {brief(error)}") from None
        if lost:
            raise CheckpointError(f"{label} is damaged: no array holds {lost[0]}")
        return manifest

    def to_json(self) -> str:
        headers = {file: header.decode() for file, header in self.headers.items()}
        return json.dumps({"format": FORMAT, "version": VERSION, "headers": headers, "arrays": self.arrays})

    @cached_property
    def published_tensors(self) -> dict[str, Tensor]:
        """Each tensor, as it lay in the original files."""
        tensors: dict[str, Tensor] = {}
        for file, header in self.headers.items():
            tensors |= parse_header(header, file, f"{file} in {MANIFEST_FILE}")
        return tensors

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor, as it lies in the Orbax checkpoint. One that no array holds has no file."""
        locations = {}
        for key, names in self.arrays.items():
            for index, name in enumerate(names):
                locations[name] = (key, index)

        for name, tensor in self.published_tensors.items():
            key, index = locations.get(name, ("", 0))
            file = _chunk_file(key, axes=1 + len(tensor.shape)) if key else ""
            yield name, replace(tensor, file=file, offset=index * tensor.nbytes)


def is_converted(files: ModelFiles) -> bool:
    """Whether these are the files of a converted checkpoint, and not safetensors."""
    return (files.folder / MANIFEST_FILE).exists()


def _group_experts(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups the tensors that differ only in their expert, in the experts' order. Any other tensor is alone."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.nbytes:  # Orbax stores no empty arrays
            without_expert = _EXPERT_NUMBER.sub("", name)
            groups[without_expert, tensor.dtype, tensor.shape].append(name)
    return [sorted(names, key=_expert_numbers) for names in groups.values()]


def _expert_numbers(name: str) -> list[int]:
    return [int(number) for number in _EXPERT_NUMBER.findall(name)]


def _chunk_file(key: str, axes: int) -> str:
    """The file of an array's only chunk. Zarr names a chunk by its index along each axis."""
    chunk = ".".join(["0"] * axes)
    return f"{WEIGHTS_FOLDER}/{key}/{chunk}"
