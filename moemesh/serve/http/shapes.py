"""The parts of requests and answers that OpenAI's routes have in common."""

from collections.abc import Iterable
from typing import Any

from moemesh import checks
from moemesh.engine.options import OPTION_NAMES
from moemesh.engine.results import TokenLogprob
from moemesh.errors import InputError
from moemesh.serve.http.wire import Json, as_object
from moemesh.serve.service import Service
from moemesh.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity
SAMPLING_FIELDS = (*(name for name in OPTION_NAMES if name != "logprobs"), "lora_path")


def adapter_of(service: Service, body: Json) -> Any:
    """SGLang's clients name it as `lora_path`."""
    return service.adapter_for(body.get("model")) or body.get("adapter", body.get("lora_path"))


def sampling_options(service: Service, body: Json) -> Json:
    """Each of the engine's options is a field of the same name. Other servers' ways to say "off" work too."""
    options = {name: body[name] for name in OPTION_NAMES if name in body and name != "logprobs"}
    options["adapter"] = adapter_of(service, body)
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if options.get("top_p") == 0:  # only the likeliest token
        options["top_p"] = 1e-9
    if type(options.get("seed")) is int:
        options["seed"] %= 2**64
    return options


def format_options(wanted: Any) -> Json:
    """From a `response_format`, or from the Responses API's flatter `text.format`."""
    if wanted is None:
        return {}
    kinds = ("text", "json_object", "json_schema")
    if (kind := checks.choice("the format's type", as_object("the format", wanted).get("type"), kinds)) != kinds[2]:
        return {} if kind == "text" else {"json_mode": True}
    if (schema := as_object("json_schema", wanted.get("json_schema", wanted)).get("schema")) is None:
        raise InputError("a format of type json_schema needs a schema")
    return {"json_schema": schema}


def token_text(tokenizer: Tokenizer | None, token_id: int) -> str:
    """Part of a character is spelt out, as OpenAI does."""
    raw = tokenizer.token_bytes(token_id) if tokenizer else f"token_id:{token_id}".encode()
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def chat_logprobs(tokenizer: Tokenizer | None, steps: Iterable[TokenLogprob]) -> list[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        raw = list(tokenizer.token_bytes(token_id)) if tokenizer else None
        return {"token": token_text(tokenizer, token_id), "logprob": max(logprob, LEAST_LOGPROB), "bytes": raw}

    return [entry(s.token_id, s.logprob) | {"top_logprobs": [entry(*pair) for pair in s.top.items()]} for s in steps]
