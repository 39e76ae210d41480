"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token id."""

from dataclasses import replace

import jax.numpy as jnp

from moemesh.kernels.route import RouteRule
from moemesh.model.blocks import AnyMixer
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forwards.experts import NUMBERED
from moemesh.model.feed_forwards.mlp import MLP, NUMBERED_MLP
from moemesh.model.feed_forwards.moe import SparseMoE
from moemesh.model.feed_forwards.router import HashRouter
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import StreamSum
from moemesh.model.mixers.compressed_attention import CompressedAttention
from moemesh.model.mixers.compressed_history import IndexedHistory, WholeHistory
from moemesh.model.rope import Rope, with_rope_of
from moemesh.model.streams.hyper_connections import HyperConnections
from moemesh.model.sublayers import Sublayer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2**20,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
SLIDING = "sliding_attention"
INDEXED = "compressed_sparse_attention"
WHOLE = "heavily_compressed_attention"
TYPE_OF_RATIO = {0: SLIDING, 4: INDEXED, 128: WHOLE}
# In the checkpoint that sees images, every router has a bias for them, and hash layers have an unused one for text.
VISION = ("vision.*", "aligner.*", "image_*", "*.gate.bias_vl", "*.gate.bias")


def deepseek_v4(root: Scope, config: Config) -> Decoder:
    """Of each name's spellings, the first is the published one. The others are those of transformers."""
    config = config.with_defaults(**DEFAULTS)
    body = root / ("", "model")
    sublayers = _layer(body, config)
    streams = HyperConnections(body, config, final_stem=("hc_head", "hc_head.hc"), published=jnp.float32)
    return Decoder(
        body,
        config,
        sublayers,
        residual=streams,
        embedding=("embed", "embed_tokens"),
        head=("head", "lm_head"),
        skipped=("mtp.*", "model.mtp.*", *VISION),
    )


def draft_head(root: Scope, config: Config) -> DraftHead:
    """Its layer has a window and no history, and the streams have a final read of their own."""
    config = config.with_defaults(**DEFAULTS)
    config = config.overriding(num_hidden_layers=1, layer_types=[SLIDING], mlp_layer_types=["moe"])
    body = replace(root, layer_names=("0",)) / ("mtp", "model.mtp")
    scope = body / "0"
    streams = HyperConnections(body, config, final_stem="0.hc_head", published=jnp.float32)
    layers = head_layers(body, config, _layer(body, config), streams)
    joint = StreamSum(scope, config, streams.streams)
    return DraftHead(scope, config, joint, layers, final_norm="norm", skipped=("emb*", "head.*", "*.gate.bias_vl"))


def _layer(body: Scope, config: Config) -> list[Sublayer]:
    return [Sublayer("attn_norm", _attention(body, config)), Sublayer("ffn_norm", [_moe(body, config)])]


def _attention(body: Scope, config: Config) -> list[AnyMixer]:
    kinds = _layer_types(config)
    sliding, indexed, whole = (
        body.in_layers(layer for layer in config.layers if kinds[layer] == kind) / ("attn", "self_attn")
        for kind in (SLIDING, INDEXED, WHOLE)
    )
    rates = config.section("compress_rates")
    short_ratio = config.integer("compress_rate_csa", default=rates.integer(INDEXED, default=4))
    long_ratio = config.integer("compress_rate_hca", default=rates.integer(WHOLE, default=128))
    rope = _rope(config, "compress")
    return [
        CompressedAttention(sliding, config, _rope(config, "main")),
        CompressedAttention(indexed, config, rope, IndexedHistory(indexed, config, rope, short_ratio)),
        CompressedAttention(whole, config, rope, WholeHistory(whole, config, rope, long_ratio)),
    ]


def _layer_types(config: Config) -> list[str]:
    if config.has("layer_types"):
        return config.per_layer("layer_types", among=TYPE_OF_RATIO.values())
    if not config.has("compress_ratios"):
        return [INDEXED if layer > 1 and layer % 2 else WHOLE for layer in config.layers]

    ratios = config.integers("compress_ratios")  # those of the draft layers follow the model's own
    if len(ratios) < len(config.layers) or not set(ratios) <= TYPE_OF_RATIO.keys():
        raise config.error(f"compress_ratios must have 0, 4 or 128 for each of {len(config.layers)} layers")
    return [TYPE_OF_RATIO[ratio] for ratio in ratios]


def _rope(config: Config, use: str) -> Rope:
    """The rotation of the "main" layers, which have no history, or of those that "compress"."""
    head_dim = config.integer("head_dim")
    stated = config.section("rope_scaling" if config.fields.get("rope_scaling") else "rope_parameters")
    if not stated.has(use):
        # Only the layers that compress are scaled, and YaRN leaves their amplitude at 1.
        settings = {"rope_theta": config.number("rope_theta", default=10_000.0)}
        if use == "compress":
            theta = config.number("compress_rope_theta", default=160_000.0)
            settings = {"attention_factor": 1.0, **stated.fields, "rope_theta": theta}
        rotated = config.number("qk_rope_head_dim", default=head_dim / 8)
        settings["partial_rotary_factor"] = config.positive("partial_rotary_factor", default=rotated / head_dim)
        config = config.overriding(rope_parameters=settings, rope_scaling=None)
    rope = Rope.read(with_rope_of(config, use), head_dim, interleaved=True, is_partial=True)
    return replace(rope, trailing=True)


def _moe(body: Scope, config: Config) -> SparseMoE:
    config.require(n_shared_experts=1, norm_topk_prob=True, topk_method="noaux_tc", mlp_bias=False)
    scope = body.in_layers(config.layers) / ("ffn", "mlp")
    width = config.integer("moe_intermediate_size")
    is_sigmoid = config.choice("scoring_func", among=["sqrtsoftplus", "sigmoid"], default="sqrtsoftplus") == "sigmoid"
    rule = RouteRule(
        config.integer("num_experts_per_tok"),
        "sigmoid" if is_sigmoid else "sqrtsoftplus",
        scale=config.number("routed_scaling_factor"),
    )
    gate = scope / "gate"
    bias = gate.sources("bias") + gate.sources("e_score_correction_bias")
    router = HashRouter(gate, config, rule, hash_layers=_hash_layers(config), selection_bias=bias)
    shared = MLP(scope / "shared_experts", config, width, names=NUMBERED_MLP)
    return SparseMoE(scope, config, router, intermediate_size=width, names=NUMBERED, shared=shared)


def _hash_layers(config: Config) -> int:
    """How many of the first layers route by token id."""
    if not config.has("mlp_layer_types"):
        return min(config.integer("num_hash_layers", default=3, low=0), len(config.layers))
    kinds = config.per_layer("mlp_layer_types", among=["hash_moe", "moe"])
    count = kinds.count("hash_moe")
    if "moe" in kinds[:count]:
        raise config.error("mlp_layer_types with a hash_moe layer after a moe layer is not supported")
    return count


MODEL_TYPES = {"deepseek_v4": deepseek_v4}
DRAFT_HEADS = {"deepseek_v4": draft_head}
