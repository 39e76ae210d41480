"""GLM-4.5 and its kin: DeepSeek's experts, with grouped-query attention that rotates half of each head."""

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.heads.appended import appended_head
from moemesh.model.mixers.attention import Attention
from moemesh.model.mixers.qkv import NormedQKV, PlainQKV
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.0,
    "n_shared_experts": 1,
    "num_mtp_layers": 1,
}


def glm4_moe(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    body = root / "model"
    layers = body.in_layers(config.layers)

    qkv = NormedQKV if config.flag("use_qk_norm", default=False) else PlainQKV
    attention = Attention(layers / "self_attn", config, qkv, rope="partial", output_bias=False)
    feed_forwards = dense_then_sparse(body, config)
    return Decoder(body, config, standard_layer([attention], feed_forwards))


MODEL_TYPES = {"glm4_moe": glm4_moe}
DRAFT_HEADS = {"glm4_moe": appended_head(glm4_moe)}
