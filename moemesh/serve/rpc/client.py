"""The Python client of moemesh.proto. It starts no JAX."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass

from moemesh import checks
from moemesh.convert.safetensors import DTYPES
from moemesh.engine.requests.prompts import Messages, Prompt, as_list, is_batch, is_conversation
from moemesh.engine.results import Delta, Rebalance
from moemesh.errors import InputError, MoemeshError, brief
from moemesh.files import read_json_object, write_json
from moemesh.serve.proto import moemesh_pb2 as proto
from moemesh.serve.rpc import messages as wire
from moemesh.text.answer import choose_tools
from moemesh.text.tools.declarations import read_tools
from moemesh.text.values import check_text, map_strings

PART_BYTES = 2**22
_SERVICE = proto.DESCRIPTOR.services_by_name["Moemesh"]


class RpcError(MoemeshError):
    """A call that failed. `code` is the name of its gRPC status, such as "DEADLINE_EXCEEDED"."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


class _RefusedInput(RpcError, InputError):
    """So that code written for an engine catches it too."""


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    model_type: str
    max_context: int
    vocab_size: int
    hidden_size: int
    eos_token_ids: list[int]
    tool_format: str
    devices: int
    tp: int
    moemesh_version: str
    weight_version: int
    adapters: list[str]


class Client:
    """A served engine, with the methods, options and results of `Engine`. Threads can share it.

    Calls that run the model also take `timeout`, in seconds, and a `request_id` for `abort`.

    Args:
        tls: True to trust the usual authorities, or the path of a PEM certificate to trust.
    """

    def __init__(
        self, address: str = "127.0.0.1:50051", *, api_key: str | None = None, tls: bool | str | os.PathLike = False
    ) -> None:
        options = [("grpc.max_receive_message_length", -1)]
        if tls:
            credentials = grpc.ssl_channel_credentials(None if tls is True else _read_certificate(tls))
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._address = address
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []

    def generate(self, prompts: Prompt | Sequence[Prompt], *, timeout: float | None = None, **options: Any) -> Any:
        is_many = is_batch(prompts := as_list(prompts))
        return self._complete(
            "Generate", _generate_request(prompts if is_many else [prompts], **options), is_many, timeout
        )

    def chat(self, messages: Messages | Sequence[Messages], *, timeout: float | None = None, **options: Any) -> Any:
        is_many = is_batch(messages := as_list(messages)) and not isinstance(messages[0], str)
        return self._complete("Chat", _chat_request(messages if is_many else [messages], **options), is_many, timeout)

    def stream(
        self, prompt_or_messages: Prompt | Messages, *, timeout: float | None = None, **options: Any
    ) -> Iterator[Delta]:
        """Closing or dropping the iterator cancels the request."""
        if is_conversation(given := as_list(prompt_or_messages)):
            return self._deltas("ChatStream", _chat_request([given], **options), timeout)
        return self._deltas("GenerateStream", _generate_request([given], **options), timeout)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        pooling: str = "mean",
        adapter: str | None = None,
        timeout: float | None = None,
        request_id: str = "",
    ) -> np.ndarray:
        is_many = is_batch(texts := as_list(texts))
        prompts = map(wire.write_prompt, texts if is_many else [texts])
        response = self._call(
            "Embed",
            proto.EmbedRequest(prompts=prompts, pooling=pooling, adapter=adapter, request_id=request_id),
            timeout,
        )
        vectors = np.array([embedding.values for embedding in response.embeddings], np.float32)
        return vectors if is_many else vectors[0]

    def tokenize(self, text: str, *, markers: bool = False, add_special_tokens: bool = True) -> list[int]:
        request = proto.TokenizeRequest(
            text=check_text("the text", text), markers=markers, add_special_tokens=add_special_tokens
        )
        return list(self._call("Tokenize", request).token_ids)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return self._call("Detokenize", wire.write_prompt(list(token_ids)).tokens).text

    def abort(self, request_id: str) -> bool:
        """Ends a request with what it has so far. False if there is no such request."""
        return self._call("Abort", proto.AbortRequest(request_id=request_id)).found

    def model_info(self) -> ModelInfo:
        info = self._call("GetModelInfo", proto.Empty())
        values = {field.name: getattr(info, field.name) for field in fields(ModelInfo)}
        return ModelInfo(**{k: v if isinstance(v, str | int) else list(v) for k, v in values.items()})  # type: ignore[arg-type]

    def expert_load(self, *, reset: bool = False) -> np.ndarray:
        return wire.read_table(self._call("GetExpertLoad", proto.ExpertLoadRequest(reset=reset)))

    def start_expert_record(self) -> None:
        self._call("StartExpertRecord", proto.Empty())

    def stop_expert_record(self) -> None:
        self._call("StopExpertRecord", proto.Empty())

    def dump_expert_record(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """`path` is on this machine."""
        record = json.loads(self._call("DumpExpertRecord", proto.Empty()).text)
        if path is not None:
            write_json(path, record)
        return record

    def rebalance(self, placement: Any = None, *, max_moves: int | None = None) -> Rebalance:
        """`placement` is a `Placement`, a load record, or a file of either on this machine."""
        request = proto.RebalanceRequest(max_moves=max_moves and checks.integer("max_moves", max_moves, 0))
        if isinstance(placement, str | os.PathLike):
            placement = read_json_object(Path(placement).expanduser())
        if hasattr(placement, "physical_to_logical"):
            request.placement.CopyFrom(wire.write_table(placement.physical_to_logical))
        elif placement is not None:
            request.load_record = json.dumps(map_strings(placement, str))
        response = self._call("Rebalance", request)
        return Rebalance(**{field.name: getattr(response, field.name) for field in fields(Rebalance)})

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> int:
        """From a checkpoint that the server can read, or from arrays, which are sent to it."""
        if isinstance(source, Mapping):
            return self._call("UpdateTensors", _tensor_parts(source)).weight_version
        return self._call("UpdateWeights", proto.UpdateWeightsRequest(source=os.fspath(source))).weight_version

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        self._call("LoadAdapter", proto.AdapterRequest(name=name, source=os.fspath(source)))

    def unload_adapter(self, name: str) -> None:
        self._call("UnloadAdapter", proto.AdapterRequest(name=name))

    def pause(self, mode: str = "in_place") -> None:
        self._call("Pause", proto.PauseRequest(mode=mode))

    def resume(self) -> None:
        self._call("Resume", proto.Empty())

    def flush_cache(self) -> None:
        self._call("FlushCache", proto.Empty())

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self._address!r})"

    def _complete(self, method: str, request: Any, is_many: bool, timeout: float | None) -> Any:
        whole = list(map(wire.read_completion, self._call(method, request, timeout).completions))
        n = request.options.n
        results = whole if n <= 1 else [whole[i : i + n] for i in range(0, len(whole), n)]
        return results if is_many else results[0]

    def _deltas(self, method: str, request: Any, timeout: float | None) -> Iterator[Delta]:
        with self._calling(method, request, timeout) as call:
            yield from map(wire.read_delta, call)

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        with self._calling(method, request, timeout) as call:
            return call.result()

    @contextmanager
    def _calling(self, name: str, request: Any, timeout: float | None) -> Iterator[Any]:
        """However the block ends, by Ctrl-C too, the server stops working on the call."""
        method = _SERVICE.methods_by_name[name]
        codecs = GetMessageClass(method.input_type).SerializeToString, GetMessageClass(method.output_type).FromString
        start = getattr(self._channel, wire.kind_of(method))(f"/{_SERVICE.full_name}/{name}", *codecs)
        call = (start if method.server_streaming else start.future)(request, timeout=timeout, metadata=self._metadata)
        try:
            yield call
        except grpc.RpcError:
            kind = _RefusedInput if call.code() == grpc.StatusCode.INVALID_ARGUMENT else RpcError
            raise kind(call.details(), call.code().name) from None
        finally:
            call.cancel()


