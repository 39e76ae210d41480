"""The model families, by the `model_type` of their configs."""

from collections.abc import Callable

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.granitemoe import granitemoe
from moemesh.model.families.qwen3_moe import qwen3_moe
from moemesh.model.weights import Scope, Target

FAMILIES: dict[str, Callable[[Scope, Config], Decoder]] = {
    "granitemoe": granitemoe,
    "qwen3_moe": qwen3_moe,
}


def build_model(config: Config, target: Target) -> Decoder:
    """The model with abstract weights, which take no memory."""
    family = FAMILIES[config.choice("model_type", among=FAMILIES)]
    config.require(quantization_config=None)
    return family(Scope(target), config)
