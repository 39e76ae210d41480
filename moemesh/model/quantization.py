"""What a config's `quantization_config` says, and which matrices it applies to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from moemesh.errors import brief
from moemesh.kernels.packed import Code
from moemesh.model.config import Config


@dataclass(frozen=True)
class Quantization:
    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    exempt: re.Pattern[str]  # the modules that the config leaves unquantised
    # The checkpoint's tensors, once it is open. They overrule the config, whose lists are often incomplete.
    tensors: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def read(cls, config: Config) -> "Quantization | None":
        if not config.has("quantization_config"):
            return None
        settings = config.section("quantization_config")
        method = settings.choice("quant_method", among=["fp8", "compressed-tensors"])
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
            return usual if by_default and not self.exempt.search(names[0].removesuffix(".weight")) else None
        if not any(name + self.suffixes[1] in self.tensors for name in names):
            return None
        return jnp.float32 if self.code == "int4" and self._has_other_scales else usual

    @cached_property
    def _has_other_scales(self) -> bool:
        """Whether any that this host has opened are of a type that bfloat16 would round."""
        opened = ((name, tensor) for name, tensor in (self.tensors or {}).items() if tensor is not None)
        return any(name.endswith(".weight_scale") and tensor.dtype != jnp.bfloat16 for name, tensor in opened)


def _block_fp8(settings: Config) -> Quantization:
    settings.require(fmt="e4m3")
    block = settings.integers("weight_block_size")
    if len(block) != 2 or not all(block):
        raise settings.error(f"only block FP8 is supported, which needs a weight_block_size; got {block or None}")
    exempt = settings.strings("modules_to_not_convert") + settings.strings("ignored_layers")
    return Quantization("fp8", (block[0], block[1]), _module_pattern(settings, exempt))


def _compressed_tensors(settings: Config) -> Quantization:
    codes: dict[str, Code] = {"mxfp4-pack-quantized": "mxfp4", "pack-quantized": "int4"}
    code = codes[settings.choice("format", among=codes)]
    settings.require(quantization_status="compressed", kv_cache_scheme=None, sparsity_config={}, transform_config={})
    groups, sizes = settings.section("config_groups"), set()
    for group in map(groups.section, groups.fields):
        group.require(input_activations=None, output_activations=None)
        weights = group.section("weights")
        weights.require(num_bits=4, strategy="group", symmetric=True, type="int" if code == "int4" else "float")
        if weights.fields.get("actorder"):  # the other orders are already undone in the stored weights
            weights.choice("actorder", among=["weight", "static"])
        sizes.add(weights.integer("group_size"))
    if len(sizes) != 1:
        raise settings.error(f"config_groups must give one group_size, not {sorted(sizes)}")
    return Quantization(code, (1, sizes.pop()), _module_pattern(settings, settings.strings("ignore")))


def _module_pattern(settings: Config, modules: list[str]) -> re.Pattern[str]:
    """An entry is `re:` and a pattern, or a name. Names omit the prefix that a multimodal checkpoint adds."""
    patterns = [
        f"^(?:{name[3:]})" if name.startswith("re:") else rf"(?:^|\.){re.escape(name.removeprefix('model.'))}(?:\.|$)"
        for name in modules
    ]
    try:
        return re.compile("|".join(patterns) or "(?!)")
    except re.error as error:
        raise settings.error(f"a pattern in {brief(modules)} is not valid: {error}") from None
