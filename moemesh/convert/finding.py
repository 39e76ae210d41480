"""From what a user calls a model, which is a folder, a hub id or a URL, to its files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from moemesh.convert.hub import HubFiles, is_hub_id
from moemesh.convert.model_files import DESCRIPTION_FILES, ModelFiles
from moemesh.convert.remote import RemoteFiles, is_url
from moemesh.errors import CheckpointError, InputError, brief


def find_files(
    model: str | os.PathLike[str],
    progress: bool | None = None,
    storage_options: Mapping[str, object] | None = None,
    described_by: Sequence[str] = DESCRIPTION_FILES,
    *,
    revision: str | None = None,
) -> ModelFiles:
    """Finds a model's files and fetches only the small ones, so that it can be checked before its weights come.

    Args:
        storage_options: for the fsspec file system of a URL.
        described_by: the small files. Messages say that a model needs the first of them.
        revision: a branch, a tag or a commit of a hub id.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise InputError(f"model must be a hub id, a folder or a URL, not {brief(model)}")
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise InputError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    if revision is not None:
        _check_revision(model, revision)

    if is_url(model):
        return RemoteFiles.connect(str(model), storage_options or {}, described_by)
    if is_hub_id(model):
        return HubFiles.download(str(model), described_by, revision, progress)
    return _open_folder(model, described_by)


def _check_revision(model: object, revision: object) -> None:
    if not isinstance(revision, str) or not revision:
        raise InputError(f"revision must be a branch, a tag or a commit, not {brief(revision)}")
    if not is_hub_id(model):
        raise InputError(f"revision={brief(revision)} needs a hub id, and this model is a folder or a URL")


def _open_folder(model: str | os.PathLike[str], described_by: Sequence[str]) -> ModelFiles:
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's version raises for an unknown user)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path's version raises for a name that is too long)
        raise CheckpointError(
            f"{brief(os.fspath(model))} is not a folder with a {described_by[0]}, a hub id like owner/name or a URL"
        )

    files = ModelFiles(folder)
    files.watch(described_by)
    for name in described_by:
        if (folder / name).is_symlink() and not files.exists(name):
            raise CheckpointError(f"{files.label(name)} is a link to a file that is missing")
    return files
