"""The routes that change a running engine, under the names and fields that SGLang gives them."""

from collections.abc import Mapping

import numpy as np

from moemesh import checks
from moemesh.engine.core import EngineCore
from moemesh.errors import InputError, LimitError, MoemeshError
from moemesh.serve.http import admin_vllm
from moemesh.serve.http.admin_route import AdminRoute, read_flag, read_tags
from moemesh.serve.http.body import required
from moemesh.serve.http.route import GET_OR_POST
from moemesh.serve.http.uploaded_weights import TENSORS_FIELD, read_upload
from moemesh.text.values import check_text
from moemesh.type_aliases import JsonObject

MAX_LABEL_CHARACTERS = 256  # every label is kept, and replies repeat it


def _update_from_disk(core: EngineCore, body: JsonObject) -> JsonObject:
    source = check_text("model_path", required(body, "model_path"))
    if body.get("load_format") == "dummy":  # any other only names a reader, and the files show which they need
        raise InputError("load_format='dummy' asks for random weights, which an update cannot give")
    return _update(core, source, body)


def _update_from_tensors(core: EngineCore, body: JsonObject) -> JsonObject:
    checks.choice("selector", body.get("selector", "all"), ("all", "target"))  # names tell a draft head's tensors
    return _update(core, body[TENSORS_FIELD], body)


def _update(core: EngineCore, source: str | Mapping[str, np.ndarray], body: JsonObject) -> JsonObject:
    aborts = read_flag(body, "abort_all_requests")
    label = _read_label(body, "weight_version") if "weight_version" in body else None
    begins_pause = read_flag(body, "keep_pause") and not core.stats().is_paused

    if begins_pause:
        core.pause("in_place")  # before the update, so that no request starts between the two
    try:
        version = core.update_weights(source, aborts=aborts, label=label)
    except MoemeshError:
        if begins_pause and not core.has_stopped:
            core.resume()
        raise
    return {"weight_version": version} | ({} if label is None else {"weight_label": label})


def _label_weights(core: EngineCore, body: JsonObject) -> JsonObject:
    label = _read_label(body, "new_version")
    if read_flag(body, "abort_all_requests", default=True):
        core.abort_all()
    core.label_weights(label)
    return {"new_version": label}


def _read_label(body: JsonObject, name: str) -> str:
    """A trainer's name for a version of the weights. It is often the number of a step."""
    value = required(body, name)
    label = check_text(name, str(value) if type(value) is int else value)
    if not label:
        raise InputError(f"{name} must not be empty")
    if len(label) > MAX_LABEL_CHARACTERS:
        raise LimitError(f"{name} may have {MAX_LABEL_CHARACTERS} characters at most, not {len(label)}")
    return label


def _load_adapter(core: EngineCore, body: JsonObject) -> JsonObject:
    version = core.load_adapter(required(body, "lora_name"), required(body, "lora_path"))
    return {"loaded_adapters": core.adapters, "adapter_version": version}


def _unload_adapter(core: EngineCore, body: JsonObject) -> JsonObject:
    core.unload_adapter(required(body, "lora_name"))
    return {"loaded_adapters": core.adapters}


def _pause(core: EngineCore, body: JsonObject) -> JsonObject:
    core.pause(body.get("mode", "abort"))
    return {"status": "ok"}


def _continue(core: EngineCore, body: JsonObject) -> JsonObject:
    core.resume()
    return {"status": "ok"}


def _release(core: EngineCore, body: JsonObject) -> None:
    core.sleep(read_tags(body))


def _restore(core: EngineCore, body: JsonObject) -> None:
    core.wake(read_tags(body))


_UPDATE_FIELDS = ("abort_all_requests", "weight_version", "keep_pause", "load_format")
# These concern SGLang's own machinery, or ask for what always happens here.
_UPDATE_HINTS = (
    "flush_cache",
    "is_async",
    "torch_empty_cache",
    "recapture_cuda_graph",
    "token_step",
    "manifest",
    "disable_draft_model",
)

ROUTES = {
    "/update_weights_from_disk": AdminRoute(
        _update_from_disk, ("model_path", *_UPDATE_FIELDS, *_UPDATE_HINTS), changes_model=True
    ),
    "/update_weights_from_tensor": AdminRoute(
        _update_from_tensors, ("selector", *_UPDATE_FIELDS, *_UPDATE_HINTS), changes_model=True, read_upload=read_upload
    ),
    "/update_weight_version": AdminRoute(_label_weights, ("new_version", "abort_all_requests")),
    "/release_memory_occupation": AdminRoute(_release, ("tags",), GET_OR_POST, changes_model=True),
    "/resume_memory_occupation": AdminRoute(_restore, ("tags",), GET_OR_POST, changes_model=True),
    "/pause_generation": AdminRoute(_pause, ("mode", "control_id")),
    "/continue_generation": AdminRoute(_continue, ("torch_empty_cache", "control_id")),
    "/flush_cache": AdminRoute(lambda core, _: core.flush_cache(), methods=GET_OR_POST),
    "/load_lora_adapter": AdminRoute(
        _load_adapter, ("lora_name", "lora_path", "pinned", "lora_id"), changes_model=True
    ),
    "/unload_lora_adapter": AdminRoute(_unload_adapter, ("lora_name", "lora_id"), changes_model=True),
    "/start_expert_distribution_record": AdminRoute(lambda core, _: core.start_expert_record(), methods=GET_OR_POST),
    "/stop_expert_distribution_record": AdminRoute(lambda core, _: core.stop_expert_record(), methods=GET_OR_POST),
    "/dump_expert_distribution_record": AdminRoute(lambda core, _: core.dump_expert_record(), methods=GET_OR_POST),
    **admin_vllm.ROUTES,
}