def _generate_request(prompts: Iterable[Any], request_id: str = "", **options: Any) -> proto.GenerateRequest:
    return proto.GenerateRequest(
        prompts=map(wire.write_prompt, prompts), options=wire.write_options(options), request_id=request_id
    )


def _chat_request(
    conversations: Iterable[Any],
    request_id: str = "",
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool | None = None,
    reasoning_effort: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> proto.ChatRequest:
    choice, allowed = choose_tools(read_tools(tools), tool_choice)
    return proto.ChatRequest(
        conversations=map(wire.write_conversation, conversations),
        options=wire.write_options(options),
        request_id=request_id,
        tools=[json.dumps(map_strings(tool, str)) for tool in tools or ()],
        tool_choice=None if choice == "named" else choice,
        named_tool=next(iter(allowed)) if choice == "named" else None,
        parallel_tool_calls=parallel_tool_calls and checks.flag("parallel_tool_calls", parallel_tool_calls),
        reasoning_effort=reasoning_effort and check_text("reasoning_effort", reasoning_effort),
        template_options=json.dumps(map_strings(template_options, str)) if template_options else None,
    )


def _tensor_parts(arrays: Mapping[str, Any]) -> Iterator[proto.TensorPart]:
    """Checks at once what it can: gRPC would hide an error that came while it was sending."""
    spellings = {dtype: name for name, dtype in DTYPES.items()}
    for name, array in arrays.items():
        if not isinstance(name, str) or getattr(array, "dtype", None) not in spellings:
            raise InputError(f"each new weight needs a name and a NumPy or JAX array; got {brief((name, array))}")

    def parts() -> Iterator[proto.TensorPart]:
        for number, (name, array) in enumerate(arrays.items(), 1):
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, len(data) or 1, PART_BYTES):
                is_last = number == len(arrays) and start + PART_BYTES >= len(data)
                own = data[start : start + PART_BYTES].tobytes()
                yield proto.TensorPart(
                    name=name, dtype=spellings[array.dtype], shape=array.shape, data=own, is_last=is_last
                )

    return parts()


def _read_certificate(path: str | os.PathLike) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the certificate {path}: {error.strerror}") from None
