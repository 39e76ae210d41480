"""The methods of moemesh.proto."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import moemesh
from moemesh.engine.results import Completion, Delta
from moemesh.engine.views import PoolingOutput
from moemesh.errors import InputError, LimitError
from moemesh.serve.jobs import Job, completions_of
from moemesh.serve.proto import moemesh_pb2 as proto
from moemesh.serve.rpc import messages
from moemesh.serve.rpc.admin import AdminMethods
from moemesh.serve.rpc.option_messages import read_chat_options, read_options
from moemesh.serve.service import GenerateInput
from moemesh.serve.settings import LARGE_MESSAGE_BYTES

type Asking = proto.GenerateRequest | proto.ChatRequest

MAX_TOKENIZED = 2**21  # tokens; the tokenizer needs hundreds of bytes for each


class MoemeshService(AdminMethods):
    async def Generate(self, request: Asking) -> proto.Completions:
        async with self._start(request, is_streamed=False) as job:
            return await self._service.threads.run(_write_completions, await completions_of(job))

    async def GenerateStream(self, request: Asking) -> AsyncIterator[proto.Delta]:
        async with self._start(request, is_streamed=True) as job:
            async for delta in job:
                whole = delta.completion
                if whole is not None and (whole.logprobs or whole.experts is not None):
                    yield await self._service.threads.run(messages.write_delta, delta)
                else:
                    yield messages.write_delta(delta)

    Chat = Generate
    ChatStream = GenerateStream

    async def Embed(self, request: proto.EmbedRequest) -> proto.Embeddings:
        self._service.jobs.check_size(len(request.prompts))
        prompts = await self._service.threads.run(_read_prompts, request)
        readings = await self._service.embed(
            prompts, request.pooling or "mean", request.adapter or None, request.request_id
        )
        return await self._service.threads.run(_write_embeddings, readings)

    async def Tokenize(self, request: proto.TokenizeRequest) -> proto.Tokens:
        adds = request.add_special_tokens or not request.HasField("add_special_tokens")
        encode = partial(self._tokenizer().encode, markers=request.markers, add_special_tokens=adds)
        try:
            token_ids = await self._service.threads.run(partial(encode, request.text, token_limit=MAX_TOKENIZED))
        except InputError as error:
            if str(error).startswith("the prompt is too long"):
                raise LimitError(f"a text may have {MAX_TOKENIZED} tokens at most; send it in parts") from None
            raise
        return proto.Tokens(token_ids=token_ids)

    async def Detokenize(self, request: proto.Tokens) -> proto.Text:
        return proto.Text(text=await self._service.threads.run(self._tokenizer().decode, request.token_ids))

    async def Abort(self, request: proto.AbortRequest) -> proto.AbortResponse:
        return proto.AbortResponse(found=self._service.abort(request.request_id))

    async def GetModelInfo(self, request: proto.Empty) -> proto.ModelInfo:
        core = self._core
        core.check_open()
        facts = core.facts
        tokenizer = core.prompts.tokenizer
        return proto.ModelInfo(
            name=self._service.name,
            model_type=facts.model_type,
            max_context=facts.max_context,
            vocab_size=facts.vocab_size,
            hidden_size=facts.hidden_size,
            eos_token_ids=sorted(facts.eos_token_ids),
            tool_format=tokenizer.tool_format if tokenizer else "",
            devices=facts.devices,
            tp=facts.tp,
            moemesh_version=moemesh.__version__,
            weight_version=core.weight_version,
            adapters=core.adapters,
        )

    def _tokenizer(self) -> Any:
        return self._core.prompts.need_tokenizer("this call")

    @asynccontextmanager
    async def _start(self, request: Asking, *, is_streamed: bool) -> AsyncIterator[Job[Delta]]:
        is_chat = isinstance(request, proto.ChatRequest)
        given = request.conversations if isinstance(request, proto.ChatRequest) else request.prompts
        self._service.jobs.check_size(len(given))
        if request.ByteSize() > LARGE_MESSAGE_BYTES:
            inputs, options = await self._service.threads.run(_read_request, request)
        else:
            inputs, options = _read_request(request)
        asked = GenerateInput(inputs, options, is_chat=is_chat, is_streamed=is_streamed, request_id=request.request_id)
        async with self._service.generate(asked) as job:
            yield job


def _read_request(request: Asking) -> tuple[list[Any], dict[str, Any]]:
    """Its prompts or conversations, and its options."""
    if isinstance(request, proto.GenerateRequest):
        options = read_options(request.options)
        return _read_prompts(request), options
    options = read_chat_options(request)
    return [messages.read_conversation(one) for one in request.conversations], options


def _read_prompts(request: proto.GenerateRequest | proto.EmbedRequest) -> list[str | list[int]]:
    return [messages.read_prompt(prompt) for prompt in request.prompts]


def _write_completions(completions: list[Completion]) -> proto.Completions:
    return proto.Completions(completions=map(messages.write_completion, completions))


def _write_embeddings(readings: Sequence[PoolingOutput]) -> proto.Embeddings:
    embeddings = (proto.Embedding(values=one.result.tolist(), prompt_tokens=len(one.tokens)) for one in readings)
    return proto.Embeddings(embeddings=embeddings)
