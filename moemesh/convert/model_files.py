"""A model's files, from a folder or the Hugging Face hub."""

import glob
import logging
import os
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moemesh.defaults import QUANTIZATION_FILES
from moemesh.errors import CheckpointError, InputError, brief, one_line
from moemesh.files import opened, read_json_object
from moemesh.progress import bar_class
from moemesh.redaction import redact_logs

INDEX_FILE = "model.safetensors.index.json"
MANIFEST_FILE = "moemesh.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# Nothing else is fetched or opened, besides weights: no code that ships with a model, and no pickles.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    MANIFEST_FILE,
    ADAPTER_CONFIG_FILE,
    *QUANTIZATION_FILES,
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# Few models need these two, and a cache that another program or release filled may lack them.
_SELDOM_NEEDED = ("added_tokens.json", "chat_template.json")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_URL = re.compile(r"[a-z][a-z0-9+]+://.+", re.ASCII)
_HUB_LOGGERS = ("huggingface_hub.file_download", "huggingface_hub.utils._http")
_HUB_SECONDS = 10

logger = logging.getLogger(__name__)


class _NotCached(CheckpointError):
    """The hub is out of reach, and its cache lacks a file."""


@dataclass(frozen=True)
class ModelFiles:
    """`folder` has the small files that describe the model. Weights are read through the methods.

    A file can be replaced between two reads. So `watch` notes each file's version before its first read, and what
    was read counts only if `check_unchanged` passes after the last.
    """

    folder: Path
    commit: str | None = None  # of a hub id
    _versions: dict[str, Hashable] = field(default_factory=dict, init=False, repr=False)  # None for a missing file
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
        if storage_options is not None and not isinstance(storage_options, Mapping):
            raise InputError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
        if revision is not None:
            _check_revision(model, revision)
        if is_url(model):
            from moemesh.convert.remote import RemoteFiles

            return RemoteFiles.connect(str(model), storage_options or {}, described_by)
        if is_hub_id(model):
            snapshot = _download_description(str(model), described_by, revision, progress)
            return HubFiles(snapshot, commit=snapshot.name, hub_id=str(model), progress=progress)
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's version raises for an unknown user)
        if not os.path.isdir(path):  # noqa: PTH112 (Path's version raises for a name that is too long)
            raise CheckpointError(
                f"{brief(os.fspath(model))} is not a folder with a {described_by[0]}, a hub id like owner/name or a URL"
            )
        files = ModelFiles(path)
        files.watch(described_by)
        for name in described_by:
            if (path / name).is_symlink() and not files.exists(name):
                raise CheckpointError(f"{files.label(name)} is a link to a file that is missing")
        return files

    @property
    def name(self) -> str:
        return self.label().rstrip("/")

    def label(self, name: str = "") -> str:
        """A file as messages name it."""
        return str(self.folder / name)

    def read_json(self, name: str, *, optional: bool = False) -> dict[str, Any]:
        """One of the small files."""
        return read_json_object(self.folder / name, optional=optional, origin=self.label(name))

    def fetch(self, names: Collection[str]) -> None:
        """Gets these files ready to be read, if the model has them."""

    def watch(self, names: Iterable[str]) -> None:
        """Notes the version that each of these files has, unless one is noted already."""
        self._versions.update(self._current_versions([name for name in names if name not in self._versions]))

    def check_unchanged(self) -> None:
        """Raises if any watched file has been replaced, written to, added or removed."""
        for name, version in self._current_versions(list(self._versions)).items():
            if version != self._versions[name]:
                raise self._changed(name)

    def warn_if_stale(self) -> None:
        """For a change to a running model, whose caller expects the source's latest files."""

    def exists(self, name: str) -> bool:
        return (self.folder / name).exists()

    def size(self, name: str) -> int:
        with opened(self.folder / name) as file:
            return os.fstat(file.fileno()).st_size

    def read(self, name: str, offset: int, into: Any) -> None:
        """Fills a buffer of bytes."""
        with opened(self.folder / name) as file:
            file.seek(offset)
            count = file.readinto(into)  # type: ignore[attr-defined]
            if name in self._versions and _version(os.fstat(file.fileno())) != self._versions[name]:
                raise self._changed(name)
        if count != len(into):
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
                versions[name] = _version((self.folder / name).stat())
            except (FileNotFoundError, NotADirectoryError):
                versions[name] = None
            except OSError as error:
                raise CheckpointError(f"cannot read {self.label(name)}: {error.strerror}") from None
        return versions

    def _changed(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.label(name)} changed while the checkpoint was being read; try again once it is all written"
        )


@dataclass(frozen=True, kw_only=True)
class HubFiles(ModelFiles):
    """One commit of a repository, in the hub client's cache."""

    hub_id: str
    progress: bool | None

    @property
    def name(self) -> str:
        return self.hub_id

    def fetch(self, names: Collection[str]) -> None:
        if not all(map(self.exists, names)):
            _download(self.hub_id, names, self.commit, self.progress)

    def watch(self, names: Iterable[str]) -> None:
        """A commit never changes, though any process may add its other files to the cache."""

    def warn_if_stale(self) -> None:
        """The hub's client falls back on its cache without a word."""
        import huggingface_hub

        try:
            huggingface_hub.HfApi().repo_info(self.hub_id, revision=self.commit, timeout=_HUB_SECONDS)
        except Exception as error:  # as in `_download`
            message = "The hub could not be asked about %s, so its cached commit %s is read: %s"
            logger.warning(message, self.hub_id, self.commit, one_line(error))


def is_url(model: object) -> bool:
    return isinstance(model, str) and bool(_URL.fullmatch(model))


def is_hub_id(model: object) -> bool:
    """A folder of the same name comes first."""
    return isinstance(model, str) and bool(_HUB_ID.fullmatch(model)) and not os.path.lexists(model)


def _version(status: os.stat_result) -> Hashable:
    """A writer can set the time of modification back, but not that of the change."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_revision(model: object, revision: object) -> None:
    if not isinstance(revision, str) or not revision:
        raise InputError(f"revision must be a branch, a tag or a commit, not {brief(revision)}")
    if not is_hub_id(model):
        raise InputError(f"revision={brief(revision)} needs a hub id, and this model is a folder or a URL")


def _download_description(hub_id: str, names: Collection[str], revision: str | None, progress: bool | None) -> Path:
    try:
        return _download(hub_id, names, revision, progress)
    except _NotCached as error:
        snapshot = _download(hub_id, [name for name in names if name not in _SELDOM_NEEDED], revision, progress)
        logger.warning("Going on without a file that few models need. %s", error)
        return snapshot


def _download(hub_id: str, names: Collection[str], revision: str | None, progress: bool | None) -> Path:
    """The folder of the revision's files, which is named by its commit."""
    import huggingface_hub

    redact_logs(*_HUB_LOGGERS)  # the hub redirects to signed URLs
    patterns = [glob.escape(name) for name in names]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, revision=revision, allow_patterns=patterns, tqdm_class=bar_class(progress)
            )
        )
    except Exception as error:  # the hub raises its own errors, and those of whichever HTTP client it uses
        reason = one_line(error)
        is_out_of_reach = huggingface_hub.constants.HF_HUB_OFFLINE or hasattr(error, "snapshot_path")
    # Raised out here, so that it holds on to no error with a signed URL in it.
    at_revision = f" at revision {brief(revision)}" if revision else ""
    raise (_NotCached if is_out_of_reach else CheckpointError)(
        f"{hub_id} is not a folder, and could not be fetched from the Hugging Face hub{at_revision}: {reason}"
    )
