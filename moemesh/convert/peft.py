"""LoRA adapters as PEFT stores them: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE, ModelFiles
from moemesh.convert.values import FLOATS, are_copies, check_finite
from moemesh.errors import CheckpointError, brief
from moemesh.files import new_folder
from moemesh.model.config import Config
from moemesh.model.decoder import VISION_PREFIXES, Decoder
from moemesh.model.layers import Vocabulary
from moemesh.model.matrix import Matrix, matrices_of
from moemesh.model.weights import Source

WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
FORMAT = "moemesh.adapter"
VERSION = 1
FUSED = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
LAYOUT_CHANGED_IN = (0, 19)  # earlier releases of PEFT took fused experts to be [experts, in, out]
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices", "arrow_config", "kasa_config"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # these ways to start alter the model too
_SAVED_WHOLE = ("embed_tokens", "lm_head")  # PEFT often saves these, whether or not they were trained
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.weight$)")
# Kimi-K3 declares the queries of its residual stream as linear layers and never calls them, so their b stays zero.
_NEVER_CALLED = "_res_proj.lora_B.weight"

type Pair = tuple[np.ndarray, np.ndarray]  # a [..., rank, in] and b [..., out, rank]


@dataclass(frozen=True)
class Adapter:
    """For each `Matrix.name`, its factors [layers, (experts,) ...], with the scale folded into b."""

    factors: dict[str, Pair]
    identity: object = field(default_factory=object)  # keys its cached prefixes, as a name could not

    @property
    def rank(self) -> int:
        return max(a.shape[-2] for a, _ in self.factors.values())


def open_adapter(files: ModelFiles) -> Checkpoint:
    _read_config(files)  # before any weights are fetched
    return Checkpoint(files, WEIGHTS_FILE)


def read_adapter(checkpoint: Checkpoint, model: Decoder) -> Adapter:
    """Every tensor must find its matrix, or be one that changes nothing in a text model."""
    reader = _Reader(checkpoint, model.moe_shape[1])
    factors = {}
    for matrix in matrices_of(model):
        pieces = list(reader.pieces_of(matrix))
        if pieces:
            factors[matrix.name] = _stack(pieces, matrix, model)
    reader.pass_over_inert(model)
    if reader.unused:
        raise CheckpointError(
            f"{reader.label} has {len(reader.unused)} tensors that fit no matrix of this model, such as "
            f"{min(reader.unused)}"
        )
    if not factors:
        raise CheckpointError(f"{reader.label} has no tensors that adapt the text model")
    return Adapter(factors)


def write_adapter(folder: str | os.PathLike[str], pairs: Mapping[str, Pair], alpha: float, base_model: str) -> Path:
    """`pairs` are by transformers' names: of a module, or with an axis of experts, of a fused parameter."""
    from safetensors.numpy import save_file

    parameters = [name for name, (a, _) in pairs.items() if a.ndim == 3]
    tensors: dict[str, np.ndarray] = {}
    for name, (a, b) in pairs.items():
        rank = a.shape[-2]
        module = name if a.ndim == 2 else _wrapper_of(name, parameters)
        if a.ndim == 3:
            a = a.reshape(-1, a.shape[2])
            b = np.moveaxis(b, 0, 2).reshape(b.shape[1], -1)
        tensors |= {f"{PREFIX}{module}.lora_{x}.weight": np.ascontiguousarray(y) for x, y in (("A", a), ("B", b))}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name for name in pairs if name not in parameters],
        "target_parameters": parameters or None,
    }
    with new_folder(folder) as draft:
        (draft / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
        save_file(tensors, draft / WEIGHTS_FILE, {"format": "pt", FORMAT: str(VERSION)})
    return Path(folder).expanduser()


def _wrapper_of(parameter: str, targets: list[str]) -> str | None:
    """PEFT names a fused parameter's factors by its module alone, and nests the wrappers if that has several."""
    module, _, own = parameter.rpartition(".")
    wrapped = [name for name in FUSED if any(f".{module}.{name}".endswith(f".{target}") for target in targets)]
    return module + ".base_layer" * (len(wrapped) - 1 - wrapped.index(own)) if own in wrapped else None


def _read_config(files: ModelFiles) -> Config:
    config = Config(files.read_json(ADAPTER_CONFIG_FILE), files.label(ADAPTER_CONFIG_FILE))
    config.choice("peft_type", among=["LORA"], default="LORA")
    for name in _UNSUPPORTED:
        if config.fields.get(name):
            raise config.error(f"{name} is not supported; only plain LoRA is")
    for module in config.strings("modules_to_save"):
        if not module.endswith(_SAVED_WHOLE):
            raise config.error(f"modules_to_save is not supported for {brief(module)}; only plain LoRA is")
    start = config.fields.get("init_lora_weights")
    if str(start).startswith(_CHANGES_BASE):
        raise config.error(f"init_lora_weights={brief(start)} changes the base model; convert it to plain LoRA")
    return config


def _stack(pieces: list[tuple[tuple[int, ...], Pair]], matrix: Matrix, model: Decoder) -> Pair:
    """One matrix's factors for all its layers and experts, with zeros where the adapter has none."""
    dtype = np.dtype(model.target.dtype)
    leading = len(matrix.weight.origin.layers), *[model.moe_shape[1]] * matrix.is_routed
    rank = max(own_a.shape[-2] for _, (own_a, _) in pieces)
    out, in_ = (axis.size for axis in matrix.axes[-2:])
    a = np.zeros((*leading, rank, in_), dtype)
    b = np.zeros((*leading, out, rank), dtype)
    for place, (own_a, own_b) in pieces:
        own_rank = own_a.shape[-2]
        a[place][..., :own_rank, :] = own_a
        b[place][..., :own_rank] = own_b
    for factor in (a, b):  # the scale, or the model's type, may have made it overflow
        check_finite(f"the adapter for {matrix.name}", factor, dtype)
    return a, b


def _holds(vocabulary: Vocabulary, copy: np.ndarray, model: Decoder) -> bool:
    """Whether this process's part of the embedding or the head equals that of a copy [vocab, hidden]."""
    if copy.shape != (model.vocab_size, model.hidden_size):
        return False
    axis = vocabulary.weight.buffer.axes[1]
    mesh = model.target.mesh
    shards = vocabulary.weight.get_value().addressable_shards
    for start, shard in {shard.index[1].start or 0: shard for shard in shards}.items():
        rows = axis.span(mesh, start // axis.shard_size(mesh))
        if not are_copies(np.asarray(shard.data)[0, : len(rows)], copy[rows.start : rows.stop]):
            return False
    return True


class _Reader:
    def __init__(self, checkpoint: Checkpoint, experts: int) -> None:
        self._config = _read_config(checkpoint.files)
        release = tuple(map(int, re.findall(r"\d{1,9}", str(self._config.fields.get("peft_version") or ""))))
        self._is_transposed = () < release < LAYOUT_CHANGED_IN
        self._checkpoint = checkpoint
        self._experts = experts
        self._stored_names = {name.removeprefix(PREFIX): name for name in checkpoint.tensors}
        self.label = checkpoint.files.label(WEIGHTS_FILE)
        self.unused = set(self._stored_names)

    def pass_over_inert(self, model: Decoder) -> None:
        """Accounts for the tensors that change nothing. A changed copy of the embedding or the head is refused."""
        vocabularies = dict.fromkeys(model.embedding_names, model.embed_tokens)
        vocabularies |= dict.fromkeys(model.head_names, model.embed_tokens if model.lm_head is None else model.lm_head)
        for key in sorted(self.unused):
            vocabulary = vocabularies.get(_WRAPPED.sub("", key))
            if key.startswith(VISION_PREFIXES):
                self.unused.remove(key)
            elif key.endswith(_NEVER_CALLED) and not self._tensor(key, is_used=False).any():
                self.unused -= {key, key.replace("lora_B", "lora_A")}
            elif vocabulary is not None and not _holds(vocabulary, self._tensor(key), model):
                raise CheckpointError(
                    f"{self.label}: {key} differs from the model's, and an adapter cannot replace it; "
                    "merge the adapter into the model"
                )

    def pieces_of(self, matrix: Matrix) -> Iterator[tuple[tuple[int, ...], Pair]]:
        """Each one's place among the layers and experts, and its factors."""
        for entry, layer in enumerate(matrix.weight.origin.layers):
            for source in matrix.sources:
                is_separate = "{expert}" in source.name
                for expert in range(self._experts if is_separate else 1):
                    name = source.name.format(layer=layer, expert=expert)
                    if pair := self._read(name, source, matrix, is_fused=matrix.is_routed and not is_separate):
                        yield (entry, expert) if is_separate else (entry,), pair

    def _read(self, name: str, source: Source, matrix: Matrix, *, is_fused: bool) -> Pair | None:
        module: str | None = name.removesuffix(".weight")
        if is_fused and module == name:
            module = _wrapper_of(name, self._config.strings("target_parameters"))
        keys = [f"{module}.lora_{letter}.weight" for letter in "AB"]
        if not all(key in self._stored_names for key in keys):
            return None
        a, b = (self._tensor(key).astype(np.float32) for key in keys)
        out, in_ = (axis.size for axis in matrix.axes[-2:])
        count = self._experts if is_fused else 1
        is_transposed = is_fused and self._is_transposed
        rank = max(len(a) // count, 1)
        height, width = (in_, out * source.parts) if is_transposed else (out * source.parts, in_)
        if (a.shape, b.shape) != (wanted := ((count * rank, width), (height, count * rank))):
            raise CheckpointError(f"{self.label}: the factors of {module} have shapes {a.shape, b.shape}, not {wanted}")
        if is_fused:
            a = a.reshape(count, rank, width)
            b = np.moveaxis(b.reshape(height, rank, count), 2, 0)
        a, b = (b.mT, a.mT) if is_transposed else (a, b)
        return a, self._scale(name, rank) * b[..., source.part * out : (source.part + 1) * out, :]

    def _tensor(self, key: str, *, is_used: bool = True) -> np.ndarray:
        name = self._stored_names[key]
        tensor = self._checkpoint.tensor(name)
        if len(tensor.shape) != 2 or tensor.dtype not in FLOATS:
            raise CheckpointError(f"{self.label}: {key} must be a matrix of floats")
        array = np.empty(tensor.shape, tensor.dtype)
        self._checkpoint.read(name, 0, array)
        check_finite(f"{self.label}: {key}", array, np.dtype(np.float32))
        if is_used:
            self.unused.discard(key)
        return array

    def _scale(self, name: str, rank: int) -> float:
        patterns: Any = self._config.section("alpha_pattern")
        try:
            own = [p for p in patterns.fields if re.match(rf"(.*\.)?({p})(\.weight)?$", name)]
        except re.error as error:
            raise patterns.error(f"a pattern is not valid: {error}") from None
        alpha = patterns.number(own[0]) if own else self._config.number("lora_alpha", default=8)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", default=False) else rank)
