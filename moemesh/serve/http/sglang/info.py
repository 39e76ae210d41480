"""The routes by which SGLang's clients, routers and benchmarks learn what is served, and how busy it is."""

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

import moemesh
from moemesh import checks
from moemesh.engine.views import ModelFacts
from moemesh.redaction import without_secrets
from moemesh.serve.http.route import GET, Route
from moemesh.serve.http.sglang.errors import sglang_error
from moemesh.serve.rpc.sglang_loads import GIB, SECTIONS, Loads
from moemesh.serve.service import Service
from moemesh.serve.sglang_terms import DP_SIZE, accept_length, weight_version_name
from moemesh.type_aliases import JsonObject


async def model_info(service: Service, request: web.Request) -> web.Response:
    service.core.check_open()
    about = {
        "is_generation": True,
        "model_type": service.core.facts.model_type,
        "has_image_understanding": False,
        "has_audio_understanding": False,
    }
    return web.json_response(_identity(service) | about)


async def server_info(service: Service, request: web.Request) -> web.Response:
    """Each setting is named here, so that no key can come in with the rest."""
    facts = service.core.facts
    snapshot = await service.threads.control(service.core.load_snapshot)
    stats = snapshot.stats
    capacity = stats.total_pages * stats.page_size
    memory = service.core.memory_use()
    settings = _identity(service) | {
        "dtype": facts.dtype.name,
        "context_length": facts.max_context,
        "max_req_input_len": facts.max_context - 1,
        "max_total_num_tokens": capacity,
        "max_running_requests": snapshot.request_slots,
        "max_queued_requests": service.settings.max_queue,
        "page_size": stats.page_size,
        "tp_size": facts.tp,
        "ep_size": facts.devices,
        "dp_size": DP_SIZE,
        "pp_size": 1,
        "enable_lora": snapshot.lora_rank > 0,
        "enable_hierarchical_cache": stats.total_host_pages > 0,
        "disaggregation_mode": "null",
        "incremental_streaming_output": False,
    }
    state = settings | {
        "effective_max_running_requests_per_dp": snapshot.request_slots,
        "last_gen_throughput": stats.tokens_per_second,
        "memory_usage": {"weight": memory.weights / GIB, "kvcache": memory.cache / GIB, "token_capacity": capacity},
    }
    if stats.drafted_tokens:
        state["avg_spec_accept_length"] = accept_length(stats)
    return web.json_response(settings | {"version": moemesh.__version__, "internal_states": [state]})


async def loads(service: Service, request: web.Request) -> web.Response:
    """The figures of the gRPC `GetLoads`, under the same names."""
    query = request.query
    checks.choice("format", query.get("format", "json"), ("json",))
    sections = [name.strip() for name in query.get("include", "").split(",") if name.strip()]
    checks.known_names("section", sections, SECTIONS)
    asked = proto.GetLoadsRequest(include=sections, dp_rank=int(query.get("dp_rank", "0") != "0"))
    report = await service.threads.control(Loads(service.core).report, asked)
    fields = MessageToDict(report, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
    return web.json_response(fields)


async def version(service: Service, request: web.Request) -> web.Response:
    return web.json_response({"version": moemesh.__version__})


def _identity(service: Service) -> JsonObject:
    core = service.core
    return {
        "model_path": without_secrets(core.facts.name),
        "tokenizer_path": _tokenizer_path(core.facts),
        "served_model_name": service.name,
        "weight_version": weight_version_name(core, core.weight_version),
        "preferred_sampling_params": None,
    }


def _tokenizer_path(facts: ModelFacts) -> str:
    """Clients hand it to transformers, which can open a hub id on any machine, but no URL."""
    return str(facts.folder) if "://" in facts.tokenizer_name else facts.tokenizer_name


_HANDLERS = {
    "/model_info": model_info,
    "/get_model_info": model_info,
    "/server_info": server_info,
    "/get_server_info": server_info,
    "/v1/loads": loads,
    "/version": version,
}
ROUTES = [Route(path, GET, handler, error_shape=sglang_error) for path, handler in _HANDLERS.items()]
