"""Mixtral: Llama's attention, with experts in every layer."""

from moemesh.kernels.route import RouteRule
from moemesh.model.attention import Attention
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.experts import NUMBERED
from moemesh.model.moe import SparseMoE
from moemesh.model.router import Router
from moemesh.model.weights import Scope


def mixtral(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=131072, rope_theta=1e6, num_key_value_heads=8
    )
    config = config.overriding(use_sliding_window=True)  # it has no such switch: a window that is set applies
    body = root / "model"
    layers = body.in_layers(config.layers)
    moe = layers / ("block_sparse_moe", "mlp")
    router = Router(moe / "gate", config, RouteRule(config.integer("num_experts_per_tok")))
    experts = SparseMoE(moe, config, router, width=config.integer("intermediate_size"), names=NUMBERED)
    return Decoder(body, config, [Attention(layers / "self_attn", config)], [experts])
