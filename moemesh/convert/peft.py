"""Reads a LoRA adapter in PEFT's format, and matches its tensors to a model's matrices."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moemesh.convert.checkpoint import Checkpoint
from moemesh.convert.model_files import ADAPTER_CONFIG_FILE, ModelFiles
from moemesh.convert.peft_format import PREFIX, WEIGHTS_FILE, Pair, factor_names, wrapper_of
from moemesh.convert.values import FLOATS, are_copies, check_finite
from moemesh.errors import CheckpointError, brief
from moemesh.model.config import Config
from moemesh.model.decoder import VISION_PREFIXES, Decoder
from moemesh.model.layers import Vocabulary
from moemesh.model.matrix import Matrix, matrices_of
from moemesh.model.weights import Source, Weight

LAYOUT_CHANGED_IN = (0, 19)  # earlier releases of PEFT took fused experts to be [experts, in, out]
_UNSUPPORTED_FIELDS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "layer_replication",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
_INITS_THAT_CHANGE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_SAVED_WHOLE = ("embed_tokens", "lm_head")  # PEFT often saves these, whether or not they were trained
_WRAPPER_IN_NAME = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.weight$)")
# Kimi-K3 declares the queries of its residual stream as linear layers and never calls them, so their b stays zero.
_NEVER_CALLED = "_res_proj.lora_B.weight"


@dataclass(frozen=True)
class Adapter:
    """For each `Matrix.name`, its factors [layers, (experts,) ...], with the scale folded into b."""

    factors: dict[str, Pair]

    @property
    def rank(self) -> int:
        return max(pair.rank for pair in self.factors.values())


class _Piece(NamedTuple):
    """The factors that an adapter stores for one layer of a matrix, or for one expert in that layer."""

    position: tuple[int, ...]  # in the matrix's stack: (layer,) or (layer, expert)
    pair: Pair


def open_adapter(files: ModelFiles) -> Checkpoint:
    """Checks an adapter's config, and only then fetches its weights."""
    _read_config(files)
    return Checkpoint(files, WEIGHTS_FILE)


def read_adapter(checkpoint: Checkpoint, model: Decoder) -> Adapter:
    """Reads all of an adapter. Every tensor must find its matrix, or be one that changes nothing in a text model."""
    _, experts = model.moe_shape
    reader = _AdapterReader(checkpoint, experts)
    factors = {}
    for matrix in matrices_of(model):
        pieces = list(reader.read_pieces(matrix))
        if pieces:
            factors[matrix.name] = _stack_pieces(pieces, matrix, model)

    reader.skip_harmless_tensors(model, has_weights=True)
    _check_all_used(reader, adapts_any=bool(factors))
    return Adapter(factors)


def check_adapter(checkpoint: Checkpoint, model: Decoder) -> int:
    """Makes the checks of `read_adapter` that a model with abstract weights allows. Returns the adapter's rank."""
    _, experts = model.moe_shape
    reader = _AdapterReader(checkpoint, experts)
    ranks = [piece.pair.rank for matrix in matrices_of(model) for piece in reader.read_pieces(matrix)]

    reader.skip_harmless_tensors(model, has_weights=False)
    _check_all_used(reader, adapts_any=bool(ranks))
    return max(ranks)


def _check_all_used(reader: "_AdapterReader", *, adapts_any: bool) -> None:
    if reader.unused:
        raise CheckpointError(
            f"{reader.label} has {len(reader.unused)} tensors that fit no matrix of this model, such as "
            f"{min(reader.unused)}"
        )
    if not adapts_any:
        raise CheckpointError(f"{reader.label} has no tensors that adapt the text model")


