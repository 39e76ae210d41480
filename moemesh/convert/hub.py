"""A model's files, from a folder or the Hugging Face hub."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moemesh.errors import CheckpointError, InputError, brief, one_line
from moemesh.files import opened
from moemesh.progress import bar_class

INDEX_FILE, MANIFEST_FILE = "model.safetensors.index.json", "moemesh.json"
# Nothing else is fetched or opened, besides weights: no code that ships with a model, and no pickles.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    MANIFEST_FILE,
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_URL = re.compile(r"[a-z][a-z0-9+]+://.+", re.ASCII)


@dataclass(frozen=True)
class ModelFiles:
    """`folder` has the small files that describe the model. Weights are read through the methods."""

    folder: Path
    hub_id: str | None = None
    progress: bool | None = None
    concurrency = 8  # reads at once

    @staticmethod
    def find(
        model: str | os.PathLike[str],
        progress: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        described_by: Sequence[str] = DESCRIPTION_FILES,
        *,
        revision: str | None = None,
    ) -> "ModelFiles":
        """This fetches only the small files, so a model is checked before its weights come."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub id, a folder or a URL, not {brief(model)}")
        if revision is not None:
            _check_revision(model, revision)
        if isinstance(model, str) and _URL.fullmatch(model):
            from moemesh.convert.remote import RemoteFiles

            return RemoteFiles.connect(model, storage_options or {}, described_by)
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's version raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (Path's version raises for a name that is too long)
            return ModelFiles(path)
        if isinstance(model, str) and is_hub_id(model):
            return ModelFiles(_download(model, described_by, revision, progress), model, progress)
        raise CheckpointError(
            f"{brief(os.fspath(model))} is not a folder with a {described_by[0]}, a hub id like owner/name or a URL"
        )

    @property
    def name(self) -> str:
        return self.hub_id or self.label().rstrip("/")

    def label(self, name: str = "") -> str:
        """A file as messages name it."""
        return str(self.folder / name)

    def fetch(self, names: Collection[str]) -> None:
        """Gets these files ready to be read, if the model has them."""
        if self.hub_id and (absent := [name for name in names if not (self.folder / name).exists()]):
            _download(self.hub_id, absent, self.folder.name, self.progress)  # the folder is named by its commit

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int:
        with opened(self.folder / name) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, name: str, offset: int, into: Any) -> None:
        """Fills a buffer of bytes."""
        with opened(self.folder / name) as file:
            file.seek(offset)
            if file.readinto(into) != len(into):  # type: ignore[attr-defined]
                raise CheckpointError(f"{self.label(name)} is truncated; download it again")

    def drop_from_page_cache(self, name: str) -> None:
        """Frees the memory in which the system keeps a file, where it has a call for that."""
        if hasattr(os, "posix_fadvise") and (self.folder / name).exists():
            with opened(self.folder / name) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def is_hub_id(model: object) -> bool:
    """A folder of the same name comes first."""
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not os.path.lexists(model)


def _check_revision(model: object, revision: object) -> None:
    if not isinstance(revision, str) or not revision:
        raise InputError(f"revision must be a branch, a tag or a commit, not {brief(revision)}")
    if not is_hub_id(model):
        raise InputError(f"revision={brief(revision)} needs a hub id, and this model is a folder or a URL")


def _download(hub_id: str, names: Collection[str], revision: str | None, progress: bool | None) -> Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            hub_id, revision=revision, allow_patterns=list(names), tqdm_class=bar_class(progress)
        )
    except Exception as error:  # the hub raises its own errors, and those of whichever HTTP client it uses
        raise CheckpointError(
            f"{hub_id} is not a folder, and could not be fetched from the Hugging Face hub: {one_line(error)}"
        ) from error
    return Path(folder)
