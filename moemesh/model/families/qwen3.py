"""Qwen3: attention with normalised queries and keys. The MoE models may have dense layers among the sparse."""

from moemesh.kernels.route import RouteRule
from moemesh.model.attention import Attention
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.mlp import FeedForward
from moemesh.model.moe import SparseMoE
from moemesh.model.router import Router
from moemesh.model.weights import Scope


def qwen3(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(head_dim=128, num_key_value_heads=32)
    body = root / "model"
    return _decoder(body, config, [FeedForward(body.in_layers(config.layers) / "mlp", config)])


def qwen3_moe(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(num_key_value_heads=4)
    body = root / "model"
    step = config.integer("decoder_sparse_step", default=1)
    dense_only = config.integers("mlp_only_layers")
    sparse = [layer for layer in config.layers if layer not in dense_only and (layer + 1) % step == 0]
    moe, dense = (scope / "mlp" for scope in body.split_layers(config.layers, sparse))
    rule = RouteRule(config.integer("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob", default=False))
    experts = SparseMoE(moe, config, Router(moe / "gate", config, rule), width=config.integer("moe_intermediate_size"))
    return _decoder(body, config, [FeedForward(dense, config), experts])


def _decoder(body: Scope, config: Config, feed_forwards: list[FeedForward | SparseMoE]) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-6, max_position_embeddings=32768, use_sliding_window=False)
    config.require(use_sliding_window=False, layer_types=["full_attention"] * len(config.layers))
    attention = Attention(body.in_layers(config.layers) / "self_attn", config, qk_norm=True)
    return Decoder(body, config, [attention], feed_forwards)
