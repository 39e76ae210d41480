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
_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")


@dataclass(frozen=True)
class Manifest:
    headers: dict[str, bytes]  # of the original files, which can so be rebuilt bit for bit
    arrays: dict[str, list[str]]  # the tensors that each array stacks

    @classmethod
    def of(cls, headers: dict[str, bytes], tensors: Mapping[str, Tensor]) -> "Manifest":
        alike = defaultdict(list)
        for name, tensor in tensors.items():
            if tensor.nbytes:  # Orbax stores no empty arrays
                alike[_EXPERT.sub("", name), tensor.dtype, tensor.shape].append(name)
        arrays: dict[str, list[str]] = {}
        for names in alike.values():
            names.sort(key=lambda name: list(map(int, _EXPERT.findall(name))))
            count = max(STACK_BYTES // tensors[names[0]].nbytes, 1)
            for first in range(0, len(names), count):
                key = re.sub(r"[^\w.-]|^\.", "_", names[first], flags=re.ASCII)[:200]  # it becomes a folder's name
                arrays[f"{key}-{len(arrays)}" if key in arrays else key] = names[first : first + count]
        return cls(headers, arrays)

    @classmethod
    def read(cls, files: ModelFiles) -> "Manifest":
        content = files.read_json(MANIFEST_FILE)
        label = files.label(MANIFEST_FILE)
        if content.get("format") != FORMAT:
            raise CheckpointError(f"{label} is not the manifest of a converted checkpoint")
        if content.get("version") != VERSION:
            raise CheckpointError(f"{label} has version {brief(content.get('version'))}; this moemesh reads {VERSION}")
        try:
            manifest = cls({file: text.encode() for file, text in content["headers"].items()}, content["arrays"])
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
        headers = (parse_header(header, file, f"{file} in {MANIFEST_FILE}") for file, header in self.headers.items())
        return {name: tensor for tensors in headers for name, tensor in tensors.items()}

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor, as it lies in the Orbax checkpoint."""
        places = {name: (key, index) for key, names in self.arrays.items() for index, name in enumerate(names)}
        for name, tensor in self.published_tensors.items():
            key, index = places.get(name, (None, 0))
            chunk = ".".join("0" * (1 + len(tensor.shape)))  # Zarr names a chunk by its index along each axis
            yield (
                name,
                replace(tensor, file=f"{WEIGHTS_FOLDER}/{key}/{chunk}" if key else "", offset=index * tensor.nbytes),
            )
