"""Converts the values of SGLang's and vLLM's flags. Each reader takes the flag, for its errors, and the value."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from moemesh import checks
from moemesh.cli.parsing.rows import Many, NoEffect
from moemesh.defaults import MAX_DEVICES
from moemesh.engine.arguments import ENGINE_ARGS
from moemesh.errors import InputError, brief
from moemesh.redaction import without_secrets
from moemesh.type_aliases import JsonObject

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?)([kKmM]|Ki|Mi)")
# The peers differ on M alone. SGLang's is the smaller, so it never asks for more than either would.
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "Ki": 2**10, "m": 10**6, "M": 10**6, "Mi": 2**20}
_STEPS_PER_SECOND_OF_INTERVAL = 4  # so that SGLang's default, 40 steps, is ours, 10 seconds

_DTYPES = {"auto": "bfloat16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_LOG_LEVELS = {
    "trace": "debug",
    "debug": "debug",
    "info": "info",
    "warn": "warning",
    "warning": "warning",
    "error": "error",
    "critical": "critical",
    "fatal": "critical",
}
# Each of our formats, with the names that the peers give its parser.
TOOL_PARSERS = {
    "deepseek": ("deepseekv31", "deepseek_v31"),
    "deepseek_v3": ("deepseekv3", "deepseek_v3"),
    "deepseek_v32": ("deepseekv32", "deepseek_v32"),
    "deepseek_v4": ("deepseekv4", "deepseek_v4"),
    "gemma4": ("gemma4",),
    "glm": ("glm", "glm45", "glm47"),
    "granite": ("granite",),
    "harmony": ("gpt-oss", "openai"),
    "hy_v3": ("hy_v3",),
    "hy_v4": ("hy_v4",),
    "kimi_k2": ("kimi_k2",),
    "kimi_k3": ("kimi_k3",),
    "llama": ("llama3", "llama3_json", "llama4_json"),
    "mimo": ("mimo",),
    "minimax_m2": ("minimax-m2", "minimax_m2"),
    "mistral": ("mistral",),
    "pythonic": ("pythonic", "llama4_pythonic"),
    "qwen": ("qwen", "qwen25", "qwen3_json", "hermes", "granite4"),
    "qwen_coder": ("qwen3_coder", "qwen3_xml"),
}
OPEN_TOOL_PARSERS = ("auto", "longcat", "hunyuan")  # each stands for several formats
_SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "layered")
_STORED_FORMATS = re.compile(r"fp8|w8a8_fp8|(gpt_oss_)?mxfp4|nvfp4|compressed[-_]tensors|modelopt(_fp4|_fp8|_mixed)?")
_ADAPTER_FIELDS = (("lora_name", "lora_path"), ("name", "path"))  # SGLang's, and vLLM's
_EPLB_FIELDS = {"num_redundant_experts": "redundant_experts", "step_interval": "eplb_rebalance_num_iterations"}


def opposite(flag: str, is_on: bool) -> bool:
    return not is_on


def count(flag: str, text: str) -> int:
    return checks.integer(flag, _number(text), 1, MAX_DEVICES)


def tensor_size(flag: str, text: str) -> Many:
    """Unlike `--tp`, it also says how many devices to use."""
    return Many(tp=count(flag, text), tp_counts_devices=True)


def index(flag: str, text: str) -> int:
    return checks.integer(flag, _number(text), 0)


def size(flag: str, text: str) -> int:
    """A number of tokens or requests, such as 4096, 32k or 32K."""
    if text in ("-1", "auto"):
        raise NoEffect(f"{text} leaves the size to moemesh")
    match = _SIZE.fullmatch(text)
    value = int(Decimal(match[1]) * _MULTIPLIERS[match[2]]) if match else _number(text)
    return checks.integer(flag, value, 1)


def fraction(flag: str, text: str) -> float:
    return checks.number(flag, _number(text), 0, 1, above=True)


def positive(flag: str, text: str) -> float:
    return checks.number(flag, _number(text), 0, 1e30, above=True)


def seconds(flag: str, text: str) -> float:
    return checks.number(flag, _number(text), 0, 86400)


def steps_as_seconds(flag: str, text: str) -> float:
    return min(checks.integer(flag, _number(text), 1) / _STEPS_PER_SECOND_OF_INTERVAL, 86400)


def no_interval(flag: str, is_on: bool) -> Many:
    return Many(log_interval=0) if is_on else Many()


def response_store(flag: str, is_on: bool) -> int:
    if is_on:
        raise NoEffect("responses are stored unless --max-stored-mib is 0")
    return 0


def log_level(flag: str, text: str) -> str:
    return _LOG_LEVELS[checks.choice(flag, text.lower(), _LOG_LEVELS)]


def dtype(flag: str, text: str) -> object:
    name = _DTYPES.get(text, text)
    _check_as("dtype", flag, name)
    return name


def device(flag: str, text: str) -> str:
    if text in ("auto", "cuda", "gpu"):
        raise NoEffect("GPUs are used if JAX finds any")
    if text != "cpu":
        raise InputError(f"{flag} must be cpu, cuda or auto, not {brief(text)}; --devices says how many to use")
    return text


def cache_dtype(flag: str, text: str) -> str:
    if text in ("auto", "bf16", "bfloat16"):
        raise NoEffect("the cache has the model's type, which --dtype sets")
    if text not in ("fp8", "fp8_e4m3"):
        raise InputError(f"{flag} {brief(text)} is not supported: the cache has the model's type, or fp8_e4m3")
    return "fp8"


def amount(flag: str, text: str) -> float:
    return checks.number(flag, _number(text), 0, 1e6)


def load_format(flag: str, text: str) -> bool:
    if text == "dummy":
        return True
    if text in _SAFETENSORS_LOADERS:
        raise NoEffect("each device reads its own part of the checkpoint")
    raise InputError(f"{flag} {brief(text)} is not supported: moemesh reads safetensors and Orbax checkpoints")


def quantization(flag: str, text: str) -> str:
    if text == "experts_int8":
        return "int8"
    if _STORED_FORMATS.fullmatch(text) or text.lower() in ("none", "unquant"):
        raise NoEffect("weights keep the checkpoint's format, so floats stay floats unless --quantize is given")
    raise InputError(
        f"{flag} {brief(text)} is not supported: moemesh reads fp8, mxfp4, compressed-tensors and modelopt checkpoints"
    )


def tool_parser(flag: str, text: str) -> str:
    if text in OPEN_TOOL_PARSERS:
        raise NoEffect("the format is told from the chat template")
    for tool_format, names in TOOL_PARSERS.items():
        if text == tool_format or text in names:
            return tool_format
    raise InputError(f"{flag} {brief(text)} is not supported: the formats of tool calls are {', '.join(TOOL_PARSERS)}")


def model_names(flag: str, names: list[str]) -> Many:
    return Many(served_model_name=names[0], further_names=names[1:])


def one_key(flag: str, keys: list[str]) -> str:
    if len(keys) > 1:
        raise InputError(f"{flag} is followed by {len(keys)} words, and a server has one key")
    return keys[0]


def origins(flag: str, text: str) -> list[str]:
    given = checks.json_value(flag, text) if text.lstrip().startswith("[") else [text]
    if not isinstance(given, list) or not all(isinstance(origin, str) for origin in given):
        raise InputError(f"{flag} must be a JSON list of origins, not {brief(text)}")
    return given


def placement(flag: str, text: str) -> str:
    if text == "trivial":
        raise NoEffect("experts start in the checkpoint's order")
    return text


def json_object(flag: str, text: str) -> JsonObject:
    fields = checks.json_value(flag, text)
    if not isinstance(fields, dict):
        raise InputError(f"{flag} must be a JSON object, not {brief(text)}")
    return fields


def eplb_config(flag: str, text: str) -> Many:
    fields = json_object(flag, text)
    chosen = Many()
    for field, name in _EPLB_FIELDS.items():
        if field in fields:
            chosen[name] = _check_as(name, f"{flag}.{field}", fields[field])
    chosen.idle_fields = [field for field in fields if field not in _EPLB_FIELDS]
    return chosen


def adapters(flag: str, words: list[str]) -> Many:
    named: dict[str, str] = {}
    chosen = Many(adapters=named)
    for word in filter(None, words):
        paths, idle_fields = _adapters_in(flag, word.strip())
        chosen.idle_fields = sorted({*chosen.idle_fields, *idle_fields})
        for name, path in paths:
            if not isinstance(name, str) or not isinstance(path, str) or not name or not path:
                raise InputError(f"{flag} takes a name and a path for each adapter, not {brief(word)}")
            if name in named:
                raise InputError(f"{flag} gives the name {brief(name)} twice")
            named[name] = path
    return chosen


def _adapters_in(flag: str, word: str) -> tuple[list[tuple[object, object]], set[str]]:
    """Returns the names and paths in NAME=PATH, in a path that is its own name, or in JSON; and any other fields."""
    if not word.startswith("{"):
        name, separator, path = word.partition("=")
        is_named = separator and "://" not in name  # a URL's query has an = too
        return [(name, path) if is_named else (without_secrets(word), word)], set()

    fields = json_object(flag, word)
    for name_field, path_field in _ADAPTER_FIELDS:
        if name_field in fields or path_field in fields:
            return [(fields.get(name_field), fields.get(path_field))], set(fields) - {name_field, path_field}
    return list(fields.items()), set()


def _check_as(argument: str, flag: str, value: object) -> Any:
    check = ENGINE_ARGS[argument].check
    assert check is not None
    return check(flag, value)


def _number(text: str) -> object:
    """Returns other text as it is, for a check to refuse."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
