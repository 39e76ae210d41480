"""The methods of moemesh.proto."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import moemesh
from moemesh import checks
from moemesh.serve.proto import moemesh_pb2 as proto
from moemesh.serve.rpc import messages
from moemesh.serve.rpc.admin import AdminMethods

type Asking = proto.GenerateRequest | proto.ChatRequest


class OwnService(AdminMethods):
    async def Generate(self, request: Asking) -> proto.Completions:
        async with self._start(request, is_streamed=False) as job:
            return proto.Completions(completions=map(messages.write_completion, await job.completions()))

    async def GenerateStream(self, request: Asking) -> AsyncIterator[proto.Delta]:
        async with self._start(request, is_streamed=True) as job:
            async for delta in job:
                yield messages.write_delta(delta)

    Chat, ChatStream = Generate, GenerateStream

    async def Embed(self, request: proto.EmbedRequest) -> proto.Embeddings:
        prompts = [messages.read_prompt(prompt) for prompt in request.prompts]
        readings = await self._service.read(
            prompts, request.pooling or "mean", request.adapter or None, request.request_id
        )
        embeddings = (proto.Embedding(values=r.result.tolist(), prompt_tokens=r.prompt_length) for r in readings)
        return proto.Embeddings(embeddings=embeddings)

    async def Tokenize(self, request: proto.TokenizeRequest) -> proto.Tokens:
        adds = request.add_special_tokens or not request.HasField("add_special_tokens")
        encode = partial(self._tokenizer().encode, markers=request.markers, add_special_tokens=adds)
        return proto.Tokens(token_ids=await self._service.run(encode, request.text))

    async def Detokenize(self, request: proto.Tokens) -> proto.Text:
        return proto.Text(text=await self._service.run(self._tokenizer().decode, request.token_ids))

    async def Abort(self, request: proto.AbortRequest) -> proto.AbortResponse:
        return proto.AbortResponse(found=self._service.abort(request.request_id))

    async def GetModelInfo(self, request: proto.Empty) -> proto.ModelInfo:
        engine, model = self._engine, self._engine.model
        return proto.ModelInfo(
            name=self._service.name,
            model_type=engine._description.model_type,
            max_context=engine.max_context,
            vocab_size=model.vocab_size,
            hidden_size=model.hidden_size,
            eos_token_ids=sorted(engine._intake.eos_token_ids),
            tool_format=engine.tokenizer.tool_format if engine.tokenizer else "",
            devices=model.target.mesh.devices,
            tp=model.target.mesh.tp,
            moemesh_version=moemesh.__version__,
            weight_version=engine._worker.weights.version,
            adapters=engine.adapters,
        )

    def _tokenizer(self) -> Any:
        return self._engine._prompts.need_tokenizer("this call")

    def _start(self, request: Asking, *, is_streamed: bool) -> Any:
        start = partial(self._service.generate, is_streamed=is_streamed, request_id=request.request_id)
        options = messages.read_options(request.options)
        if isinstance(request, proto.GenerateRequest):
            return start([messages.read_prompt(prompt) for prompt in request.prompts], options)
        given = {field.name: value for field, value in request.ListFields()}
        options |= {name: given.get(name) for name in ("tool_choice", "parallel_tool_calls", "reasoning_effort")}
        options["tools"] = [checks.json_value("a tool", tool) for tool in request.tools]
        if request.named_tool:
            options["tool_choice"] = {"name": request.named_tool}
        if request.template_options:
            options["template_options"] = checks.json_value("template_options", request.template_options)
        return start([messages.read_conversation(one) for one in request.conversations], options, is_chat=True)
