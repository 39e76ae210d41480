"""Qwen3-MoE: attention with normalised queries and keys, and dense layers among the sparse ones."""

from moemesh.kernels.route import RouteRule
from moemesh.model.attention import Attention
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forward import FeedForward
from moemesh.model.moe import Router, SparseMoE
from moemesh.model.weights import Scope


def qwen3_moe(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(rms_norm_eps=1e-6, max_position_embeddings=32768, num_key_value_heads=4)
    config.require(use_sliding_window=False)
    step, dense_only = config.integer("decoder_sparse_step", default=1), config.integers("mlp_only_layers")
    dense = [layer for layer in config.layers if layer in dense_only or (layer + 1) % step]
    body = root / "model"
    moe = body.in_layers(layer for layer in config.layers if layer not in dense) / "mlp"
    rule = RouteRule(config.integer("num_experts_per_tok"), renormalize=config.flag("norm_topk_prob", default=False))
    return Decoder(
        root,
        config,
        [Attention(body.in_layers(config.layers) / "self_attn", config, qk_norm=True)],
        [
            FeedForward(body.in_layers(dense) / "mlp", config),
            SparseMoE(moe, config, Router(moe, config, rule), width=config.integer("moe_intermediate_size")),
        ],
    )
