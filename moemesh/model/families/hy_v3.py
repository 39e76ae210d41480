"""Tencent's Hy3: Qwen3's attention, and DeepSeek's experts in one group and under other names."""

from moemesh.kernels.route import RouteRule
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.feed_forwards.router import SELECTION_BIAS, Router
from moemesh.model.heads.appended import appended_head
from moemesh.model.mixers.attention import Attention
from moemesh.model.mixers.qkv import NormedQKV
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 11_158_840.0,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "router_scaling_factor": 2.826,
    "moe_router_dtype": "float32",
    "num_mtp_layers": 1,
}


def hy_v3(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    config.require(qk_norm=True, mlp_bias=False)
    body = root / "model"
    layers = body.in_layers(config.layers)

    attention = Attention(layers / "self_attn", config, NormedQKV)
    feed_forwards = dense_then_sparse(body, config, router=_router, shared_names=("shared_mlp", "shared_experts"))
    return Decoder(body, config, standard_layer([attention], feed_forwards))


def _router(moe_scope: Scope, config: Config) -> Router:
    config.require(moe_router_use_sigmoid=True, moe_router_enable_expert_bias=True, route_norm=True)
    rule = RouteRule(config.integer("num_experts_per_tok"), "sigmoid", scale=config.number("router_scaling_factor"))
    selection_bias = moe_scope.sources("expert_bias") + moe_scope.sources(SELECTION_BIAS)
    return Router(moe_scope / ("router.gate", "gate"), config, rule, selection_bias=selection_bias)


MODEL_TYPES = {"hy_v3": hy_v3}
DRAFT_HEADS = {"hy_v3": appended_head(hy_v3, final_norm="final_layernorm")}
