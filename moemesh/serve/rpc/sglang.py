"""SGLang's scheduler service, through which the SMG gateway drives an engine. The gateway handles all text."""

import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime
from typing import Any

from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import sglang_scheduler_pb2 as proto

import moemesh
from moemesh import checks
from moemesh.convert.hub import DESCRIPTION_FILES, INDEX_FILE, MANIFEST_FILE
from moemesh.engine.results import Completion, TokenLogprob
from moemesh.errors import InputError
from moemesh.serve.service import Service
from moemesh.text.structural_tags import tags_to_lark

ZIP_CHUNK_BYTES = 2**20
_UNSUPPORTED = ("mm_inputs", "input_embeds", "custom_logit_processor", "return_hidden_states", "token_ids_logprob")
# An unset number arrives as 0, which for each of these is no real setting or means "off".
_NUMBERS = ("top_p", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "n")


class SglangService:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._loads: dict[str, Any] = {}  # the request that loaded each adapter, which gave it an id

    async def Generate(self, request: Any) -> AsyncIterator[Any]:
        _refuse(request, _UNSUPPORTED)
        prompt, counts = list(request.tokenized.input_ids), dict[int, int]()
        settings = {"is_streamed": request.stream, "may_think": request.require_reasoning}
        async with self._service.generate(
            [prompt], self._options(request), **settings, request_id=request.request_id
        ) as job:
            async for delta in job:
                counts[delta.index] = counts.get(delta.index, 0) + len(delta.token_ids)
                if request.stream and delta.token_ids:
                    chunk = proto.GenerateStreamChunk(
                        index=delta.index,
                        token_ids=delta.token_ids,
                        output_logprobs=_logprobs(delta.logprobs),
                        prompt_tokens=len(prompt),
                        completion_tokens=counts[delta.index],
                        cached_tokens=job.requests[delta.index].reused,
                    )
                    yield proto.GenerateResponse(request_id=request.request_id, chunk=chunk)
                if delta.completion:
                    yield proto.GenerateResponse(
                        request_id=request.request_id, complete=_complete(delta.index, delta.completion)
                    )

    async def Embed(self, request: Any) -> Any:
        _refuse(request, ("mm_inputs", "is_cross_encoder"))
        (reading,) = await self._service.read([list(request.tokenized.input_ids)], "mean", None, request.request_id)
        vector = reading.result.tolist()
        return proto.EmbedResponse(embedding=vector, embedding_dim=len(vector), prompt_tokens=reading.prompt_length)

    async def HealthCheck(self, request: Any) -> Any:
        return proto.HealthCheckResponse(healthy=not self._service.problem, message=self._service.problem)

    async def Abort(self, request: Any) -> Any:
        found = self._service.abort(request.request_id)
        return proto.AbortResponse(success=found, message="" if found else "there is no such request")

    async def FlushCache(self, request: Any) -> Any:
        await self._service.run(self._engine.flush_cache)
        return common.FlushCacheResponse(success=True)

    async def LoadLoRAAdapter(self, request: Any) -> Any:
        await self._service.administer(self._engine.load_adapter, request.lora_name, request.lora_path)
        self._loads[request.lora_name] = request
        return proto.LoadLoRAAdapterResponse(success=True, loaded_lora_ids=[a.lora_id for a in self._adapters()])

    async def UnloadLoRAAdapter(self, request: Any) -> Any:
        await self._service.administer(self._engine.unload_adapter, request.lora_name)
        self._loads.pop(request.lora_name, None)
        return proto.UnloadLoRAAdapterResponse(success=True, loaded_lora_ids=[a.lora_id for a in self._adapters()])

    async def ListLoadedLoRAAdapters(self, request: Any) -> Any:
        return proto.ListLoadedLoRAAdaptersResponse(loaded_adapters=self._adapters())

    async def GetModelInfo(self, request: Any) -> Any:
        engine, files = self._engine, self._engine._description.files
        defaults = {
            name: value
            for name, value in engine._intake.default_options.items()
            if name not in ("max_tokens", "speculate")
        }
        return proto.GetModelInfoResponse(
            model_path=files.name,
            tokenizer_path=str(files.folder),
            served_model_name=self._service.name,
            model_type=engine._description.model_type,
            is_generation=True,
            weight_version=str(engine._worker.weights.version),
            max_context_length=engine.max_context,
            max_req_input_len=engine.max_context - 1,
            vocab_size=engine.model.vocab_size,
            eos_token_ids=sorted(engine._intake.eos_token_ids),
            default_sampling_params_json=json.dumps(defaults),
        )

    async def GetServerInfo(self, request: Any) -> Any:
        engine, stats = self._engine, await self._service.run(self._engine.stats)
        response = proto.GetServerInfoResponse(
            active_requests=stats.running + stats.waiting,
            is_paused=stats.is_paused,
            uptime_seconds=time.time() - self._service.started,
            sglang_version=f"moemesh {moemesh.__version__}",
            server_type="grpc",
            max_total_num_tokens=stats.total_pages * stats.page_size,
        )
        # To the gateway this is one worker: the engine chooses the data row itself.
        sizes = {"context_length": engine.max_context, "tp_size": engine.model.target.mesh.tp, "dp_size": 1}
        response.server_args.update({"served_model_name": self._service.name, **sizes})
        return response

    async def GetLoads(self, request: Any) -> Any:
        stats, scheduler = await self._service.run(self._engine.stats), self._engine._worker.scheduler
        used, seats = stats.total_pages - stats.free_pages, scheduler.seats * len(scheduler.rows)
        load = proto.SchedulerLoad(
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=used * stats.page_size,
            max_total_num_tokens=stats.total_pages * stats.page_size,
            token_usage=used / stats.total_pages,
            gen_throughput=stats.tokens_per_second,
            cache_hit_rate=stats.cached_tokens / max(stats.prompt_tokens, 1),
            utilization=stats.running / seats,
            max_running_requests=seats,
        )
        now = datetime.now(UTC).isoformat()
        return proto.GetLoadsResponse(timestamp=now, version=moemesh.__version__, dp_rank_count=1, loads=[load])

    async def GetTokenizer(self, request: Any) -> AsyncIterator[Any]:
        archive = await self._service.run(self._zip_tokenizer)
        for start in range(0, len(archive), ZIP_CHUNK_BYTES):
            digest = hashlib.sha256(archive).hexdigest() if start + ZIP_CHUNK_BYTES >= len(archive) else ""
            yield common.GetTokenizerChunk(data=archive[start : start + ZIP_CHUNK_BYTES], sha256=digest)

    def _adapters(self) -> list[Any]:
        """One that was loaded in another way has its name as its id."""
        loads = [
            self._loads.get(name) or proto.LoadLoRAAdapterRequest(lora_name=name) for name in self._engine.adapters
        ]
        return [
            proto.LoadedLoRAAdapter(
                lora_id=load.lora_id or load.lora_name, lora_name=load.lora_name, lora_path=load.lora_path
            )
            for load in loads
        ]

    def _zip_tokenizer(self) -> bytes:
        folder, content = self._engine._description.files.folder, io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name in DESCRIPTION_FILES:
                if name not in (INDEX_FILE, MANIFEST_FILE) and (folder / name).exists():
                    archive.write(folder / name, name)
        return content.getvalue()

    def _options(self, request: Any) -> dict[str, Any]:
        given = request.sampling_params
        _refuse(given, ["min_new_tokens"])
        options = {name: getattr(given, name) for name in _NUMBERS if getattr(given, name)}
        options |= {
            "temperature": given.temperature,
            "top_k": max(given.top_k, 0),
            "max_tokens": given.max_new_tokens or self._engine.max_context,
            "stop": list(given.stop),
            "stop_token_ids": list(given.stop_token_ids),
            "ignore_eos": given.ignore_eos,
            "logit_bias": dict(given.logit_bias),
            "logprobs": max(request.top_logprobs_num, 0) if request.return_logprob else None,
        }
        if request.lora_id:
            names = {adapter.lora_id: adapter.lora_name for adapter in self._adapters()}
            options["adapter"] = names.get(request.lora_id, request.lora_id)
        if (kind := given.WhichOneof("constraint")) == "structural_tag":
            tokenizer = self._engine._prompts.need_tokenizer("structured output")
            options["grammar"] = tags_to_lark(checks.json_value(kind, given.structural_tag), tokenizer)
        elif kind:
            options[kind.removeprefix("ebnf_")] = getattr(given, kind)
        return options


def _refuse(message: Any, names: Iterable[str]) -> None:
    if used := [field.name for field, value in message.ListFields() if field.name in names and str(value)]:
        raise InputError(f"{used[0]} is not supported")


def _logprobs(steps: list[TokenLogprob] | None) -> Any:
    if steps is None:
        return None
    return proto.OutputLogProbs(
        token_ids=[step.token_id for step in steps],
        token_logprobs=[step.logprob for step in steps],
        top_logprobs=[proto.TopLogProbs(token_ids=list(step.top), values=list(step.top.values())) for step in steps],
    )


def _complete(index: int, completion: Completion) -> Any:
    stop: dict[str, Any] = {
        "matched_stop_str" if isinstance(completion.stop, str) else "matched_token_id": completion.stop
    }
    return proto.GenerateComplete(
        index=index,
        output_ids=completion.token_ids,
        output_logprobs=_logprobs(completion.logprobs),
        finish_reason=completion.finish_reason,
        prompt_tokens=completion.prompt_tokens,
        completion_tokens=completion.completion_tokens,
        cached_tokens=completion.cached_tokens,
        reasoning_tokens=completion.reasoning_tokens,
        **stop,
    )
