"""A checkpoint's tensors, read by byte range from safetensors files or from a converted checkpoint."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from moemesh.convert.listing import SINGLE_FILE, Listing
from moemesh.convert.manifest import is_converted
from moemesh.convert.model_files import INDEX_FILE, ModelFiles
from moemesh.convert.safetensors import Tensor
from moemesh.errors import CheckpointError

SAMPLE_BYTES = 4096


class Checkpoint:
    """At first it knows only its tensors' names, so that a host can open no more files than it needs.

    All of its files are watched from the start, so one host's `files.check_unchanged()` covers those of the others.

    Args:
        only_file: the one safetensors file to read, as for an adapter. By default the model's files are looked for.
        listing: one of the same files that is in use already, so that its lists are not read again.
    """

    def __init__(self, files: ModelFiles, only_file: str | None = None, listing: Listing | None = None) -> None:
        self.files = files
        self.concurrency = files.concurrency
        self.tensors: dict[str, Tensor | None] = {}  # None until its file is open
        self.headers: dict[str, bytes] = {}  # of the safetensors files
        self.samples: dict[str, int] = {}  # a checksum of each tensor's start, by which hosts compare their copies
        self._listing = Listing(files) if listing is None else listing
        self._weight_map: dict[str, str] = {}  # each tensor's file; empty for a checkpoint of a single file
        self._open_files: set[str] = set()

        self._is_converted = only_file is None and is_converted(files)
        if self._is_converted:
            self._read_manifest()
        elif only_file is None:
            self._find_safetensors(self._listing.file_named_in_config)
        else:
            self._find_safetensors(only_file)
        files.watch(sorted(set(self._weight_map.values())))

    def open(self, names: Collection[str] | None = None) -> None:
        """Fetches and checks the files that hold these tensors. It opens all files if the index lacks one of them."""
        if names is not None and all(name in self._weight_map for name in names):
            wanted = {self._weight_map[name] for name in names}
        else:
            wanted = set(self._weight_map.values())

        closed = sorted(wanted - self._open_files)
        self.files.fetch(closed)
        if self._is_converted:
            self._open_files.update(closed)
        else:
            self._open_safetensors(closed)

    def alias(self, name: str, original: str) -> None:
        """Lets the tensor `original` stand for `name` too, which the checkpoint leaves out."""
        self.open([original])
        self.tensors[name] = self.tensor(original)
        if original in self._weight_map:
            self._weight_map[name] = self._weight_map[original]

    def has_file(self, file: str) -> bool:
        """Whether a safetensors file is one of its own, open or not."""
        return file in self.headers or file in self._weight_map.values()

    def dtype(self, name: str) -> np.dtype:
        return self.tensor(name).dtype

    def tensor(self, name: str) -> Tensor:
        """Describes a tensor whose file is open."""
        tensor = self.tensors[name]
        assert tensor is not None, f"the file of {name} is not open"
        return tensor

    def read(self, name: str, start: int, into: np.ndarray) -> None:
        """Fills a contiguous array of the tensor's type with its elements from number `start` on."""
        tensor = self.tensor(name)
        content = into.reshape(-1).view(np.uint8)
        self.files.read(tensor.file, tensor.offset + start * tensor.dtype.itemsize, content.data)

        # Hosts have few experts in common, and a sharded checkpoint can have half a million.
        is_sharded_expert = bool(self._weight_map) and ".experts." in name
        if start == 0 and not is_sharded_expert:
            sample = content[:SAMPLE_BYTES]
            self.samples[f"the first {len(sample)} bytes of {name}"] = zlib.crc32(sample.data)

    def drop_from_page_cache(self) -> None:
        """Frees the memory in which the system keeps the files that were opened."""
        for file in self._open_files:
            self.files.drop_from_page_cache(file)

    def _read_manifest(self) -> None:
        manifest = self._listing.manifest
        self.headers = manifest.headers
        for name, tensor in manifest.stored_tensors():
            self.tensors[name] = tensor
            if tensor.file:  # an empty tensor has none
                self._weight_map[name] = tensor.file

    def _find_safetensors(self, named_file: str | None) -> None:
        """Lists the tensors of the named file or index, or else of whichever of the usual two the model has."""
        files = self.files
        if named_file is not None and named_file != INDEX_FILE:
            files.fetch([named_file])
            files.watch([named_file])
            self._open_safetensors([named_file])
        elif named_file is None and _has_single_file(files):  # transformers too prefers it to an index
            self._open_safetensors([SINGLE_FILE])
        elif named_file == INDEX_FILE or files.exists(INDEX_FILE):
            self._weight_map = dict(self._listing.weight_map)  # a copy, since `alias` adds to it
            self.tensors = dict.fromkeys(self._weight_map)
        else:
            raise CheckpointError(
                f"{files.name} has neither {SINGLE_FILE} nor {INDEX_FILE}; only safetensors "
                "are read. To run from the config alone, ask for random weights"
            )

    def _open_safetensors(self, file_names: list[str]) -> None:
        with ThreadPoolExecutor(self.concurrency) as pool:
            headers = list(pool.map(self._listing.header, file_names))
        self._open_files.update(file_names)

        for file, header in zip(file_names, headers, strict=True):
            for name in header.tensors:
                duplicate = self.tensors.get(name)
                if duplicate is not None:
                    raise CheckpointError(f"{name} is in both {self.files.label(duplicate.file)} and {file}")
            self.headers[file] = header.content
            self.tensors |= header.tensors

        # A file's own header overrules the index, so a tensor that its open file lacks is forgotten.
        self.tensors = {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor is not None or self._weight_map[name] not in self._open_files
        }


def check_same_copies(samples: Sequence[Mapping[str, int]]) -> None:
    """Compares the processes' `Checkpoint.samples`, since hosts with disks of their own may have different files."""
    first_reader: dict[str, int] = {}  # the first process that has each sample
    for process, own_samples in enumerate(samples):
        for part, checksum in own_samples.items():
            other = first_reader.setdefault(part, process)
            if checksum != samples[other][part]:
                raise CheckpointError(f"processes {other} and {process} have different files: {part} differ")


def _has_single_file(files: ModelFiles) -> bool:
    files.fetch([SINGLE_FILE, INDEX_FILE])  # the hub's client warns if it finds none of the names
    files.watch([SINGLE_FILE])
    return files.exists(SINGLE_FILE)
