"""The routes that change a running engine, under the names and fields that SGLang gives them."""

from collections.abc import Callable

from aiohttp import web

from moemesh import checks
from moemesh.engine.engine import Engine
from moemesh.serve.http.wire import Json, error_body, json_response, read_body, required
from moemesh.serve.service import Service
from moemesh.text.tokenizer import check_text


def _update_weights(engine: Engine, body: Json) -> Json:
    source = check_text("model_path", required(body, "model_path"))
    if checks.flag("abort_all_requests", body.get("abort_all_requests", False)):
        engine._worker.cut_short(engine._worker.call(lambda: engine._worker.scheduler.sequences))
    return {"weight_version": engine.update_weights(source)}


def _load_adapter(engine: Engine, body: Json) -> Json:
    engine.load_adapter(required(body, "lora_name"), required(body, "lora_path"))
    return {"loaded_adapters": engine.adapters}


def _unload_adapter(engine: Engine, body: Json) -> Json:
    engine.unload_adapter(required(body, "lora_name"))
    return {"loaded_adapters": engine.adapters}


# What each does, and its fields. Some only ask for what always happens here.
ROUTES: dict[str, tuple[Callable[[Engine, Json], Json | None], tuple[str, ...]]] = {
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


def methods_of(path: str) -> tuple[str, ...]:
    return ("GET", "POST") if path.endswith(("_cache", "_record")) else ("POST",)


async def administer(service: Service, request: web.Request) -> web.Response:
    assert request.match_info.route.resource is not None
    action, fields = ROUTES[request.match_info.route.resource.canonical]
    try:
        result = await service.administer(action, service.engine, await read_body(request, fields))
    except web.HTTPException:
        raise
    except Exception as error:
        status, body = error_body(error)
        return web.json_response({"success": False, "message": body["error"]["message"], **body}, status=status)
    return json_response({"success": True, "message": "done", **(result or {})})
