"""Reading JSON bodies, and writing errors and server-sent events, in OpenAI's shapes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from typing import Any

from aiohttp import web

from moemesh import checks
from moemesh.errors import InputError, LimitError, brief, one_line
from moemesh.serve.http.encoding import PIECE_BYTES, fragments, pieces
from moemesh.serve.refusals import describe
from moemesh.serve.service import Service
from moemesh.serve.settings import LARGE_MESSAGE_BYTES

type Json = dict[str, Any]

MAX_BRACKETS = 2**20  # millions of lists would hold the interpreter for seconds, on any thread
SEND_SECONDS = 60.0  # a client that takes nothing of a whole answer for this long is disconnected
# They concern OpenAI's own accounts and storage, or are hints.
IGNORED = (
    *("user", "safety_identifier", "metadata", "store", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "verbosity"),
)


class EventStream(web.StreamResponse):
    error_status: int | None = None  # that its error would have had, before the stream began


async def read_body(service: Service, request: web.Request, known: Collection[str], **only: Any) -> Json:
    """The fields that are not null. Those of `only` may have no other value than the one given."""
    try:
        content = await request.read() or b"{}"
    except web.RequestPayloadError as error:
        raise InputError(f"the body cannot be read: {one_line(error)}") from None
    is_large = len(content) > LARGE_MESSAGE_BYTES

    def parse() -> Json:
        if content.count(b"[") > MAX_BRACKETS:
            raise LimitError(f"a request may have {MAX_BRACKETS} opening square brackets at most")
        given = as_object("the body", checks.json_value("the body", content, shares_interpreter=is_large))
        body = {name: value for name, value in given.items() if value is not None}
        checks.known_names("field", body, [*known, *only, *IGNORED])
        for name, allowed in only.items():
            if body.get(name, allowed) != allowed:
                raise InputError(f"{name}={brief(body[name])} is not supported; leave it out")
        return body

    return await service.threads.run(parse) if is_large else parse()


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


async def send_json(request: web.Request, body: Json) -> web.StreamResponse:
    """A large body is encoded only as fast as the client takes it."""
    rest = pieces(fragments(body))
    first = next(rest)
    if len(first) < PIECE_BYTES:
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    try:
        for piece in itertools.chain([first], rest):
            async with asyncio.timeout(SEND_SECONDS):
                await response.write(piece)
            await asyncio.sleep(0)
    except Exception as error:  # the status has gone out, so only a broken connection can tell the client
        if not isinstance(error, TimeoutError | ConnectionError):
            describe(error)
        if request.transport is not None:
            request.transport.abort()
        raise ConnectionAbortedError from error
    return response


async def send_events(
    service: Service,
    request: web.Request,
    batches: AsyncIterator[Iterable[Json | str]],
    on_error: Callable[[Json], Json],
) -> EventStream:
    """Streams events, each batch in one write if it is small. The status has gone out, so an error is an event too."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = EventStream(headers=headers)

    async def send(events: Iterable[Json | str]) -> None:
        for piece in pieces(_frames(events)):
            await service.jobs.wait_for_client(response.write(piece))
            if len(piece) == PIECE_BYTES:
                await asyncio.sleep(0)

    await response.prepare(request)
    try:
        async for events in batches:
            await send(events)
    except ConnectionError:
        raise
    except Exception as error:
        response.error_status, body = error_body(error)
        await send([on_error(body)])
    return response


def _frames(events: Iterable[Json | str]) -> Iterator[str]:
    for event in events:
        if isinstance(event, str):
            yield f"data: {event}\n\n"
        else:
            yield f"event: {event['type']}\ndata: " if "type" in event else "data: "
            yield from fragments(event)
            yield "\n\n"
