"""A model's files, from a folder or the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from moemesh.errors import CheckpointError, InputError, brief
from moemesh.progress import bar_class

# Nothing else is fetched or opened: no code that ships with a model, and no pickles.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    hub_id: str | None = None
    progress: bool | None = None

    @classmethod
    def find(cls, model: str | os.PathLike[str], progress: bool | None = None) -> "ModelFiles":
        """From the hub this fetches only the small files, so a model is checked before its weights come."""
        if not isinstance(model, str | os.PathLike) or not os.fspath(model):
            raise InputError(f"model must be a hub id or a folder, not {brief(model)}")
        path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's version raises for an unknown user)
        if os.path.isdir(path):  # noqa: PTH112 (Path's version raises for a name that is too long)
            return cls(path)
        if isinstance(model, str) and _HUB_ID.fullmatch(model) and not os.path.lexists(path):
            return cls(_download(model, DESCRIPTION_FILES, None, progress), model, progress)
        raise CheckpointError(
            f"{brief(os.fspath(model))} is neither a folder with a config.json nor a hub id like owner/name"
        )

    def fetch(self, names: Collection[str]) -> None:
        """Makes sure that these files are in the folder, if the model has them."""
        if self.hub_id and (absent := [name for name in names if not (self.folder / name).exists()]):
            _download(self.hub_id, absent, self.folder.name, self.progress)  # the folder is named by its commit


def _download(hub_id: str, names: Collection[str], revision: str | None, progress: bool | None) -> Path:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            hub_id, revision=revision, allow_patterns=list(names), tqdm_class=bar_class(progress)
        )
    except Exception as error:  # the hub raises its own errors, and those of whichever HTTP client it uses
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{hub_id} is not a folder, and could not be fetched from the Hugging Face hub: {reason}"
        ) from error
    return Path(folder)
