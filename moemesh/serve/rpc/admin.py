"""The methods of moemesh.proto that watch or change a running engine."""

import json
import math
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import numpy as np

from moemesh import checks
from moemesh.convert.safetensors import DTYPES
from moemesh.errors import InputError, LimitError, brief
from moemesh.serve.proto import moemesh_pb2 as proto
from moemesh.serve.rpc.messages import read_table, write_table
from moemesh.serve.service import Service
from moemesh.sharding.placement import Placement

UPDATE_SIZE = 4  # the most that streamed tensors may take, in models; float64 for bfloat16 would
_ADMIN_METHODS = {
    *("Rebalance", "UpdateWeights", "UpdateTensors", "LoadAdapter", "UnloadAdapter", "Pause", "Resume", "FlushCache"),
    *("StartExpertRecord", "StopExpertRecord", "DumpExpertRecord", "LoadLoRAAdapter", "UnloadLoRAAdapter"),
}


def needs_admin(method: str, request: Any) -> bool:
    """Of any of the services."""
    return method in _ADMIN_METHODS or (method == "GetExpertLoad" and request.reset)


class AdminMethods:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._core = service.core

    async def GetExpertLoad(self, request: proto.ExpertLoadRequest) -> proto.Table:
        return write_table(await self._service.threads.control(partial(self._core.expert_load, reset=request.reset)))

    async def Rebalance(self, request: proto.RebalanceRequest) -> proto.RebalanceResponse:
        target = await self._service.threads.run(_read_target, request)
        max_moves = request.max_moves if request.HasField("max_moves") else None
        result = await self._service.threads.change(partial(self._core.rebalance, target, max_moves=max_moves))
        return proto.RebalanceResponse(**vars(result))

    async def UpdateWeights(self, request: proto.UpdateWeightsRequest) -> proto.WeightVersion:
        return await self._update(request.source)

    async def UpdateTensors(self, parts: AsyncIterator[proto.TensorPart]) -> proto.WeightVersion:
        tensors: dict[str, tuple[str, list[int], bytearray]] = {}
        room = UPDATE_SIZE * self._core.total_weight_bytes()
        async for part in parts:
            if (room := room - part.ByteSize()) < 0:
                raise LimitError(f"the tensors take over {UPDATE_SIZE} times the model's size")
            tensors.setdefault(part.name, (part.dtype, list(part.shape), bytearray()))[2].extend(part.data)
            if part.is_last:
                return await self._update({name: _as_array(name, *tensor) for name, tensor in tensors.items()})
        raise InputError("the stream of tensors ended before a part with is_last; nothing has changed")

    async def LoadAdapter(self, request: proto.AdapterRequest) -> proto.Empty:
        return await self._change(self._core.load_adapter, request.name, request.source)

    async def UnloadAdapter(self, request: proto.AdapterRequest) -> proto.Empty:
        return await self._change(self._core.unload_adapter, request.name)

    async def Pause(self, request: proto.PauseRequest) -> proto.Empty:
        return await self._control(self._core.pause, request.mode or "in_place")

    async def Resume(self, request: proto.Empty) -> proto.Empty:
        return await self._control(self._core.resume)

    async def FlushCache(self, request: proto.Empty) -> proto.Empty:
        return await self._control(self._core.flush_cache)

    async def StartExpertRecord(self, request: proto.Empty) -> proto.Empty:
        return await self._control(self._core.start_expert_record)

    async def StopExpertRecord(self, request: proto.Empty) -> proto.Empty:
        return await self._control(self._core.stop_expert_record)

    async def DumpExpertRecord(self, request: proto.Empty) -> proto.Text:
        return proto.Text(text=json.dumps(await self._service.threads.control(self._core.dump_expert_record)))

    async def _control(self, function: Callable[..., None], *arguments: Any) -> proto.Empty:
        await self._service.threads.control(function, *arguments)
        return proto.Empty()

    async def _change(self, function: Callable[..., None], *arguments: Any) -> proto.Empty:
        await self._service.threads.change(function, *arguments)
        return proto.Empty()

    async def _update(self, source: Any) -> proto.WeightVersion:
        return proto.WeightVersion(weight_version=await self._service.threads.change(self._core.update_weights, source))


def _read_target(request: proto.RebalanceRequest) -> Placement | dict[str, Any] | None:
    if not request.HasField("load_record"):
        return Placement(read_table(request.placement)) if request.HasField("placement") else None
    record = checks.json_value("load_record", request.load_record, shares_interpreter=True)
    if not isinstance(record, dict):
        raise InputError("load_record must be a JSON object")
    return record


def _as_array(name: str, type_name: str, shape: list[int], data: bytearray) -> np.ndarray:
    dtype = DTYPES[checks.choice(f"the dtype of {brief(name)}", type_name, DTYPES)]
    if len(shape) > 8 or not data or math.prod(shape) * dtype.itemsize != len(data):
        raise InputError(f"{brief(name)} has {len(data)} bytes, which do not make {type_name} {brief(shape)}")
    return np.frombuffer(data, dtype).reshape(shape)