class _AdapterReader:
    """Reads an adapter's tensors, which it names without `PREFIX`, and keeps track of those that are still unused."""

    def __init__(self, checkpoint: Checkpoint, experts: int) -> None:
        self._config = _read_config(checkpoint.files)
        self._has_old_layout = _has_old_layout(self._config)
        self._checkpoint = checkpoint
        self._experts = experts
        self._stored_names = {name.removeprefix(PREFIX): name for name in checkpoint.tensors}
        self.label = checkpoint.files.label(WEIGHTS_FILE)
        self.unused = set(self._stored_names)

    def read_pieces(self, matrix: Matrix) -> Iterator[_Piece]:
        """Reads whatever factors the adapter has for a matrix, in any of its spellings."""
        for entry, layer in enumerate(matrix.layers):
            for source in matrix.sources:
                tensors_per_layer = self._experts if source.is_per_expert else 1
                for expert in range(tensors_per_layer):
                    pair = self._read_pair(source.name.format(layer=layer, expert=expert), source, matrix)
                    if pair is not None:
                        position = (entry, expert) if source.is_per_expert else (entry,)
                        yield _Piece(position, pair)

    def skip_harmless_tensors(self, model: Decoder, *, has_weights: bool) -> None:
        """Accounts for the tensors that change nothing. A changed copy of the embedding or the head is refused."""
        head = model.embed_tokens if model.lm_head is None else model.lm_head
        vocabularies = dict.fromkeys(model.embedding_names, model.embed_tokens)
        vocabularies |= dict.fromkeys(model.head_names, head)

        for name in sorted(self.unused):
            vocabulary = vocabularies.get(_WRAPPER_IN_NAME.sub("", name))
            if name.startswith(VISION_PREFIXES):
                self.unused.remove(name)
            elif name.endswith(_NEVER_CALLED) and not self._read_tensor(name).any():
                self.unused -= {name, name.replace("lora_B", "lora_A")}
            elif vocabulary is not None:
                if has_weights and not _is_copy_of(self._read_tensor(name), vocabulary, model):
                    raise CheckpointError(
                        f"{self.label}: {name} differs from the model's, and an adapter cannot replace it; "
                        "merge the adapter into the model"
                    )
                self.unused.discard(name)

    def _read_pair(self, weight_name: str, source: Source, matrix: Matrix) -> Pair | None:
        """Reads the factors for one of the checkpoint's tensors, if the adapter has them, and scales b."""
        is_fused = matrix.is_routed and not source.is_per_expert
        module: str | None = weight_name.removesuffix(".weight")
        if is_fused and module == weight_name:  # a bare parameter, with no module of its own
            module = wrapper_of(weight_name, self._config.strings("target_parameters"))
        if module is None:
            return None
        a_name, b_name = factor_names(module)
        if a_name not in self._stored_names or b_name not in self._stored_names:
            return None

        a = self._read_tensor(a_name).astype(np.float32)
        b = self._read_tensor(b_name).astype(np.float32)
        self.unused -= {a_name, b_name}
        out = matrix.axes[-2].size
        in_ = matrix.axes[-1].size
        pair = self._unpack(Pair(a, b), module, source.all_rows(out), in_, source, is_fused=is_fused)

        own_rows = source.own_rows(out)  # the gate's or the up projection's, if fused
        scale = self._scale(weight_name, pair.rank)
        return Pair(pair.a, scale * pair.b[..., own_rows, :])

    def _unpack(self, stored: Pair, module: str, out: int, in_: int, source: Source, *, is_fused: bool) -> Pair:
        """Checks the stored shapes. Returns a [rank, in] and b [out, rank], with a leading axis of fused experts."""
        experts = self._experts if is_fused else 1
        rank = max(len(stored.a) // experts, 1)
        is_transposed = is_fused and self._has_old_layout and not source.transposed  # that is [in, out] in truth
        if is_transposed:
            out, in_ = in_, out

        shapes = (stored.a.shape, stored.b.shape)
        wanted = ((experts * rank, in_), (out, experts * rank))
        if shapes != wanted:
            raise CheckpointError(f"{self.label}: the factors of {module} have shapes {shapes}, not {wanted}")
        if not is_fused:
            return stored

        a = stored.a.reshape(experts, rank, in_)
        b = np.moveaxis(stored.b.reshape(out, rank, experts), 2, 0)  # [experts, out, rank]
        return Pair(b.mT, a.mT) if is_transposed else Pair(a, b)

    def _read_tensor(self, name: str) -> np.ndarray:
        stored_name = self._stored_names[name]
        tensor = self._checkpoint.tensor(stored_name)
        if len(tensor.shape) != 2 or tensor.dtype not in FLOATS:
            raise CheckpointError(f"{self.label}: {name} must be a matrix of floats")

        array = np.empty(tensor.shape, tensor.dtype)
        self._checkpoint.read(stored_name, 0, array)
        check_finite(f"{self.label}: {name}", array, np.dtype(np.float32))
        return array

    def _scale(self, weight_name: str, rank: int) -> float:
        """What b @ a is multiplied by: alpha over the rank, or with rsLoRA over its square root."""
        alphas = self._config.section("alpha_pattern")
        try:
            matching = [key for key in alphas.fields if re.match(rf"(.*\.)?({key})(\.weight)?$", weight_name)]
        except re.error as error:
            raise alphas.error(f"a pattern is not valid: {error}") from None

        alpha = alphas.number(matching[0]) if matching else self._config.number("lora_alpha", default=8)
        if self._config.flag("use_rslora", default=False):
            return alpha / math.sqrt(rank)
        return alpha / rank


def _read_config(files: ModelFiles) -> Config:
    """Reads an adapter's config, and refuses anything but plain LoRA."""
    config = Config(files.read_json(ADAPTER_CONFIG_FILE), files.label(ADAPTER_CONFIG_FILE))
    config.choice("peft_type", among=["LORA"], default="LORA")
    for name in _UNSUPPORTED_FIELDS:
        if config.fields.get(name):
            raise config.error(f"{name} is not supported; only plain LoRA is")
    for module in config.strings("modules_to_save"):
        if not module.endswith(_SAVED_WHOLE):
            raise config.error(f"modules_to_save is not supported for {brief(module)}; only plain LoRA is")

    init = config.fields.get("init_lora_weights")
    if str(init).startswith(_INITS_THAT_CHANGE_BASE):
        raise config.error(f"init_lora_weights={brief(init)} changes the base model; convert it to plain LoRA")
    return config


def _has_old_layout(config: Config) -> bool:
    """Whether the config names a release of PEFT before `LAYOUT_CHANGED_IN`."""
    version = config.fields.get("peft_version")
    if not version:
        return False
    release = tuple(int(number) for number in re.findall(r"\d{1,9}", str(version)))
    return bool(release) and release < LAYOUT_CHANGED_IN


def _stack_pieces(pieces: list[_Piece], matrix: Matrix, model: Decoder) -> Pair:
    """One matrix's factors for all its layers and experts, with zeros where the adapter has none."""
    dtype = np.dtype(model.target.dtype)
    leading = [len(matrix.layers)]
    if matrix.is_routed:
        leading.append(model.moe_shape[1])
    rank = max(piece.pair.rank for piece in pieces)
    a = np.zeros((*leading, rank, matrix.axes[-1].size), dtype)  # [layers, (experts,) rank, in]
    b = np.zeros((*leading, matrix.axes[-2].size, rank), dtype)  # [layers, (experts,) out, rank]

    for position, pair in pieces:
        a[position][..., : pair.rank, :] = pair.a
        b[position][..., : pair.rank] = pair.b
    for factor in (a, b):  # the scale, or the model's type, may have made it overflow
        check_finite(f"the adapter for {matrix.name}", factor, dtype)
    return Pair(a, b)


def _is_copy_of(copy: np.ndarray, vocabulary: Vocabulary, model: Decoder) -> bool:
    """Whether a matrix [vocab, hidden] equals the embedding or the head, in the rows that this process holds."""
    if copy.shape != (model.vocab_size, model.hidden_size) or vocabulary.format is not None:
        return False
    weights = [vocabulary.weight] if vocabulary.row_scales is None else [vocabulary.weight, vocabulary.row_scales]
    return all(_holds_rows_of(weight, copy, model) for weight in weights)


def _holds_rows_of(weight: Weight, copy: np.ndarray, model: Decoder) -> bool:
    """Whether this process's shards of a weight are what loading would make of the matrix."""
    derive = weight.origin.derive
    shards = {}  # by their first row, so that a shard on several devices is compared once
    for shard in weight.get_value().addressable_shards:
        first_row = shard.index[1].start
        shards[0 if first_row is None else first_row] = shard

    axis = weight.buffer.axes[1]
    mesh = model.target.mesh
    for first_row, shard in shards.items():
        rows = axis.span(mesh, first_row // axis.shard_size(mesh))
        held = np.asarray(shard.data)[0, : len(rows)]  # without the padding
        given = copy[rows.start : rows.stop]
        if not are_copies(held, given if derive is None else derive.function(given)):
            return False
    return True
