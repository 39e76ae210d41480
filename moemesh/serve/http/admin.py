"""The routes that change a running engine, under the names and fields that SGLang gives them."""

from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from moemesh import checks
from moemesh.engine.core import EngineCore
from moemesh.errors import InputError
from moemesh.serve.http.body import read_body, required
from moemesh.serve.http.wire import error_body, send_json
from moemesh.serve.service import Service
from moemesh.text.values import check_text
from moemesh.type_aliases import JsonObject


@dataclass(frozen=True)
class AdminRoute:
    """What one admin route does, and what it takes."""

    action: Callable[[EngineCore, JsonObject], JsonObject | None]  # takes the body; may return fields for the answer
    fields: tuple[str, ...] = ()  # some only ask for what always happens here, and are not read
    methods: tuple[str, ...] = ("POST",)
    changes_model: bool = False  # so it may wait long

    async def answer(self, service: Service, request: web.Request) -> web.StreamResponse:
        """Runs the action off the event loop. As in SGLang, every answer has "success" and "message"."""
        try:
            result = await self._run(service, request)
        except web.HTTPException:
            raise
        except Exception as error:
            status, body = error_body(error)
            return web.json_response({"success": False, "message": body["error"]["message"], **body}, status=status)
        return await send_json(request, {"success": True, "message": "done", **(result or {})})

    async def _run(self, service: Service, request: web.Request) -> JsonObject | None:
        in_url = {name: request.query[name] for name in self.fields if name in request.query}
        body = in_url | await read_body(service, request, self.fields)
        if self.changes_model:
            return await service.threads.change(self.action, service.core, body)
        return await service.threads.control(self.action, service.core, body)


def _update_weights(core: EngineCore, body: JsonObject) -> JsonObject:
    source = check_text("model_path", required(body, "model_path"))
    if body.get("load_format") == "dummy":  # any other only names a reader, and the files show which they need
        raise InputError("load_format='dummy' asks for random weights, which an update cannot give")
    aborts = checks.loose_flag("abort_all_requests", body.get("abort_all_requests", False))
    return {"weight_version": core.update_weights(source, aborts=aborts)}


def _load_adapter(core: EngineCore, body: JsonObject) -> JsonObject:
    core.load_adapter(required(body, "lora_name"), required(body, "lora_path"))
    return {"loaded_adapters": core.adapters}


def _unload_adapter(core: EngineCore, body: JsonObject) -> JsonObject:
    core.unload_adapter(required(body, "lora_name"))
    return {"loaded_adapters": core.adapters}


def _pause(core: EngineCore, body: JsonObject) -> None:
    core.pause(body.get("mode", "abort"))


_GET_OR_POST = ("GET", "POST")

ROUTES = {
    "/update_weights_from_disk": AdminRoute(
        _update_weights, ("model_path", "abort_all_requests", "load_format", "flush_cache"), changes_model=True
    ),
    "/pause_generation": AdminRoute(_pause, ("mode",)),
    "/continue_generation": AdminRoute(lambda core, _: core.resume()),
    "/flush_cache": AdminRoute(lambda core, _: core.flush_cache(), methods=_GET_OR_POST),
    "/load_lora_adapter": AdminRoute(_load_adapter, ("lora_name", "lora_path", "pinned"), changes_model=True),
    "/unload_lora_adapter": AdminRoute(_unload_adapter, ("lora_name",), changes_model=True),
    "/start_expert_distribution_record": AdminRoute(lambda core, _: core.start_expert_record(), methods=_GET_OR_POST),
    "/stop_expert_distribution_record": AdminRoute(lambda core, _: core.stop_expert_record(), methods=_GET_OR_POST),
    "/dump_expert_distribution_record": AdminRoute(lambda core, _: core.dump_expert_record(), methods=_GET_OR_POST),
}
