"""`/v1/embeddings`."""

import base64
from typing import Any

import numpy as np
from aiohttp import web

from moemesh import checks
from moemesh.engine.prompts import is_batch
from moemesh.serve.http.shapes import adapter_of
from moemesh.serve.http.wire import json_response, read_body, required
from moemesh.serve.service import Service


async def embed(service: Service, request: web.Request) -> web.Response:
    body = await read_body(
        request, ("model", "input", "encoding_format", "dimensions", "pooling", "adapter", "lora_path")
    )
    encoding = checks.choice("encoding_format", body.get("encoding_format", "float"), ("float", "base64"))
    width = service.engine.model.hidden_size
    width = checks.integer("dimensions", body.get("dimensions", width), 1, width)
    texts = given if is_batch(given := required(body, "input")) else [given]
    readings = await service.read(texts, body.get("pooling", "mean"), adapter_of(service, body))

    def encode(vector: np.ndarray) -> Any:
        if width < len(vector):
            vector = vector[:width] / (np.linalg.norm(vector[:width]) or 1)
        return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def answer() -> web.Response:
        data = [{"object": "embedding", "index": r.index, "embedding": encode(r.result)} for r in readings]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(reading.prompt_length for reading in readings))
        return json_response(
            {"object": "list", "model": body.get("model") or service.name, "data": data, "usage": usage}
        )

    return await service.run(answer)
