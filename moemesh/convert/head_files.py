"""The two places beside a checkpoint, and outside its index, where a model's folder may have a draft head."""

import shutil
from pathlib import Path

from moemesh.convert.checkpoint import Checkpoint
from moemesh.errors import CheckpointError, one_line

HEAD_FOLDER = "draft_head"  # where `save_model` puts a head that was loaded apart from its model
HEAD_FILE = "mtp.safetensors"  # where some quantised releases keep theirs, in floats


def heads_beside(checkpoint: Checkpoint) -> list[Path]:
    """Those that are on this machine."""
    folder = checkpoint.files.folder
    heads = []
    if (folder / HEAD_FOLDER).is_dir():
        heads.append(folder / HEAD_FOLDER)
    if (folder / HEAD_FILE).is_file() and not checkpoint.has_file(HEAD_FILE):
        heads.append(folder / HEAD_FILE)
    return heads


def copy_head(head: Path, folder: Path) -> None:
    """Copies one of `heads_beside` into a model's new folder."""
    try:
        if head.is_dir():
            shutil.copytree(head, folder / head.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(head, folder / head.name)
    except OSError as error:
        shutil.rmtree(folder / head.name, ignore_errors=True)
        (folder / head.name).unlink(missing_ok=True)
        raise CheckpointError(f"cannot copy the draft head {head}: {one_line(error)}") from None
