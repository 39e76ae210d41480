"""The options of one request, checked and completed from the checkpoint's defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from moemesh import checks
from moemesh.engine.arguments import check_speculate
from moemesh.errors import InputError, LimitError, brief
from moemesh.text.grammars.schemas import Schema, check_size, read_schema
from moemesh.text.values import check_text

MAX_N = 4096
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
NO_SPECULATION = "speculate needs a model with attention alone; this one has recurrent layers"
_FORMS = ("json_schema", "json_mode", "regex", "grammar")
MAX_TOKEN_ID = 2**31 - 1
MAX_LISTED_TOKENS = 2**20


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None  # None: until the context is full
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    suppress_tokens: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    json_schema: Schema | None = None
    json_mode: bool = False
    regex: str | None = None
    grammar: str | None = None
    adapter: str | None = None
    return_experts: bool = False
    speculate: int = 0  # the most tokens to guess at once


OPTION_NAMES = tuple(option.name for option in fields(Options))


def resolve_options(given: Mapping[str, Any], defaults: Mapping[str, Any], vocab_size: int) -> Options:
    """An option that is None counts as unset."""
    chosen = check_options(given, vocab_size)
    forms = [name for name in _FORMS if chosen.get(name, False) is not False]
    if len(forms) > 1:
        raise InputError(f"{' and '.join(forms)} cannot go together")
    if "temperature" not in chosen and not defaults.get("temperature") and _has_filter(chosen, vocab_size):
        chosen["temperature"] = 1.0  # a filter would do nothing to greedy decoding
    if chosen.get("ignore_eos") or "json_schema" in forms or "json_mode" in forms:
        chosen.setdefault("stop", ())  # the checkpoint's stop strings would cut a timed run or the JSON short
    settings = {**defaults, **chosen}
    least = settings.get("min_tokens", 0)
    most = settings.get("max_tokens")
    if most is not None and least > most:
        if "max_tokens" not in chosen:
            settings["max_tokens"] = least
        elif "min_tokens" in chosen:
            raise InputError(f"min_tokens ({least}) is above max_tokens ({most})")
    return Options(**settings)


def check_options(given: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    checks.known_names("option", given, OPTION_NAMES)
    return {name: _check(name, value, vocab_size) for name, value in given.items() if value is not None}


def _has_filter(chosen: Mapping[str, Any], vocab_size: int) -> bool:
    """Whether any of them can drop a token."""
    return chosen.get("top_p", 1) < 1 or 0 < chosen.get("top_k", 0) < vocab_size or chosen.get("min_p", 0) > 0


def _check(name: str, value: Any, vocab_size: int) -> Any:
    match name:
        case "max_tokens":
            return checks.integer(name, value, 1)
        case "min_tokens":
            return checks.integer(name, value, 0)
        case "temperature":
            return checks.number(name, value, 0, 1e6)
        case "top_p":
            return checks.number(name, value, 0, 1, above=True)
        case "top_k":
            return max(checks.integer(name, value, -1), 0)  # other engines spell "off" as -1
        case "min_p":
            return checks.number(name, value, 0, 1)
        case "seed":
            return checks.integer(name, value, 0, 2**64 - 1)
        case "n":
            return checks.integer(name, value, 1, MAX_N)
        case "stop":
            return tuple(map(_check_stop, _items(name, [value] if isinstance(value, str) else value, MAX_STOPS)))
        case "stop_token_ids" | "suppress_tokens":
            what = "a stop token id" if name == "stop_token_ids" else "a token id in suppress_tokens"
            tokens = _items(name, value, MAX_LISTED_TOKENS)
            return frozenset(checks.integer(what, token, 0, vocab_size - 1) for token in tokens)
        case "json_schema":
            return read_schema(name, value)
        case "regex" | "grammar" | "adapter":
            return check_size(name, check_text(name, value))
        case "ignore_eos" | "json_mode" | "return_experts":
            return checks.flag(name, value)
        case "logprobs":
            return (0 if value else None) if isinstance(value, bool) else checks.integer(name, value, 0, MAX_LOGPROBS)
        case "speculate":
            return check_speculate(name, value)
        case "logit_bias":
            return _check_logit_bias(value, vocab_size)
        case "repetition_penalty":
            return checks.number(name, value, 1e-3, 1e3)
        case _:
            return checks.number(name, value, -100, 100)


def _items(name: str, value: Any, limit: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise InputError(f"{name} must be a list, not {brief(value)}")
    if len(value) > limit:
        raise LimitError(f"{name} may have {limit} items at most, not {len(value)}")
    return list(value)


def _check_stop(stop: Any) -> str:
    if not 0 < len(check_text("a stop string", stop)) <= MAX_STOP_LENGTH:
        raise (LimitError if stop else InputError)(
            f"a stop string must have 1 to {MAX_STOP_LENGTH} characters, not {len(stop)}"
        )
    return stop


def _check_logit_bias(biases: Any, vocab_size: int) -> dict[int, float]:
    if not isinstance(biases, Mapping) or len(biases) > MAX_LOGIT_BIASES:
        raise InputError(f"logit_bias must map at most {MAX_LOGIT_BIASES} token ids to numbers, not {brief(biases)}")

    def token_id(key: Any) -> int:
        is_json_key = isinstance(key, str) and key.isdecimal() and len(key) < 12
        return checks.integer("a token id in logit_bias", int(key) if is_json_key else key, 0, vocab_size - 1)

    return {token_id(key): checks.number(f"logit_bias[{key}]", bias, -1e9, 1e9) for key, bias in biases.items()}
