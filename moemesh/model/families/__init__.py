"""The model families, by the `model_type` of their configs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import deepseek_v3, glm4_moe, glm5_next, granitemoe, kimi_linear, llama, mixtral, qwen3
from moemesh.model.quantization import Quantization
from moemesh.model.weights import Scope, Target

FAMILIES: dict[str, Callable[[Scope, Config], Decoder]] = {
    "deepseek_v3": deepseek_v3.deepseek_v3,
    "glm4_moe": glm4_moe.glm4_moe,
    "glm5_next": glm5_next.glm5_next,
    "granitemoe": granitemoe.granitemoe,
    "kimi_k2": deepseek_v3.deepseek_v3,
    "kimi_k25": deepseek_v3.kimi_k25,
    "kimi_k3": kimi_linear.kimi_k3,
    "kimi_linear": kimi_linear.kimi_linear,
    "llama": llama.llama,
    "mixtral": mixtral.mixtral,
    "qwen3": qwen3.qwen3,
    "qwen3_moe": qwen3.qwen3_moe,
}


def build_model(config: Config, target: Target, tensors: Mapping[str, Any] | None = None) -> Decoder:
    """The model with abstract weights, which take no memory.

    A checkpoint's `tensors` settle which weights are quantised. Without them, the config does.
    """
    family = FAMILIES[config.choice("model_type", among=FAMILIES)]
    quantization = Quantization.read(config)
    target = replace(target, quantization=quantization and replace(quantization, tensors=tensors))
    return family(Scope(target), config.text_model())
