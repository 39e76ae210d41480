"""Which format a checkpoint's weights are in, and which matrices it applies to. Any other format is refused."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from moemesh.defaults import QUANTIZATION_FILES
from moemesh.errors import CheckpointError, brief
from moemesh.files import read_json_object
from moemesh.kernels.packed import Code
from moemesh.model.config import Config

_OTHER_SECTIONS = ("quantization", "compression_config")  # MLX's, and that of early compressed-tensors
_METHODS = ("fp8", "compressed-tensors")
_NAMING_FIELDS = ("quant_method", "quant_algo", "kv_cache_quant_algo", "format", "mode", "bits", "w_bit")
_NARROW_TYPE = re.compile(r"(float|fp|int)[2-8](?!\d)")


@dataclass(frozen=True)
class Quantization:
    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    exempt: re.Pattern[str]  # the modules that the config leaves unquantised
    targets: re.Pattern[str] | None = None  # the only modules that it quantises, if it names any
    # The checkpoint's tensors, once it is open. They overrule the config, whose lists are often incomplete.
    tensors: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def read(cls, config: Config) -> "Quantization | None":
        """None means floats. As in transformers, an outer `quantization_config` overrules the text model's."""
        levels = [config, config.section("text_config")]
        described = [level for level in levels if level.has("quantization_config")]
        for level in levels:
            _refuse_other_descriptions(level, is_described=bool(described))
        if not described:
            return None
        settings = described[0].section("quantization_config")
        method = settings.fields.get("quant_method")
        if method not in _METHODS:
            raise _unsupported(settings.origin, settings.fields)
        return _block_fp8(settings) if method == "fp8" else _compressed_tensors(settings)

    @property
    def suffixes(self) -> tuple[str, str]:
        """What a weight's name gains for its codes, and for its scales."""
        return ("", "_scale_inv") if self.code == "fp8" else ("_packed", "_scale")

    @property
    def skipped(self) -> tuple[str, ...]:
        """Shapes, which the config gives too; and scales for activations and caches, which stay unquantised."""
        return ("*.weight_shape", "*.input_scale", "*activation_scale", "*.k_scale", "*.v_scale")

    def scale_type(self, names: list[str], *, by_default: bool) -> Any:
        """The type of the scales of a weight that has one of these names; None if it is not quantised."""
        usual = {"fp8": jnp.float32, "mxfp4": jnp.uint8, "int4": jnp.bfloat16}[self.code]
        if self.tensors is None:
            return usual if by_default and self._covers(names[0].removesuffix(".weight")) else None
        if not any(name + self.suffixes[1] in self.tensors for name in names):
            return None
        return jnp.float32 if self.code == "int4" and self._has_other_scales else usual

    def _covers(self, module: str) -> bool:
        is_target = self.targets is None or self.targets.search(module) is not None
        return is_target and not self.exempt.search(module)

    @cached_property
    def _has_other_scales(self) -> bool:
        """Whether any that this host has opened are of a type that bfloat16 would round."""
        opened = ((name, tensor) for name, tensor in (self.tensors or {}).items() if tensor is not None)
        return any(name.endswith(".weight_scale") and tensor.dtype != jnp.bfloat16 for name, tensor in opened)


def check_quantization_files(folder: Path, label: Callable[[str], str], prefix: str = "") -> None:
    """Refuses a model that has one of `QUANTIZATION_FILES`, which `label` names in the message."""
    for name in QUANTIZATION_FILES:
        if fields := read_json_object(folder / (prefix + name), optional=True):
            settings = fields.get("quantization")  # ModelOpt nests them
            raise _unsupported(label(prefix + name), settings if isinstance(settings, Mapping) else fields)


def _refuse_other_descriptions(config: Config, *, is_described: bool) -> None:
    """`is_described` says that the model has a `quantization_config`, which may then explain a narrow type."""
    for name in _OTHER_SECTIONS:
        settings = config.fields.get(name)
        if settings and settings != config.fields.get("quantization_config") and not _is_only_pruned(settings):
            raise _unsupported(f"{config.origin}, {name}", settings)
    config.require(expert_dtype="fp8" if is_described else "bfloat16")
    for name in ("dtype", "torch_dtype"):
        if not is_described and _NARROW_TYPE.search(str(config.fields.get(name))):
            raise config.error(f"{name}={brief(config.fields[name])} is not supported without a quantization_config")


def _is_only_pruned(settings: object) -> bool:
    """compressed-tensors also describes plain floats, of which some are zero."""
    match settings:
        case {"sparsity_config": {"format": "dense"}, **others}:
            return not others.get("config_groups") and not others.get("quantization_config")
    return False


def _unsupported(origin: str, settings: object) -> CheckpointError:
    fields = settings if isinstance(settings, Mapping) else {}
    named = [f"{name}={brief(fields[name])}" for name in _NAMING_FIELDS if fields.get(name) is not None]
    return CheckpointError(
        f"{origin}: weights quantised with {', '.join(named) or brief(settings)} are not supported; moemesh reads "
        "floats, and block FP8 or compressed-tensors' MXFP4 and INT4 as config.json's quantization_config gives them"
    )


def _block_fp8(settings: Config) -> Quantization:
    if settings.fields.get("fmt") != "float8_e4m3fn":  # another spelling
        settings.require(fmt="e4m3")
    settings.require(expert_dtype="fp8")
    block = settings.integers("weight_block_size")
    if len(block) != 2 or not all(block):
        raise settings.error(f"only block FP8 is supported, which needs a weight_block_size; got {block or None}")
    exempt = settings.strings("modules_to_not_convert") + settings.strings("ignored_layers")
    return Quantization("fp8", (block[0], block[1]), _module_pattern(settings, exempt))


def _compressed_tensors(settings: Config) -> Quantization:
    codes: dict[str, Code] = {"mxfp4-pack-quantized": "mxfp4", "pack-quantized": "int4"}
    code = codes[settings.choice("format", among=codes)]
    settings.require(quantization_status="compressed", kv_cache_scheme=None, sparsity_config={}, transform_config={})
    groups = settings.section("config_groups")
    sizes = set()
    targets = []
    for group in map(groups.section, groups.fields):
        group.require(format=settings.fields["format"], input_activations=None, output_activations=None)
        targets += group.strings("targets") or ["Linear"]
        weights = group.section("weights")
        weights.require(num_bits=4, strategy="group", symmetric=True, type="int" if code == "int4" else "float")
        if weights.fields.get("actorder"):  # the other orders are already undone in the stored weights
            weights.choice("actorder", among=["weight", "static"])
        sizes.add(weights.integer("group_size"))
    if len(sizes) != 1:
        raise settings.error(f"config_groups must give one group_size, not {sorted(sizes)}")
    exempt = _module_pattern(settings, settings.strings("ignore"))
    only = None if "Linear" in targets else _module_pattern(settings, targets)
    return Quantization(code, (1, sizes.pop()), exempt, only)


def _module_pattern(settings: Config, modules: list[str]) -> re.Pattern[str]:
    """An entry is `re:` and a pattern, or a name with any `*`. Names omit the prefix of a multimodal checkpoint."""

    def pattern(entry: str) -> str:
        if entry.startswith("re:"):
            return f"^(?:{entry[3:]})"
        name = re.escape(entry.removeprefix("model.")).replace(r"\*", ".*")
        return rf"(?:^|\.){name}(?:\.|$)"

    try:
        return re.compile("|".join(map(pattern, modules)) or "(?!)")
    except re.error as error:
        raise settings.error(f"a pattern in {brief(modules)} is not valid: {error}") from None
