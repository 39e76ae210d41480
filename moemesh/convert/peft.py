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

from moemesh.convert.hub import ModelFiles
from moemesh.convert.matching import FLOATS
from moemesh.convert.safetensors import read_header
from moemesh.errors import CheckpointError, brief
from moemesh.files import new_folder, read_json_object
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.matrix import Matrix, matrices_of
from moemesh.model.weights import Source

CONFIG_FILE, WEIGHTS_FILE, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
FORMAT, VERSION = "moemesh.adapter", 1
FUSED = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
LAYOUT_CHANGED_IN = (0, 19)  # earlier releases of PEFT took fused experts to be [experts, in, out]
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "modules_to_save"),
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices", "arrow_config", "kasa_config"),
)
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # these ways to start alter the model too

type Pair = tuple[np.ndarray, np.ndarray]  # a [..., rank, in] and b [..., out, rank]


@dataclass(frozen=True)
class Adapter:
    """For each `Matrix.name`, its factors [layers, (experts,) ...], with the scale folded into b."""

    factors: dict[str, Pair]
    identity: object = field(default_factory=object)  # keys its cached prefixes, as a name could not

    @property
    def rank(self) -> int:
        return max(a.shape[-2] for a, _ in self.factors.values())


def read_adapter(source: str | os.PathLike[str], model: Decoder) -> Adapter:
    """From a folder, a hub id or a URL. Every tensor must find its matrix."""
    reader, factors = _Reader(ModelFiles.find(source, described_by=[CONFIG_FILE]), model.moe_shape[1]), {}
    for matrix in matrices_of(model):
        if pieces := list(reader.pieces_of(matrix)):
            leading = len(matrix.weight.origin.layers), *[model.moe_shape[1]] * matrix.is_routed
            rank, (out, in_) = max(a.shape[-2] for _, (a, _) in pieces), (axis.size for axis in matrix.axes[-2:])
            a, b = (np.zeros((*leading, *shape), model.target.dtype) for shape in ((rank, in_), (out, rank)))
            for place, (own_a, own_b) in pieces:
                a[place][..., : own_a.shape[-2], :], b[place][..., : own_a.shape[-2]] = own_a, own_b
            factors[matrix.name] = a, b
    if reader.unused or not factors:
        found = (
            f"{len(reader.unused)} tensors that fit no matrix of this model, such as {min(reader.unused, default='')}"
        )
        raise CheckpointError(f"{reader.label} has {found if reader.unused else 'no tensors'}")
    return Adapter(factors)


def write_adapter(folder: str | os.PathLike[str], pairs: Mapping[str, Pair], alpha: float, base_model: str) -> Path:
    """`pairs` are by transformers' names: of a module, or with an axis of experts, of a fused parameter."""
    from safetensors.numpy import save_file

    parameters = [name for name, (a, _) in pairs.items() if a.ndim == 3]
    tensors: dict[str, np.ndarray] = {}
    for name, (a, b) in pairs.items():
        rank, module = a.shape[-2], name if a.ndim == 2 else _wrapper_of(name, parameters)
        if a.ndim == 3:
            a, b = a.reshape(-1, a.shape[2]), np.moveaxis(b, 0, 2).reshape(b.shape[1], -1)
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
        (draft / CONFIG_FILE).write_text(json.dumps(config, indent=1) + "\n")
        save_file(tensors, draft / WEIGHTS_FILE, {"format": "pt", FORMAT: str(VERSION)})
    return Path(folder).expanduser()


def _wrapper_of(parameter: str, targets: list[str]) -> str | None:
    """PEFT names a fused parameter's factors by its module alone, and nests the wrappers if that has several."""
    module, _, own = parameter.rpartition(".")
    wrapped = [name for name in FUSED if any(f".{module}.{name}".endswith(f".{target}") for target in targets)]
    return module + ".base_layer" * (len(wrapped) - 1 - wrapped.index(own)) if own in wrapped else None


class _Reader:
    def __init__(self, files: ModelFiles, experts: int) -> None:
        self._config = config = Config(read_json_object(files.folder / CONFIG_FILE), files.label(CONFIG_FILE))
        config.choice("peft_type", among=["LORA"], default="LORA")
        if used := [name for name in _UNSUPPORTED if config.fields.get(name)]:
            raise config.error(f"{used[0]} is not supported; only plain LoRA is")
        if str(start := config.fields.get("init_lora_weights")).startswith(_CHANGES_BASE):
            raise config.error(f"init_lora_weights={brief(start)} changes the base model; convert it to plain LoRA")
        release = tuple(map(int, re.findall(r"\d{1,9}", str(config.fields.get("peft_version") or ""))))
        self._is_transposed = () < release < LAYOUT_CHANGED_IN
        files.fetch([WEIGHTS_FILE])
        self._files, self._experts, self.label = files, experts, files.label(WEIGHTS_FILE)
        self._tensors = {name.removeprefix(PREFIX): t for name, t in read_header(files, WEIGHTS_FILE)[1].items()}
        self.unused = set(self._tensors)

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
        if not all(key in self._tensors for key in keys):
            return None
        a, b = map(self._tensor, keys)
        (out, in_), count = (axis.size for axis in matrix.axes[-2:]), self._experts if is_fused else 1
        is_transposed, rank = is_fused and self._is_transposed, max(len(a) // count, 1)
        height, width = (in_, out * source.parts) if is_transposed else (out * source.parts, in_)
        if (a.shape, b.shape) != (wanted := ((count * rank, width), (height, count * rank))):
            raise CheckpointError(f"{self.label}: the factors of {module} have shapes {a.shape, b.shape}, not {wanted}")
        if is_fused:
            a, b = a.reshape(count, rank, width), np.moveaxis(b.reshape(height, rank, count), 2, 0)
        a, b = (b.mT, a.mT) if is_transposed else (a, b)
        return a, self._scale(name, rank) * b[..., source.part * out : (source.part + 1) * out, :]

    def _tensor(self, key: str) -> np.ndarray:
        tensor = self._tensors[key]
        array = np.empty(tensor.shape, tensor.dtype)
        self._files.read(WEIGHTS_FILE, tensor.offset, array.reshape(-1).view(np.uint8))
        if array.ndim != 2 or tensor.dtype not in FLOATS or not np.isfinite(array).all():
            raise CheckpointError(f"{self.label}: {key} must be a matrix of finite floats")
        self.unused.discard(key)
        return array.astype(np.float32)

    def _scale(self, name: str, rank: int) -> float:
        patterns: Any = self._config.section("alpha_pattern")
        try:
            own = [p for p in patterns.fields if re.match(rf"(.*\.)?({p})(\.weight)?$", name)]
        except re.error as error:
            raise patterns.error(f"a pattern is not valid: {error}") from None
        alpha = patterns.number(own[0]) if own else self._config.number("lora_alpha", default=8)
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", default=False) else rank)
