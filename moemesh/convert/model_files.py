"""A model's files in a local folder. `hub.py` and `remote.py` extend this to the Hugging Face hub and to URLs."""

import os
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from moemesh.defaults import QUANTIZATION_FILES
from moemesh.errors import CheckpointError
from moemesh.files import opened, read_json_object
from moemesh.type_aliases import JsonObject

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
MANIFEST_FILE = "moemesh.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILES = (
    TOKENIZER_CONFIG_FILE,
    "tokenizer.json",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# Nothing else is fetched or opened, besides weights: no code that ships with a model, and no pickles.
DESCRIPTION_FILES = (
    CONFIG_FILE,
    "generation_config.json",
    INDEX_FILE,
    MANIFEST_FILE,
    ADAPTER_CONFIG_FILE,
    *QUANTIZATION_FILES,
    *TOKENIZER_FILES,
)


@dataclass(frozen=True)
class ModelFiles:
    """`folder` has the small files that describe the model. Weights are read through the methods.

    A file can be replaced between two reads. So `watch` notes each file's version before its first read, and what
    was read counts only if `check_unchanged` passes after the last.
    """

    folder: Path
    commit: str | None = None  # only a model from the hub has one
    _versions: dict[str, Hashable] = field(default_factory=dict, init=False, repr=False)  # None for a missing file
    concurrency = 8  # how many reads may run at once

    @property
    def name(self) -> str:
        """The model as messages name it."""
        return self.label().rstrip("/")

    def label(self, name: str = "") -> str:
        """One of the files as messages name it."""
        return str(self.folder / name)

    def read_json(self, name: str, *, optional: bool = False) -> JsonObject:
        """Reads one of the small files. An optional file that is missing gives an empty object."""
        return read_json_object(self.folder / name, optional=optional, origin=self.label(name))

    def fetch(self, names: Collection[str]) -> None:
        """Gets these files ready to be read, if the model has them. Local files always are."""

    def watch(self, names: Iterable[str]) -> None:
        """Notes the version that each of these files has, unless one is noted already."""
        unwatched = [name for name in names if name not in self._versions]
        self._versions.update(self._current_versions(unwatched))

    def check_unchanged(self) -> None:
        """Raises if any watched file has been replaced, written to, added or removed."""
        current = self._current_versions(list(self._versions))
        for name, version in current.items():
            if version != self._versions[name]:
                raise self._changed_error(name)

    def warn_if_stale(self) -> None:
        """Warns if these may not be the source's latest files, which a change to a running model expects."""

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int:
        """The file's length in bytes."""
        with opened(self.folder / name) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, name: str, offset: int, into: bytearray | memoryview) -> None:
        """Fills `into` with the file's bytes from `offset` on."""
        with opened(self.folder / name) as file:
            file.seek(offset)
            bytes_read = file.readinto(into)
            if name in self._versions:
                version = _version_of(os.fstat(file.fileno()))
                if version != self._versions[name]:
                    raise self._changed_error(name)

        if bytes_read != len(into):
            raise CheckpointError(f"{self.label(name)} is truncated; download it again")

    def drop_from_page_cache(self, name: str) -> None:
        """Frees the memory in which the system keeps a file, where it has a call for that."""
        if hasattr(os, "posix_fadvise") and (self.folder / name).exists():
            with opened(self.folder / name) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _current_versions(self, names: list[str]) -> dict[str, Hashable]:
        versions: dict[str, Hashable] = {}
        for name in names:
            try:
                versions[name] = _version_of((self.folder / name).stat())
            except (FileNotFoundError, NotADirectoryError):
                versions[name] = None
            except OSError as error:
                raise CheckpointError(f"cannot read {self.label(name)}: {error.strerror}") from None
        return versions

    def _changed_error(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.label(name)} changed while the checkpoint was being read; try again once it is all written"
        )


def _version_of(status: os.stat_result) -> Hashable:
    """Includes the time of the last change, which a writer cannot set back as it can the time of modification."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
