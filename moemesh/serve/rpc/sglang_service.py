"""SGLang's scheduler service, through which the SMG gateway drives an engine. The gateway handles all text."""

import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

import moemesh
from moemesh import checks
from moemesh.convert.model_files import DESCRIPTION_FILES, INDEX_FILE, MANIFEST_FILE
from moemesh.errors import InputError, brief
from moemesh.redaction import without_secrets
from moemesh.serve.rpc import sglang_messages as messages
from moemesh.serve.rpc.sglang_loads import SECTIONS, Loads
from moemesh.serve.service import GenerateInput, Service
from moemesh.text.structural_tags import tags_to_lark

ZIP_CHUNK_BYTES = 2**20
_GATEWAY_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # those that it reads


class SglangService:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._core = service.core
        self._loads = Loads(service.core)
        self._adapter_requests: dict[str, Any] = {}  # that loaded each adapter, and gave it an id

    async def Generate(self, request: Any) -> AsyncIterator[Any]:
        messages.check_fields(request)
        prompt = messages.read_prompt(request)
        options = await self._service.threads.run(self._options, request)
        responses = messages.Responses(request)
        start = messages.first_scored(request)
        asked = GenerateInput(
            [prompt],
            options,
            is_streamed=request.stream,
            may_think=request.require_reasoning,
            request_id=request.request_id,
        )
        async with self._service.admit_generations(asked) as job:
            if start is not None:
                ((scores, _),) = await self._service.score([prompt], options["logprobs"], options.get("adapter"))
                write = messages.write_input_logprobs
                responses.input_logprobs = await self._service.threads.run(write, prompt[start:], scores[start:])
            self._service.start(job)
            async for delta in job:
                answer = partial(responses.to, delta, job.requests[delta.index].reused or 0)
                may_be_large = request.return_logprob and delta.completion is not None
                for response in await self._service.threads.run(answer) if may_be_large else answer():
                    yield response

    async def Embed(self, request: Any) -> Any:
        messages.check_fields(request)
        (reading,) = await self._service.embed([messages.read_prompt(request)], "mean", None, request.request_id)
        vector = reading.result.tolist()
        return proto.EmbedResponse(embedding=vector, embedding_dim=len(vector), prompt_tokens=len(reading.tokens))

    async def HealthCheck(self, request: Any) -> Any:
        return proto.HealthCheckResponse(healthy=not self._service.problem, message=self._service.problem)

    async def Abort(self, request: Any) -> Any:
        found = self._service.abort(request.request_id)
        return proto.AbortResponse(success=found, message="" if found else "there is no such request")

    async def FlushCache(self, request: Any) -> Any:
        await self._service.threads.control(self._core.flush_cache)
        return common.FlushCacheResponse(success=True)

    async def LoadLoRAAdapter(self, request: Any) -> Any:
        """An adapter is never evicted, so `pinned` always holds."""
        self._check_id(request.lora_id, request.lora_name)
        await self._service.threads.change(self._core.load_adapter, request.lora_name, request.lora_path)
        self._adapter_requests[request.lora_name] = request
        return proto.LoadLoRAAdapterResponse(success=True, loaded_lora_ids=self._names_by_id())

    async def UnloadLoRAAdapter(self, request: Any) -> Any:
        name = request.lora_name or self._names_by_id().get(request.lora_id, request.lora_id)
        self._check_id(request.lora_id, name)
        await self._service.threads.change(self._core.unload_adapter, name)
        self._adapter_requests.pop(name, None)
        return proto.UnloadLoRAAdapterResponse(success=True, loaded_lora_ids=self._names_by_id())

    async def ListLoadedLoRAAdapters(self, request: Any) -> Any:
        return proto.ListLoadedLoRAAdaptersResponse(loaded_adapters=self._adapters())

    async def GetModelInfo(self, request: Any) -> Any:
        self._core.check_open()
        facts = self._core.facts
        defaults = {name: value for name, value in facts.default_options.items() if name in _GATEWAY_DEFAULTS}
        return proto.GetModelInfoResponse(
            model_path=facts.name,
            tokenizer_path=str(facts.folder),
            served_model_name=self._service.name,
            model_type=facts.model_type,
            is_generation=True,
            weight_version=str(self._core.weight_version),
            max_context_length=facts.max_context,
            max_req_input_len=facts.max_context - 1,
            vocab_size=facts.vocab_size,
            eos_token_ids=sorted(facts.eos_token_ids),
            default_sampling_params_json=json.dumps(defaults),
        )

    async def GetServerInfo(self, request: Any) -> Any:
        facts = self._core.facts
        stats = await self._service.threads.control(self._core.stats)
        response = proto.GetServerInfoResponse(
            active_requests=stats.running + stats.waiting,
            is_paused=stats.is_paused,
            uptime_seconds=time.time() - self._service.started,
            sglang_version=f"moemesh {moemesh.__version__}",
            server_type="grpc",
            start_time={"seconds": self._service.started},
            max_total_num_tokens=stats.total_pages * stats.page_size,
        )
        # To the gateway this is one worker: the engine chooses the data row itself.
        sizes = {"context_length": facts.max_context, "tp_size": facts.tp, "dp_size": 1}
        response.server_args.update({"served_model_name": self._service.name, **sizes})
        return response

    async def GetLoads(self, request: Any) -> Any:
        unknown = set(request.include).difference(SECTIONS)
        if unknown:
            self._service.note_ignored("include", min(unknown))
        return await self._service.threads.control(self._loads.report, request)

    async def GetTokenizer(self, request: Any) -> AsyncIterator[Any]:
        archive = await self._service.threads.run(self._zip_tokenizer)
        for start in range(0, len(archive), ZIP_CHUNK_BYTES):
            digest = hashlib.sha256(archive).hexdigest() if start + ZIP_CHUNK_BYTES >= len(archive) else ""
            yield common.GetTokenizerChunk(data=archive[start : start + ZIP_CHUNK_BYTES], sha256=digest)

    def _adapters(self) -> list[Any]:
        """One that was loaded in another way has its name as its id."""
        adapters = []
        for name in self._core.adapters:
            given = self._adapter_requests.get(name) or proto.LoadLoRAAdapterRequest()
            path = without_secrets(given.lora_path)
            fields = {"lora_id": given.lora_id or name, "lora_path": path, "pinned": given.pinned}
            adapters.append(proto.LoadedLoRAAdapter(lora_name=name, **fields))
        return adapters

    def _names_by_id(self) -> dict[str, str]:
        return {adapter.lora_id: adapter.lora_name for adapter in self._adapters()}

    def _check_id(self, lora_id: str, name: str) -> None:
        owner = self._names_by_id().get(lora_id, name)
        if owner != name:
            raise InputError(f"lora_id {brief(lora_id)} belongs to the adapter {brief(owner)}, not to {brief(name)}")

    def _zip_tokenizer(self) -> bytes:
        folder = self._core.facts.folder
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name in DESCRIPTION_FILES:
                if name not in (INDEX_FILE, MANIFEST_FILE) and (folder / name).exists():
                    archive.write(folder / name, name)
        return content.getvalue()

    def _options(self, request: Any) -> dict[str, Any]:
        options = messages.read_sampling(request, self._core.facts.max_context)
        if request.lora_id:
            options["adapter"] = self._names_by_id().get(request.lora_id, request.lora_id)
        if request.sampling_params.HasField("structural_tag"):
            processor = self._core.prompts.need_processor("structured output")
            tags = checks.json_value("structural_tag", request.sampling_params.structural_tag)
            options["grammar"] = tags_to_lark(tags, processor.backend, processor.tokenizer.tool_format)
        return options
