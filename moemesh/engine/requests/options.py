"""The options of one request: their declarations, and how they are checked and completed from the model's defaults.

To add a sampling option, declare it in `Options` and run `python scripts/generate_options.py`. It is then a keyword in
Python, a flag, an HTTP field and a gRPC field. `sampling_settings.py` carries its value to the sampler.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from moemesh import checks
from moemesh.declarations import Flag, Integer, Number, OneOf, declarations_of, declare
from moemesh.engine.argument_checks import DEFAULT_DRAFT_TOKENS, MAX_DRAFT_TOKENS, check_speculate
from moemesh.engine.requests.chat_options import CHAT_OPTIONS
from moemesh.engine.requests.option_checks import (
    LogitBias,
    Logprobs,
    StopStrings,
    TokenIds,
    check_limited_text,
    check_top_k,
)
from moemesh.engine.requests.structured_outputs import check_structured_outputs, resolve_form
from moemesh.errors import InputError
from moemesh.text.grammars.schemas import Schema, read_schema

MAX_N = 4096
MAX_LOGPROBS = 20
LOGPROBS_MODES = ("raw_logprobs", "temperature_logprobs", "processed_logprobs")
MAX_LOGIT_BIASES = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
ANY_VOCAB_SIZE = 2**31  # for checking options where the model is not known


@dataclass(frozen=True)
class Options:
    """The checked options of a request, which vLLM calls `SamplingParams`. `resolve_options` makes them."""

    max_tokens: int | None = declare(
        None,
        "most new tokens",
        default_help="256 for a plain prompt; until the context is full for a chat",
        check=Integer(1),
        flag=Flag(),
        proto=1,
        sglang="max_new_tokens",
        generation_config="max_new_tokens",
    )
    min_tokens: int = declare(
        0,
        "no end token is drawn before this many new tokens. Stop strings still apply",
        check=Integer(0),
        flag=Flag(),
        proto=23,
        sglang="min_new_tokens",
        generation_config="min_new_tokens",
    )
    temperature: float = declare(
        0.0,
        "0 is greedy. It becomes 1 if it is unset and a filter is on",
        check=Number(0, 1e6),
        flag=Flag(),
        proto=2,
        generation_config="temperature",
    )
    top_p: float = declare(
        1.0,
        "the second filter: keeps the likeliest tokens, up to this probability in all. 1 is off",
        check=Number(0, 1, above=True),
        flag=Flag(),
        proto=3,
        generation_config="top_p",
    )
    top_k: int = declare(
        0,
        "the first filter: keeps this many of the likeliest tokens. 0 or -1 is off. "
        "In every filter, tokens that tie are kept or dropped together",
        check=check_top_k,
        flag=Flag(),
        proto=4,
        generation_config="top_k",
    )
    min_p: float = declare(
        0.0,
        "the third filter: keeps the tokens with at least this share of the likeliest one's probability. 0 is off",
        check=Number(0, 1),
        flag=Flag(),
        proto=5,
        generation_config="min_p",
    )
    seed: int | None = declare(
        None,
        "the draws follow from it and the prompt, and do not depend on the request's neighbours",
        check=Integer(0, 2**64 - 1),
        flag=Flag(),
        proto=6,
    )
    n: int = declare(1, f"completions of each prompt, up to {MAX_N:,}", check=Integer(1, MAX_N), proto=7)
    stop: tuple[str, ...] = declare(
        (),
        f"up to {MAX_STOPS} stop strings of {MAX_STOP_LENGTH:,} characters. They apply to the text, not the reasoning",
        check=StopStrings(MAX_STOPS, MAX_STOP_LENGTH),
        accepts="str | Collection[str]",
        flag=Flag("TEXT"),
        proto=8,
        generation_config="stop_strings",
    )
    include_stop_str_in_output: bool = declare(
        False, "the text keeps the stop string or end token that ended it", check=checks.flag, proto=28
    )
    skip_special_tokens: bool = declare(
        True, "special tokens have no text; otherwise they are spelt out", check=checks.flag, proto=29
    )
    stop_token_ids: frozenset[int] = declare(
        frozenset(),
        "further end tokens",
        token_check=TokenIds("a stop token id"),
        accepts="Collection[int]",
        proto=9,
    )
    suppress_tokens: frozenset[int] = declare(
        frozenset(),
        "ids that are never drawn. A grammar that allows nothing else overrules this and `min_tokens`",
        token_check=TokenIds("a token id in suppress_tokens"),
        accepts="Collection[int]",
        proto=24,
        generation_config="suppress_tokens",
    )
    allowed_token_ids: frozenset[int] = declare(
        frozenset(),
        "only these ids are drawn, so list an end token too. A grammar overrules it in the same way",
        token_check=TokenIds("a token id in allowed_token_ids", may_be_empty=False),
        accepts="Collection[int]",
        proto=37,
    )
    ignore_eos: bool = declare(False, "run past the model's own end tokens", check=checks.flag, flag=Flag(), proto=10)
    logprobs: int | None = declare(
        None,
        f"report log-probabilities, with 0 to {MAX_LOGPROBS} alternatives for each token; `True` stands for 0",
        check=Logprobs(MAX_LOGPROBS),
        accepts="bool | int",
        proto=11,
    )
    logprobs_mode: str = declare(
        "raw_logprobs",
        "[what `logprobs` reports](rollouts.md#which-log-probabilities): the model's own, "
        "`temperature_logprobs` after the temperature alone, or "
        "`processed_logprobs` after biases, penalties, bans, the temperature and the filters",
        check=OneOf(LOGPROBS_MODES),
        proto=26,
    )
    prompt_logprobs: int | None = declare(
        None,
        "as `logprobs`, for each token of the prompt but the first. They are always the model's own, "
        "and bypass the prefix cache",
        check=Logprobs(MAX_LOGPROBS),
        accepts="bool | int",
        proto=27,
    )
    logit_bias: Mapping[int, float] = declare(
        MappingProxyType({}),
        f"up to {MAX_LOGIT_BIASES:,} token ids, each with a number to add",
        token_check=LogitBias(MAX_LOGIT_BIASES),
        accepts="Mapping[Any, float]",  # the keys may be numbers or, as in JSON, strings
        proto=12,
    )
    presence_penalty: float = declare(
        0.0, "as OpenAI's, over generated tokens", check=Number(-100, 100), flag=Flag(), proto=13
    )
    frequency_penalty: float = declare(
        0.0, "as OpenAI's, over generated tokens", check=Number(-100, 100), flag=Flag(), proto=14
    )
    repetition_penalty: float = declare(
        1.0,
        "as transformers', over the prompt too",
        check=Number(1e-3, 1e3),
        flag=Flag(),
        proto=15,
        generation_config="repetition_penalty",
    )
    json_schema: Schema | None = declare(
        None,
        "a [JSON Schema](structured.md) that the answer must follow",
        check=read_schema,
        accepts="Mapping[str, object] | str | PydanticModel",
        flag=Flag("JSON"),
        proto=16,
    )
    json_mode: bool = declare(
        False, "the answer must be a [JSON object](structured.md)", check=checks.flag, flag=Flag(), proto=17
    )
    regex: str | None = declare(
        None, "a [pattern](structured.md) that the answer must match", check=check_limited_text, flag=Flag(), proto=18
    )
    grammar: str | None = declare(
        None,
        "a [Lark or GBNF grammar](structured.md) that the answer must follow",
        check=check_limited_text,
        flag=Flag("TEXT"),
        proto=19,
        sglang="ebnf_grammar",
    )
    structured_outputs: Mapping[str, object] | None = declare(
        None,
        "[vLLM's spelling](structured.md#vllms-spellings): one of `json`, `json_object`, `regex`, `choice`, `grammar` "
        "and `structural_tag`",
        check=check_structured_outputs,
        proto=34,
    )
    guided_json: Schema | None = declare(
        None,
        "vLLM's older name for `json_schema`",
        check=read_schema,
        accepts="Mapping[str, object] | str | PydanticModel",
        proto=35,
    )
    markers: bool = declare(
        False,
        "in a [plain prompt](chat.md#prompts-that-you-format), a control token's spelling becomes that token",
        check=checks.flag,
        flag=Flag(),
        proto=31,
    )
    add_special_tokens: bool | None = declare(
        None,
        "a plain prompt's text gets what the tokenizer adds, such as a BOS token, unless it begins with that",
        default_help="`True`",
        check=checks.flag,
        proto=32,
    )
    truncate_prompt_tokens: int | None = declare(
        None,
        "a plain prompt keeps only its last tokens, this many at most. -1 keeps as many as leave room for the reply",
        check=Integer(-1),
        proto=36,
    )
    priority: int = declare(
        0,
        "[lower goes first](#priority), and it may be negative",
        check=Integer(-(2**63), 2**63 - 1),
        proto=33,
    )
    adapter: str | None = declare(None, "a loaded [adapter](adapters.md)", check=check_limited_text, proto=20)
    return_experts: bool = declare(
        False, "report [each token's experts](live.md#expert-load)", check=checks.flag, proto=21
    )
    cache_salt: str | None = declare(
        None, "only requests that have the same salt share cached prefixes", check=check_limited_text, proto=30
    )
    speculate: int = declare(
        0,
        f"the most tokens to [guess at once](speculation.md), in the engine's way: up to {MAX_DRAFT_TOKENS}, "
        f"and `True` stands for {DEFAULT_DRAFT_TOKENS}. It changes no output",
        default_help="as given to `load`",
        check=check_speculate,
        accepts="bool | int",
        proto=22,
    )


OPTIONS = declarations_of(Options)
OPTION_NAMES = tuple(OPTIONS)
CHAT_OPTION_NAMES = tuple(CHAT_OPTIONS)
# What signatures show. Every option is unset by default, since the checkpoint or `load` may decide its value.
UNSET_OPTIONS = dict.fromkeys(OPTIONS)
UNSET_CHAT_OPTIONS = dict.fromkeys(OPTIONS | CHAT_OPTIONS)
# These draw from the model's own distribution, whatever its generation_config.json suggests.
NEUTRAL_OPTIONS: dict[str, Any] = {name: option.default for name, option in OPTIONS.items() if option.generation_config}
NEUTRAL_OPTIONS["temperature"] = 1.0


def check_options(given: Mapping[str, object], vocab_size: int) -> dict[str, Any]:
    """Checks each option alone, and returns the values as `Options` holds them. Those that are None are left out."""
    checks.known_names("option", given, OPTIONS)

    checked = {}
    for name, value in given.items():
        if value is None:
            continue
        declaration = OPTIONS[name]
        if declaration.token_check:
            value = declaration.token_check(name, value, vocab_size)
        elif declaration.check:
            value = declaration.check(name, value)
        checked[name] = value
    return checked


def resolve_options(given: Mapping[str, object], defaults: Mapping[str, object], vocab_size: int) -> Options:
    """Checks a caller's options, and takes the unset ones from `defaults`, which are already checked."""
    checked = resolve_form(check_options(given, vocab_size))

    is_greedy_by_default = "temperature" not in checked and not defaults.get("temperature")
    if is_greedy_by_default and _has_filter(checked, vocab_size):
        checked["temperature"] = 1.0  # a filter would do nothing to greedy decoding
    if checked.get("ignore_eos") or "json_schema" in checked or "json_mode" in checked:
        checked.setdefault("stop", ())  # the checkpoint's stop strings would cut a timed run or the JSON short

    options = Options(**{**defaults, **checked})
    if options.max_tokens is None or options.min_tokens <= options.max_tokens:
        return options
    if "max_tokens" not in checked:
        return replace(options, max_tokens=options.min_tokens)  # a default gives way
    if "min_tokens" in checked:
        raise InputError(f"min_tokens ({options.min_tokens}) is above max_tokens ({options.max_tokens})")
    return options


def _has_filter(checked: Mapping[str, float], vocab_size: int) -> bool:
    """Whether top-p, top-k or min-p can drop a token."""
    return checked.get("top_p", 1) < 1 or 0 < checked.get("top_k", 0) < vocab_size or checked.get("min_p", 0) > 0
