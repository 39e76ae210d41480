"""NVIDIA's ModelOpt, whose settings have a `quant_algo`: FP8 by tensor, NVFP4, or one of them for each module."""

import jax.numpy as jnp

from moemesh.model.config import Config
from moemesh.model.quantization.choice import Quantization
from moemesh.model.quantization.formats import E4M3, NVFP4_BLOCK, Format, Stored
from moemesh.model.quantization.modules import ModuleTable, listed_modules

_MIXED = "MIXED_PRECISION"
_FP8 = Format("fp8", Stored("{weight}", E4M3), row_scales=Stored("{weight}_scale", jnp.float32, shape=()))
_NVFP4 = Format(
    "nvfp4",
    Stored("{weight}", jnp.uint8),
    Stored("{weight}_scale", E4M3),
    NVFP4_BLOCK,
    Stored("{weight}_scale_2", jnp.float32, shape=()),
)
_ALGORITHMS = {"FP8": _FP8, "NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4}  # the last two differ only in their activations


def describes(settings: Config) -> bool:
    """Whether these are ModelOpt's settings: for quantised weights, or for floats with scales for an FP8 cache."""
    return settings.has("quant_algo") or settings.fields.get("kv_cache_quant_algo") == "FP8"


def read(settings: Config) -> Quantization:
    """Activations stay unquantised, whatever the settings say of them. Only `cache_dtype` quantises the cache."""
    formats = (_FP8, _NVFP4)
    exempt = listed_modules(settings, "exclude_modules", "ignore")
    if not settings.has("quant_algo"):
        return Quantization((), exempt)
    if settings.choice("quant_algo", among=[*_ALGORITHMS, _MIXED]) != _MIXED:
        format_ = _read_format(settings)
        return Quantization(formats, exempt, dense=format_, routed=format_)

    layers = settings.section("quantized_layers")
    if not layers.fields:
        raise settings.error(f"quant_algo={_MIXED!r} needs quantized_layers")
    named = {module: _read_format(layers.section(module)) for module in layers.fields}
    return Quantization(formats, exempt, ModuleTable(settings, named))


def _read_format(settings: Config) -> Format:
    format_ = _ALGORITHMS[settings.choice("quant_algo", among=_ALGORITHMS)]
    if format_ == _NVFP4:
        settings.require(group_size=NVFP4_BLOCK[1])
    return format_
