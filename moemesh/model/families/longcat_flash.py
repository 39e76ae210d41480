"""LongCat-Flash: each layer has two latent attentions and two MLPs, and an MoE that runs beside the last three of them.

Some of the experts are identities, which cost nothing, so some tokens get more arithmetic than others.
"""

import math

from moemesh.kernels.route import RouteRule
from moemesh.model.config import MAX_LAYERS, Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.feed_forwards.moe import SparseMoE
from moemesh.model.feed_forwards.router import MAX_EXPERTS, SELECTION_BIAS, Router
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.latent_attention import LatentAttention
from moemesh.model.sublayers import Sublayer, standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 131072,
    "rope_theta": 1e7,
    "q_lora_rank": 1536,
    "moe_topk": 12,
    "zero_expert_num": 256,
    "routed_scaling_factor": 6.0,
    "moe_router_dtype": "float32",
}


def longcat_flash(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    config.require(
        ngram_vocab_size_ratio=0,
        oe_vocab_size_ratio=0,
        index_topk=None,
        attention_method="MLA",
        mla_scale_q_lora=True,
        mla_scale_kv_lora=True,
        head_dim=config.integer("qk_rope_head_dim"),  # transformers rotates so many channels
        rope_interleave=True,
        zero_expert_type="identity",
        router_bias=False,
        norm_topk_prob=False,
    )
    # transformers counts each attention as one of `num_hidden_layers`.
    config = config.overriding(num_hidden_layers=config.integer("num_layers", high=MAX_LAYERS))
    body = root / "model"
    layers = body.in_layers(config.layers)

    mlp_width = config.integer("ffn_hidden_size")
    moe = _moe(layers / "mlp", config)
    sublayers = [
        Sublayer("input_layernorm.0", [_attention(layers / "self_attn.0", config)]),
        Sublayer("post_attention_layernorm.0", [MLP(layers / "mlps.0", config, mlp_width)], shortcut=moe),
        Sublayer("input_layernorm.1", [_attention(layers / "self_attn.1", config)]),
        Sublayer("post_attention_layernorm.1", [MLP(layers / "mlps.1", config, mlp_width)]),
    ]
    return Decoder(body, config, sublayers, skipped=["model.mtp.*"])


def draft_head(root: Scope, config: Config) -> DraftHead:
    """It has an embedding of its own, and a layer with one attention and one MLP."""
    config = config.with_defaults(**DEFAULTS).overriding(num_hidden_layers=1)
    scope = root / "model.mtp"
    layer = scope.in_layers(config.layers)
    mlp = MLP(layer / "transformer_layer.mlp", config, config.integer("ffn_hidden_size"))
    layers = head_layers(scope, config, standard_layer([_attention(layer / "self_attn", config)], [mlp]))
    joint = Concatenation(layer, config, ("enorm.m", "hnorm.m", "eh_proj"))
    return DraftHead(scope, config, joint, layers, final_norm="norm", embedding="embed_tokens")


def _attention(scope: Scope, config: Config) -> LatentAttention:
    hidden = config.integer("hidden_size")
    query_scale = math.sqrt(hidden / config.integer("q_lora_rank"))
    latent_scale = math.sqrt(hidden / config.integer("kv_lora_rank"))
    return LatentAttention(scope, config, rotary=True, query_scale=query_scale, latent_scale=latent_scale)


def _moe(scope: Scope, config: Config) -> SparseMoE:
    rule = RouteRule(
        config.integer("num_experts_per_tok", "moe_topk"),
        renormalize=False,
        scale=config.number("routed_scaling_factor"),
        identities=config.integer("zero_expert_num", default=0, low=0, high=MAX_EXPERTS),
    )
    selection_bias = (scope / "router").sources(SELECTION_BIAS)
    router = Router(scope / "router.classifier", config, rule, selection_bias=selection_bias)
    return SparseMoE(scope, config, router, intermediate_size=config.integer("expert_ffn_hidden_size"))


MODEL_TYPES = {"longcat_flash": longcat_flash}
DRAFT_HEADS = {"longcat_flash": draft_head}
