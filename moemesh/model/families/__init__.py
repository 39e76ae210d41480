"""The model families. Each file here is one, and lists in `MODEL_TYPES` the `model_type`s of config that it builds.

A family whose checkpoints ship a draft head lists its builder in `DRAFT_HEADS`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.heads.plain import PLAIN_HEAD, plain_head
from moemesh.model.quantization import StoredTensor, read_quantization
from moemesh.model.weights import Scope, Target

type Builder = Callable[[Scope, Config], Decoder]  # takes the root of the checkpoint's names, and the text config
type HeadBuilder = Callable[[Scope, Config], DraftHead]  # takes the same


def _gather[Value](table: str) -> dict[str, Value]:
    """Joins the tables of this name in all the files, so that a new family has no other list to join."""
    gathered: dict[str, Value] = {}
    for file in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{file.name}")
        for model_type, builder in getattr(module, table, {}).items():
            assert model_type not in gathered, f"two families build {model_type}"
            gathered[model_type] = builder
    return dict(sorted(gathered.items()))


FAMILIES: dict[str, Builder] = _gather("MODEL_TYPES")
DRAFT_HEADS: dict[str, HeadBuilder] = _gather("DRAFT_HEADS")


def model_type_of(config: Config) -> str:
    """Which of `FAMILIES` a config is for. LongCat's configs name only their class."""
    if not config.has("model_type"):
        classes = config.strings("architectures")
        if any(name.startswith("LongcatFlash") for name in classes):
            return "longcat_flash"
    return config.choice("model_type", among=FAMILIES)


def build_model(config: Config, target: Target, tensors: Mapping[str, StoredTensor | None] | None = None) -> Decoder:
    """Builds the model with abstract weights, which take no memory.

    A checkpoint's `tensors` settle which weights are quantised. Without them, the config does.
    """
    build = FAMILIES[model_type_of(config)]
    return build(_root(config, target, tensors), config.text_model())


def build_head(
    config: Config, target: Target, tensors: Mapping[str, StoredTensor | None] | None = None
) -> DraftHead | None:
    """Builds the draft head of a model's config, or that of a head's own folder, as `build_model` does a model.

    It is None if the family ships no head, or if `tensors` show that this checkpoint was saved without it.
    """
    if config.fields.get("model_type") == PLAIN_HEAD:
        return plain_head(Scope(replace(target, quantization=None)), config)

    build = DRAFT_HEADS.get(model_type_of(config))
    if build is None:
        return None
    head = build(_root(config, target, tensors), config.text_model())
    return head if tensors is None or head.is_among(tensors) else None


def _root(config: Config, target: Target, tensors: Mapping[str, StoredTensor | None] | None) -> Scope:
    quantization = read_quantization(config)
    if quantization is not None:
        quantization = replace(quantization, tensors=tensors)
    return Scope(replace(target, quantization=quantization))
