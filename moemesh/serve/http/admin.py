"""The routes that change a running engine, under the names and fields that SGLang gives them."""

from collections.abc import Callable

from aiohttp import web

from moemesh import checks
from moemesh.engine.core import EngineCore
from moemesh.errors import InputError
from moemesh.serve.http.wire import Json, error_body, read_body, required, send_json
from moemesh.serve.service import Service
from moemesh.text.values import check_text


def _update_weights(engine: EngineCore, body: Json) -> Json:
    source = check_text("model_path", required(body, "model_path"))
    if body.get("load_format") == "dummy":  # any other only names a reader, and the files show which they need
        raise InputError("load_format='dummy' asks for random weights, which an update cannot give")
    aborts = checks.loose_flag("abort_all_requests", body.get("abort_all_requests", False))
    return {"weight_version": engine.update_weights(source, aborts=aborts)}


def _load_adapter(engine: EngineCore, body: Json) -> Json:
    engine.load_adapter(required(body, "lora_name"), required(body, "lora_path"))
    return {"loaded_adapters": engine.adapters}


def _unload_adapter(engine: EngineCore, body: Json) -> Json:
    engine.unload_adapter(required(body, "lora_name"))
    return {"loaded_adapters": engine.adapters}


# What each does, and its fields. Some only ask for what always happens here.
ROUTES: dict[str, tuple[Callable[[EngineCore, Json], Json | None], tuple[str, ...]]] = {
    "/update_weights_from_disk": (_update_weights, ("model_path", "abort_all_requests", "load_format", "flush_cache")),
    "/pause_generation": (lambda engine, body: engine.pause(body.get("mode", "abort")), ("mode",)),
    "/continue_generation": (lambda engine, body: engine.resume(), ()),
    "/flush_cache": (lambda engine, body: engine.flush_cache(), ()),
    "/load_lora_adapter": (_load_adapter, ("lora_name", "lora_path", "pinned")),
    "/unload_lora_adapter": (_unload_adapter, ("lora_name",)),
    "/start_expert_distribution_record": (lambda engine, body: engine.start_expert_record(), ()),
    "/stop_expert_distribution_record": (lambda engine, body: engine.stop_expert_record(), ()),
    "/dump_expert_distribution_record": (lambda engine, body: engine.dump_expert_record(), ()),
}
_CHANGES = (_update_weights, _load_adapter, _unload_adapter)


def methods_of(path: str) -> tuple[str, ...]:
    return ("GET", "POST") if path.endswith(("_cache", "_record")) else ("POST",)


async def administer(service: Service, request: web.Request) -> web.StreamResponse:
    assert request.match_info.route.resource is not None
    action, fields = ROUTES[request.match_info.route.resource.canonical]
    try:
        in_url = {name: request.query[name] for name in fields if name in request.query}
        body = in_url | await read_body(service, request, fields)
        result = await (service.threads.change if action in _CHANGES else service.threads.control)(
            action, service.core, body
        )
    except web.HTTPException:
        raise
    except Exception as error:
        status, body = error_body(error)
        return web.json_response({"success": False, "message": body["error"]["message"], **body}, status=status)
    return await send_json(request, {"success": True, "message": "done", **(result or {})})
