"""`/v1/embeddings`."""

import base64
from typing import Any

import numpy as np
from aiohttp import web

from moemesh import checks
from moemesh.engine.requests.prompts import is_batch
from moemesh.engine.views import PoolingOutput
from moemesh.serve.http.encoding import array_of
from moemesh.serve.http.openai.shapes import adapter_of
from moemesh.serve.http.wire import Json, read_body, required, send_json
from moemesh.serve.service import Service

_FIELDS = ("model", "input", "encoding_format", "dimensions", "pooling", "adapter", "lora_path")


async def embed(service: Service, request: web.Request) -> web.StreamResponse:
    body = await read_body(service, request, _FIELDS)
    encoding = checks.choice("encoding_format", body.get("encoding_format", "float"), ("float", "base64"))
    service.core.check_open()
    width = service.core.facts.hidden_size
    width = checks.integer("dimensions", body.get("dimensions", width), 1, width)
    texts = given if is_batch(given := required(body, "input")) else [given]
    readings = await service.embed(texts, body.get("pooling", "mean"), adapter_of(service, body))

    def encode(vector: np.ndarray) -> Any:
        if width < len(vector):
            vector = vector[:width] / (np.linalg.norm(vector[:width]) or 1)
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def item(reading: PoolingOutput) -> Json:
        return {"object": "embedding", "index": reading.index, "embedding": encode(reading.result)}

    tokens = sum(len(reading.tokens) for reading in readings)
    answer = {
        "object": "list",
        "model": body.get("model") or service.name,
        "data": array_of(item, readings, at_once=1),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return await send_json(request, answer)
