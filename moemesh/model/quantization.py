"""Which format a checkpoint's weights are in, and which matrices it applies to. Any other format is refused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import jax.numpy as jnp
from jax.typing import DTypeLike

from moemesh.defaults import QUANTIZATION_FILES
from moemesh.errors import CheckpointError, brief
from moemesh.files import read_json_object
from moemesh.kernels.packed import Code
from moemesh.model.config import Config

_OTHER_SECTIONS = ("quantization", "compression_config")  # MLX's, and that of early compressed-tensors
# The fields by which a message names a format that is not supported.
_NAMING_FIELDS = ("quant_method", "quant_algo", "kv_cache_quant_algo", "format", "mode", "bits", "w_bit")
_NARROW_TYPE = re.compile(r"(float|fp|int)[2-8](?!\d)")
_MATCHES_NOTHING = re.compile("(?!)")
_USUAL_SCALE_TYPES: dict[Code, DTypeLike] = {"fp8": jnp.float32, "mxfp4": jnp.uint8, "int4": jnp.bfloat16}
_COMPRESSED_FORMATS: dict[str, Code] = {"mxfp4-pack-quantized": "mxfp4", "pack-quantized": "int4"}


class StoredTensor(Protocol):
    """What the model needs to know of a tensor in a checkpoint."""

    @property
    def dtype(self) -> jnp.dtype: ...


@dataclass(frozen=True)
class Quantization:
    """The format of a quantised checkpoint."""

    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    exempt: re.Pattern[str]  # the modules that the config leaves unquantised
    targets: re.Pattern[str] | None = None  # the only modules that it quantises, if it names any
    # The checkpoint's tensors, once they are listed, with None for those in files that are not open.
    # They overrule the config, whose lists are often incomplete.
    tensors: Mapping[str, StoredTensor | None] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def read(cls, config: Config) -> "Quantization | None":
        """Returns None for floats. As in transformers, an outer `quantization_config` overrules the text model's."""
        levels = [config, config.section("text_config")]
        described = [level for level in levels if level.has("quantization_config")]
        for level in levels:
            _refuse_other_descriptions(level, is_described=bool(described))
        if not described:
            return None

        settings = described[0].section("quantization_config")
        match settings.fields.get("quant_method"):
            case "fp8":
                return _read_block_fp8(settings)
            case "compressed-tensors":
                return _read_compressed_tensors(settings)
        raise _unsupported(settings.origin, settings.fields)

    @property
    def codes_suffix(self) -> str:
        """What follows a weight's name in the name of its codes."""
        return "" if self.code == "fp8" else "_packed"

    @property
    def scales_suffix(self) -> str:
        """What follows a weight's name in the name of its scales."""
        return "_scale_inv" if self.code == "fp8" else "_scale"

    @property
    def skipped(self) -> tuple[str, ...]:
        """Patterns of unneeded tensors: shapes, and scales for activations and caches, which stay unquantised."""
        return ("*.weight_shape", "*.input_scale", "*activation_scale", "*.k_scale", "*.v_scale")

    def scale_type(self, names: list[str], *, by_default: bool) -> DTypeLike | None:
        """The type of the scales of a weight that has one of these names; None if it is not quantised.

        `by_default` says whether a config that quantises "all" matrices means this one too.
        """
        if self.tensors is None:
            module = names[0].removesuffix(".weight")
            is_quantized = by_default and self._covers(module)
        else:
            is_quantized = any(name + self.scales_suffix in self.tensors for name in names)

        if not is_quantized:
            return None
        if self.code == "int4" and self._has_wider_scales:
            return jnp.float32
        return _USUAL_SCALE_TYPES[self.code]

    def _covers(self, module: str) -> bool:
        is_target = self.targets is None or self.targets.search(module) is not None
        return is_target and not self.exempt.search(module)

    @cached_property
    def _has_wider_scales(self) -> bool:
        """Whether any scales that this host has opened are of a type that bfloat16 would round."""
        if self.tensors is None:
            return False
        for name, tensor in self.tensors.items():
            if tensor is not None and name.endswith(".weight_scale") and tensor.dtype != jnp.bfloat16:
                return True
        return False


def check_quantization_files(folder: Path, label: Callable[[str], str], prefix: str = "") -> None:
    """Refuses a model that has one of `QUANTIZATION_FILES`, which `label` names in the message."""
    for name in QUANTIZATION_FILES:
        file = prefix + name
        fields = read_json_object(folder / file, optional=True)
        if fields:
            nested = fields.get("quantization")  # ModelOpt keeps its settings there
            settings = nested if isinstance(nested, Mapping) else fields
            raise _unsupported(label(file), settings)


