"""What a saved model takes from the checkpoint that it was loaded from: all but the values of its weights."""

import json
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.config_file import read_config
from moemesh.convert.description import OTHER_TOKENIZER_FILES, copy_matching
from moemesh.convert.head_files import heads_beside
from moemesh.convert.matching import bind_weights, expected_tensors
from moemesh.convert.model_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    DESCRIPTION_FILES,
    INDEX_FILE,
    MANIFEST_FILE,
    ModelFiles,
)
from moemesh.convert.safetensors import Tensor
from moemesh.files import opened
from moemesh.model.families import build_model
from moemesh.model.weights import Target

_KEPT_FILES = set(DESCRIPTION_FILES) - {CONFIG_FILE, INDEX_FILE, MANIFEST_FILE, ADAPTER_CONFIG_FILE}
# Only other programs read these. Nothing else is copied, since a folder may hold anything, such as older weights.
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_IF_AT_HAND = ("*.py", "LICENSE*")


class Template:
    """It keeps the small files in memory, so that a model can be saved after its source has been deleted.

    Args:
        checkpoint: None for a model with random weights.
        description: where the config and the tokenizer are, as `describe` gives it.
    """

    def __init__(self, files: ModelFiles, checkpoint: Checkpoint | None, description: ModelFiles) -> None:
        self.name = files.name
        self.heads_beside = [] if checkpoint is None else heads_beside(checkpoint)
        self._files = files
        self._checkpoint = checkpoint
        self._description = description
        self._config = description.read_json(CONFIG_FILE)
        self._settings = read_config(description)  # with those that a quantiser keeps in its own file
        self._contents: dict[str, bytes] = {}
        for name in _KEPT_FILES:
            if (description.folder / name).is_file():
                with opened(description.folder / name) as file:
                    self._contents[name] = file.read()

    @property
    def tensors(self) -> Mapping[str, Tensor | None]:
        """The checkpoint's, or else those that the config implies. None stands for one whose file was never opened."""
        if self._checkpoint is None:
            return expected_tensors(bind_weights(build_model(self._settings, Target())))
        return self._checkpoint.tensors

    def write_description(self, folder: Path, dtype: np.dtype) -> None:
        """Writes the config, with `dtype` as the model's type, and the tokenizer's and the generation's files."""
        config = json.loads(json.dumps(self._config))
        config.pop("transformers_weights", None)
        config["dtype"] = dtype.name
        for section in (config, config.get("text_config")):
            if isinstance(section, dict):
                section.update(dict.fromkeys(section.keys() & {"dtype", "torch_dtype"}, dtype.name))
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

        copy_matching(self._files.folder, _IF_AT_HAND, folder)
        copy_matching(self._description.folder, OTHER_TOKENIZER_FILES, folder)
        for name, content in self._contents.items():
            _with_parents(folder / name).write_bytes(content)

    def write_processor_files(self, folder: Path) -> None:
        """Copies the settings with which a multimodal model reads images. Raises if the source is out of reach."""
        if "vision_config" not in self._config:
            return
        self._files.fetch(_PROCESSOR_FILES)
        for name in filter(self._files.exists, _PROCESSOR_FILES):
            content = bytearray(self._files.size(name))
            self._files.read(name, 0, content)
            (folder / name).write_bytes(content)

    def other_tensors(self, own: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Reads the tensors that are not among these. Raises if their files have gone, or changed since the load."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            return
        checkpoint.open([name for name in checkpoint.tensors if name not in own])
        for name in [name for name in checkpoint.tensors if name not in own]:
            tensor = checkpoint.tensor(name)
            values = np.empty(tensor.shape, tensor.dtype)
            if values.size:
                checkpoint.read(name, 0, values)
            yield name, values


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    return path
