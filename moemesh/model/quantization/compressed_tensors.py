"""`quant_method: compressed-tensors`: groups of modules, each in FP8, MXFP4, NVFP4 or INT4."""

import jax.numpy as jnp

from moemesh.model.config import Config
from moemesh.model.quantization.choice import Quantization
from moemesh.model.quantization.formats import E4M3, Format, Stored
from moemesh.model.quantization.modules import ModuleTable, listed_modules

_FP8_FORMATS = ("float-quantized", "naive-quantized")
_FORMATS = (*_FP8_FORMATS, "mxfp4-pack-quantized", "nvfp4-pack-quantized", "pack-quantized")
_ALL_MATRICES = "Linear"  # the class of module, as a target
_SCALES = "{weight}_scale"
_PACKED = "{weight}_packed"


def read(settings: Config) -> Quantization:
    """Activations stay unquantised, whatever schemes the config has. Only `cache_dtype` quantises the cache."""
    if _has_only_cache_scales(settings):
        settings.require(sparsity_config={}, transform_config={})
        return Quantization((), listed_modules(settings, "ignore"))

    usual_format = settings.choice("format", among=[*_FORMATS, "mixed-precision"])
    if settings.fields.get("quantization_status") != "frozen":  # which early releases wrote for the same thing
        settings.require(quantization_status="compressed")
    settings.require(sparsity_config={}, transform_config={})

    formats = []
    targets: dict[str, Format] = {}
    groups = settings.section("config_groups")
    for name in groups.fields:
        group = groups.section(name)
        if not group.has("weights") and group.has("input_activations"):  # it quantises attention's activations
            continue
        format_ = _read_group(group, usual_format)
        formats.append(format_)
        targets |= dict.fromkeys(group.strings("targets") or [_ALL_MATRICES], format_)
    if not formats:
        raise settings.error("config_groups has no group with weights")

    for_the_rest = targets.pop(_ALL_MATRICES, None)
    exempt = listed_modules(settings, "ignore")
    return Quantization(tuple(formats), exempt, ModuleTable(settings, targets), dense=for_the_rest, routed=for_the_rest)


def _has_only_cache_scales(settings: Config) -> bool:
    groups = settings.section("config_groups")
    return settings.has("kv_cache_scheme") and not any(groups.section(name).has("weights") for name in groups.fields)


def _read_group(group: Config, usual_format: str) -> Format:
    stored_format = group.choice("format", among=_FORMATS, default=usual_format if usual_format in _FORMATS else None)
    weights = group.section("weights")
    weights.require(symmetric=True)
    if weights.fields.get("actorder"):  # these two orders are already undone in the stored weights
        weights.choice("actorder", among=["weight", "static"])
    if stored_format in _FP8_FORMATS:
        return _read_fp8(weights)

    weights.require(num_bits=4)
    block = (1, weights.integer("group_size"))
    if stored_format == "pack-quantized":
        weights.require(type="int", strategy="group")
        return Format("int4", Stored(_PACKED, jnp.int32), Stored(_SCALES, jnp.bfloat16), block)
    if stored_format == "mxfp4-pack-quantized":
        weights.require(type="float", strategy="group")
        return Format("mxfp4", Stored(_PACKED, jnp.uint8), Stored(_SCALES, jnp.uint8), block)

    weights.require(type="float", strategy="tensor_group")
    global_scale = Stored("{weight}_global_scale", jnp.float32, shape=(1,))
    return Format("nvfp4", Stored(_PACKED, jnp.uint8), Stored(_SCALES, E4M3), block, global_scale, divides=True)


def _read_fp8(weights: Config) -> Format:
    weights.require(num_bits=8, type="float")
    codes = Stored("{weight}", E4M3)
    strategy = weights.choice("strategy", among=["tensor", "channel", "block"])
    if strategy == "tensor":
        return Format("fp8", codes, row_scales=Stored(_SCALES, jnp.bfloat16, shape=(1,)))
    if strategy == "channel":
        return Format("fp8", codes, row_scales=Stored(_SCALES, jnp.bfloat16))

    block = weights.integers("block_structure")
    if len(block) != 2 or 0 in block:
        raise weights.error(f"block_structure must be a height and a width, not {block}")
    return Format("fp8", codes, Stored(_SCALES, jnp.bfloat16), (block[0], block[1]))
