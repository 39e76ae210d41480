"""Finds the quantiser that a config names, and refuses any that is not supported."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from moemesh.defaults import MODELOPT_FILE, QUANTIZATION_FILES
from moemesh.errors import CheckpointError, brief
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.quantization import compressed_tensors, fp8, modelopt, mxfp4
from moemesh.model.quantization.choice import Quantization
from moemesh.type_aliases import JsonObject

_OTHER_SECTIONS = ("quantization", "compression_config")  # MLX's, and that of early compressed-tensors
# The fields by which a message names a format that is not supported.
_NAMING_FIELDS = ("quant_method", "quant_algo", "kv_cache_quant_algo", "format", "mode", "bits", "w_bit")
_NARROW_TYPE = re.compile(r"(float|fp|int)[2-8](?!\d)")


def read_quantization(config: Config) -> Quantization | None:
    """Returns None for floats. As in transformers, an outer `quantization_config` overrules the text model's."""
    levels = [config, config.section("text_config")]
    described = [level for level in levels if level.has("quantization_config")]
    for level in levels:
        _refuse_other_descriptions(level, is_described=bool(described))
    if not described:
        return None

    settings = described[0].section("quantization_config")
    method = settings.fields.get("quant_method")
    if method in (None, "modelopt") and settings.has("quantization"):  # nested, as in ModelOpt's own file
        settings = settings.section("quantization")
    quantization = _read_method(method, settings, config)
    return replace(quantization, has_fp8_cache_scales=_has_fp8_cache_scales(settings.fields))


def _has_fp8_cache_scales(settings: Mapping[str, object]) -> bool:
    """Scales for four bits would clamp most values. A config may also have scales and not describe them."""
    scheme = settings.get("kv_cache_scheme")
    bits = scheme.get("num_bits", 8) if isinstance(scheme, Mapping) else 8
    return bits == 8 and settings.get("kv_cache_quant_algo") in (None, "FP8")


def _read_method(method: object, settings: Config, config: Config) -> Quantization:
    if method in (None, "modelopt") and modelopt.describes(settings):
        return modelopt.read(settings)
    if method == "fp8":
        return _read_fp8(settings, config.text_model())
    if method == "mxfp4":
        return mxfp4.read(settings)
    if method == "compressed-tensors":
        return compressed_tensors.read(settings)
    raise _unsupported(settings.origin, settings.fields)


def with_modelopt_file(config: Config, fields: JsonObject) -> Config:
    """Gives a config that says nothing of quantisation the settings of `MODELOPT_FILE`, which has these fields.

    Settings that are not supported are left to `check_quantization_files`, since such a file may be a leftover.
    """
    is_described = config.text_model().has("quantization_config")
    if is_described or not config.fields or not fields:
        return config
    try:
        _check_file(MODELOPT_FILE, fields, MODELOPT_FILE)
    except CheckpointError:
        return config
    settings = {**_settings_in(fields), "quant_method": "modelopt"}
    return replace(config, fields={**config.fields, "quantization_config": settings})


def check_quantization_files(folder: Path, label: Callable[[str], str], prefix: str = "") -> None:
    """Refuses a model if one of `QUANTIZATION_FILES` describes a format that is not supported.

    `label` names that file in the message.
    """
    for name in QUANTIZATION_FILES:
        fields = read_json_object(folder / (prefix + name), optional=True)
        if fields:
            _check_file(name, fields, label(prefix + name))


def _check_file(name: str, fields: JsonObject, origin: str) -> None:
    settings = Config(_settings_in(fields), origin)
    if name != MODELOPT_FILE or not modelopt.describes(settings):
        raise _unsupported(origin, settings.fields)
    modelopt.read(settings)


def _settings_in(file_fields: JsonObject) -> JsonObject:
    nested = file_fields.get("quantization")  # ModelOpt keeps its settings there
    return nested if isinstance(nested, dict) else file_fields


def _read_fp8(settings: Config, text_config: Config) -> Quantization:
    """NVIDIA requantises the experts of some FP8 checkpoints, and adds ModelOpt's settings to those they had."""
    quantization = fp8.read(settings, text_config.choice("expert_dtype", among=fp8.EXPERT_DTYPES, default="fp8"))
    if not settings.has("quantized_layers"):
        return quantization
    requantized = modelopt.read(settings)
    return replace(quantization, formats=quantization.formats + requantized.formats, named=requantized.named)


def _refuse_other_descriptions(config: Config, *, is_described: bool) -> None:
    """Refuses signs of quantisation outside `quantization_config`.

    `is_described` says that the model has a `quantization_config`, which may then explain a narrow type.
    """
    for name in _OTHER_SECTIONS:
        settings = config.fields.get(name)
        is_repeat = settings == config.fields.get("quantization_config")
        if settings and not is_repeat and not _is_only_pruned(settings):
            raise _unsupported(f"{config.origin}, {name}", settings)

    if is_described:
        return
    config.require(expert_dtype="bfloat16")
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
        f"{origin}: weights quantised with {description} are not supported; moemesh reads floats, "
        "quant_method fp8 and mxfp4, compressed-tensors' FP8, MXFP4, NVFP4 and INT4, and ModelOpt's FP8 and NVFP4"
    )