def _refuse_other_descriptions(config: Config, *, is_described: bool) -> None:
    """Refuses signs of quantisation outside `quantization_config`.

    `is_described` says that the model has a `quantization_config`, which may then explain a narrow type.
    """
    for name in _OTHER_SECTIONS:
        settings = config.fields.get(name)
        is_repeat = settings == config.fields.get("quantization_config")
        if settings and not is_repeat and not _is_only_pruned(settings):
            raise _unsupported(f"{config.origin}, {name}", settings)

    config.require(expert_dtype="fp8" if is_described else "bfloat16")
    if is_described:
        return
    for name in ("dtype", "torch_dtype"):
        dtype = config.fields.get(name)
        if _NARROW_TYPE.search(str(dtype)):
            raise config.error(f"{name}={brief(dtype)} is not supported without a quantization_config")


def _is_only_pruned(settings: object) -> bool:
    """compressed-tensors also describes plain floats, of which some are zero."""
    match settings:
        case {"sparsity_config": {"format": "dense"}, **others}:
            return not others.get("config_groups") and not others.get("quantization_config")
    return False


def _unsupported(origin: str, settings: object) -> CheckpointError:
    named = []
    if isinstance(settings, Mapping):
        for name in _NAMING_FIELDS:
            if settings.get(name) is not None:
                named.append(f"{name}={brief(settings[name])}")

    description = ", ".join(named) if named else brief(settings)
    return CheckpointError(
        f"{origin}: weights quantised with {description} are not supported; moemesh reads "
        "floats, and block FP8 or compressed-tensors' MXFP4 and INT4 as config.json's quantization_config gives them"
    )


def _read_block_fp8(settings: Config) -> Quantization:
    if settings.fields.get("fmt") != "float8_e4m3fn":  # another spelling of e4m3
        settings.require(fmt="e4m3")
    settings.require(expert_dtype="fp8")

    block = settings.integers("weight_block_size")
    if len(block) != 2 or 0 in block:
        given = block if block else None
        raise settings.error(f"only block FP8 is supported, which needs a weight_block_size; got {given}")

    exempt = settings.strings("modules_to_not_convert") + settings.strings("ignored_layers")
    return Quantization("fp8", (block[0], block[1]), _module_pattern(settings, exempt))


def _read_compressed_tensors(settings: Config) -> Quantization:
    stored_format = settings.choice("format", among=_COMPRESSED_FORMATS)
    code = _COMPRESSED_FORMATS[stored_format]
    settings.require(quantization_status="compressed", kv_cache_scheme=None, sparsity_config={}, transform_config={})

    groups = settings.section("config_groups")
    group_sizes = set()
    targets = []
    for name in groups.fields:
        group = groups.section(name)
        group.require(format=stored_format, input_activations=None, output_activations=None)
        group_targets = group.strings("targets")
        targets += group_targets if group_targets else ["Linear"]
        group_sizes.add(_read_group_size(group.section("weights"), code))
    if len(group_sizes) != 1:
        raise settings.error(f"config_groups must give one group_size, not {sorted(group_sizes)}")

    exempt = _module_pattern(settings, settings.strings("ignore"))
    only = None if "Linear" in targets else _module_pattern(settings, targets)
    return Quantization(code, (1, group_sizes.pop()), exempt, only)


def _read_group_size(weights: Config, code: Code) -> int:
    """How many weights of a row share a scale. Any scheme but symmetric groups of 4 bits is refused."""
    weights.require(num_bits=4, strategy="group", symmetric=True, type="int" if code == "int4" else "float")
    if weights.fields.get("actorder"):  # these two orders are already undone in the stored weights
        weights.choice("actorder", among=["weight", "static"])
    return weights.integer("group_size")


def _module_pattern(settings: Config, modules: list[str]) -> re.Pattern[str]:
    """Matches the modules that a config lists.

    An entry is `re:` and a pattern, or a name with any `*`. Names omit the prefix of a multimodal checkpoint.
    """

    def pattern_of(entry: str) -> str:
        if entry.startswith("re:"):
            return f"^(?:{entry.removeprefix('re:')})"
        name = re.escape(entry.removeprefix("model.")).replace(r"\*", ".*")
        return rf"(?:^|\.){name}(?:\.|$)"

    if not modules:
        return _MATCHES_NOTHING
    alternatives = [pattern_of(entry) for entry in modules]
    try:
        return re.compile("|".join(alternatives))
    except re.error as error:
        raise settings.error(f"a pattern in {brief(modules)} is not valid: {error}") from None
