"""Reading JSON bodies, and writing errors and server-sent events, in OpenAI's shapes."""

import json
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import Any

from aiohttp import web

from moemesh import checks
from moemesh.errors import InputError, brief, one_line
from moemesh.serve.refusals import describe

type Json = dict[str, Any]

# They concern OpenAI's own accounts and storage, and change no answer.
IGNORED = (
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "verbosity"),
)


async def read_body(request: web.Request, known: Collection[str], **only: Any) -> Json:
    """The fields that are not null. Those of `only` may have no other value than the one given."""
    try:
        body = checks.json_value("the body", await request.read() or b"{}")
    except web.RequestPayloadError as error:
        raise InputError(f"the body is not valid JSON: {one_line(error)}") from None
    body = {name: value for name, value in as_object("the body", body).items() if value is not None}
    checks.known_names("field", body, [*known, *only, *IGNORED])
    for name, allowed in only.items():
        if body.get(name, allowed) != allowed:
            raise InputError(f"{name}={brief(body[name])} is not supported; leave it out")
    return body


def as_object(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object, not {brief(value)}")
    return value


def required(body: Json, name: str) -> Any:
    if name not in body:
        raise InputError(f"the field {name} is missing")
    return body[name]


def error_body(error: Exception) -> tuple[int, Json]:
    status, message = describe(error)
    code = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}.get(status.http)
    code = "context_length_exceeded" if message.startswith("the prompt is too long") else code
    return status.http, {"error": {"message": message, "type": status.openai, "param": None, "code": code}}


def json_response(body: Json) -> web.Response:
    return web.Response(body=_encode(body), content_type="application/json")


async def send_events(
    request: web.Request, batches: AsyncIterator[Iterable[Json | str]], on_error: Callable[[Json], Json]
) -> web.StreamResponse:
    """Streams events, each batch in one write. By then the status has gone out, so an error is an event too."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    await response.prepare(request)
    try:
        async for events in batches:
            if frames := b"".join(map(_frame, events)):
                await response.write(frames)
    except ConnectionError:
        raise
    except Exception as error:
        await response.write(_frame(on_error(error_body(error)[1])))
    return response


def _frame(event: Json | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + b"data: " + _encode(event) + b"\n\n"


def _encode(body: Json) -> bytes:
    """As ASCII, because some clients also split lines at U+2028 and the like."""
    return json.dumps(body, separators=(",", ":")).encode()
