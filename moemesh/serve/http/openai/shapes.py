"""The parts of requests and answers that OpenAI's routes have in common."""

from collections.abc import Sequence
from typing import Any

from moemesh import checks
from moemesh.engine.requests.options import OPTION_NAMES
from moemesh.engine.results import TokenLogprob
from moemesh.errors import InputError, brief
from moemesh.serve.http.body import as_object
from moemesh.serve.http.encoding import LazyArray, array_of
from moemesh.serve.service import Service
from moemesh.text.grammars.schemas import read_schema
from moemesh.text.tokenizers.base import TokenizerBackend
from moemesh.type_aliases import JsonObject

LEAST_LOGPROB = -9999.0  # JSON has no infinity
SAMPLING_FIELDS = (*(name for name in OPTION_NAMES if name != "logprobs"), "lora_path")


def adapter_of(service: Service, body: JsonObject) -> Any:
    """SGLang's clients name it as `lora_path`. Beside another name, that may also be the place of its files."""
    given = service.adapter_for(body.get("model")), body.get("adapter"), body.get("lora_path")
    name, *others = [name for name in given if name is not None] or [None]
    for other in others:
        if other == name:
            continue
        if other in service.core.adapters:
            raise InputError(f"model, adapter and lora_path name different adapters: {brief([name, other])}")
        service.note_ignored("second name for its adapter", other)
    return name


def sampling_options(service: Service, body: JsonObject, wanted_format: Any) -> JsonObject:
    """Each of the engine's options is a field of the same name. A large schema takes long, so keep it off the loop."""
    options = {name: body[name] for name in OPTION_NAMES if name in body and name != "logprobs"}
    options["adapter"] = adapter_of(service, body)
    if options.get("top_p") == 0:  # only the likeliest token
        options["top_p"] = 1e-9
    if type(options.get("seed")) is int:
        options["seed"] %= 2**64
    from_format = _format_options(wanted_format)
    if "json_schema" in options and "json_schema" in from_format:
        own, other = (read_schema("json_schema", given["json_schema"]) for given in (options, from_format))
        if own != other:
            raise InputError("json_schema contradicts the format that the request also has; give one of them")
    return options | from_format


def _format_options(wanted: Any) -> JsonObject:
    """From a `response_format`, or from the Responses API's flatter `text.format`."""
    if wanted is None:
        return {}
    kinds = ("text", "json_object", "json_schema")
    if (kind := checks.choice("the format's type", as_object("the format", wanted).get("type"), kinds)) != kinds[2]:
        return {} if kind == "text" else {"json_mode": True}
    if (schema := as_object("json_schema", wanted.get("json_schema", wanted)).get("schema")) is None:
        raise InputError("a format of type json_schema needs a schema")
    return {"json_schema": schema}


def token_text(tokenizer: TokenizerBackend | None, token_id: int, *, first: bool = False) -> str:
    """Part of a character is spelt out, as OpenAI does."""
    raw = tokenizer.token_bytes(token_id, first=first) if tokenizer else f"token_id:{token_id}".encode()
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def chat_logprobs(tokenizer: TokenizerBackend | None, steps: Sequence[TokenLogprob]) -> list[JsonObject] | LazyArray:
    def entry(token_id: int, logprob: float) -> JsonObject:
        raw = list(tokenizer.token_bytes(token_id)) if tokenizer else None
        return {"token": token_text(tokenizer, token_id), "logprob": max(logprob, LEAST_LOGPROB), "bytes": raw}

    def with_alternatives(step: TokenLogprob) -> JsonObject:
        return entry(step.token_id, step.logprob) | {"top_logprobs": [entry(*pair) for pair in step.top.items()]}

    return array_of(with_alternatives, steps)
