"""The HTTP server: its routes, and what happens around every request."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from moemesh.errors import LimitError, brief
from moemesh.serve.access import authenticate
from moemesh.serve.http import admin
from moemesh.serve.http.openai import completions, embeddings, responses
from moemesh.serve.http.wire import EventStream, error_body
from moemesh.serve.refusals import Unavailable
from moemesh.serve.service import Service
from moemesh.serve.settings import MAX_MESSAGE_BYTES

KEEP_ALIVE_SECONDS = 3630  # longer than load balancers keep a connection, so that they close it first


async def _health(service: Service, request: web.Request) -> web.Response:
    if problem := service.problem:
        raise Unavailable(problem)
    return web.json_response({"status": "ok"})


async def _metrics(service: Service, request: web.Request) -> web.Response:
    body = await service.threads.control(service.metrics.render)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _models(service: Service, request: web.Request) -> web.Response:
    def card(name: str) -> dict[str, Any]:
        details = {"created": service.started, "owned_by": "moemesh", "max_model_len": service.core.facts.max_context}
        return {"id": name, "object": "model", **details}

    if name := request.match_info.get("name"):
        service.adapter_for(name)
        return web.json_response(card(name))
    return web.json_response(
        {"object": "list", "data": [card(name) for name in (service.name, *service.core.adapters)]}
    )


ROUTES: dict[tuple[str, str], Callable[[Service, web.Request], Awaitable[web.StreamResponse]]] = {
    ("GET", "/health"): _health,
    ("GET", "/metrics"): _metrics,
    ("GET", "/v1/models"): _models,
    ("GET", "/v1/models/{name:.+}"): _models,
    ("POST", "/v1/chat/completions"): completions.chat,
    ("POST", "/v1/completions"): completions.complete,
    ("POST", "/v1/embeddings"): embeddings.embed,
    ("POST", "/v1/responses"): responses.respond,
    **{(method, path): admin.administer for path in admin.ROUTES for method in admin.methods_of(path)},
}


@asynccontextmanager
async def serving_http(service: Service) -> AsyncIterator[int]:
    """Gives the port."""

    @web.middleware
    async def around(request: web.Request, handler: Any) -> web.StreamResponse:
        resource, status = request.match_info.route.resource, 499  # as nginx logs a client that left
        try:
            response = await _answer(service, request, handler)
            status = (isinstance(response, EventStream) and response.error_status) or response.status
            return response
        finally:
            service.metrics.requests.labels(resource.canonical if resource else "other", status).inc()

    application = web.Application(middlewares=[around], client_max_size=MAX_MESSAGE_BYTES)
    settings = service.settings
    application.add_routes(web.route(*route, partial(handler, service)) for route, handler in ROUTES.items())
    options: dict[str, Any] = {"access_log": None, "keepalive_timeout": KEEP_ALIVE_SECONDS, "shutdown_timeout": 1}
    runner = web.AppRunner(application, handler_cancellation=True, **options)
    await runner.setup()
    try:
        await web.TCPSite(
            runner, settings.host, settings.port, ssl_context=settings.tls_context(), backlog=4096
        ).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def _answer(service: Service, request: web.Request, handler: Any) -> web.StreamResponse:
    too_large = LimitError(f"a request may have {MAX_MESSAGE_BYTES >> 20} MiB at most")
    try:
        if request.path != "/health":
            resource = request.match_info.route.resource
            headers = request.headers
            is_admin = resource is not None and resource.canonical in admin.ROUTES
            is_from_page = "Origin" in headers or "Sec-Fetch-Site" in headers
            authenticate(service.settings, headers.get("Authorization"), is_admin=is_admin, is_from_page=is_from_page)
        if (request.content_length or 0) > MAX_MESSAGE_BYTES:
            raise too_large
        return await handler(request)
    except ConnectionError:
        raise asyncio.CancelledError from None
    except web.HTTPRequestEntityTooLarge:
        status, body = error_body(too_large)
    except web.HTTPException as error:
        message = f"{error.reason}: {request.method} {brief(request.path)}"
        status = error.status
        body = {"error": {"message": message, "type": "invalid_request_error"}}
    except Exception as error:
        status, body = error_body(error)
    advice = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return web.json_response(body, status=status, headers=advice)
