"""Qwen3-Next and Qwen3.5: Gated DeltaNet, with gated attention in every fourth layer. Norms are zero-centred.

Qwen3.6 and Qwen3.8 have Qwen3.5's `model_type`s.
"""

from collections.abc import Callable
from functools import partial

from moemesh.model.blocks import FeedForward
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.qwen3 import qwen_feed_forwards
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.attention import FULL, Attention
from moemesh.model.mixers.gated_delta_net import GatedDeltaNet, InterleavedProjections, Projections, SeparateProjections
from moemesh.model.mixers.qkv import GatedQKV
from moemesh.model.sublayers import Sublayer, standard_layer
from moemesh.model.weights import Scope

type LayerBuilder = Callable[[Scope, Config], list[Sublayer]]  # takes the body

LINEAR = "linear_attention"
DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "shared_expert_intermediate_size": 512,
}


def qwen3_next(root: Scope, config: Config) -> Decoder:
    return _decoder(root / "model", config, _next_layer)


def qwen3_5_moe(root: Scope, config: Config) -> Decoder:
    return _decoder(_qwen3_5_body(root, config), config, _sparse_layer)


def qwen3_5(root: Scope, config: Config) -> Decoder:
    return _decoder(_qwen3_5_body(root, config), config, _dense_layer)


def _decoder(body: Scope, config: Config, layer: LayerBuilder) -> Decoder:
    sublayers = layer(body, config)
    return Decoder(body, config.with_defaults(**DEFAULTS), sublayers, zero_centered=True, skipped=["mtp.*"])


def _draft_head(layer: LayerBuilder, root: Scope, config: Config) -> DraftHead:
    """One layer of full attention."""
    if config.fields.get("mtp_num_hidden_layers") != 0:  # which leaves it to the tensors
        config.require(mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    config = config.overriding(num_hidden_layers=1, layer_types=[FULL], mlp_only_layers=[], decoder_sparse_step=1)
    scope = root / "mtp"
    sublayers = layer(scope, config)

    config = config.with_defaults(**DEFAULTS)
    joint = Concatenation(scope, config, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"), zero_centered=True)
    layers = head_layers(scope, config, sublayers, zero_centered=True)
    return DraftHead(scope, config, joint, layers, final_norm="norm", zero_centered=True)


def _next_layer(body: Scope, config: Config) -> list[Sublayer]:
    config = config.with_defaults(norm_topk_prob=True, **DEFAULTS)
    return _layer(body, config, InterleavedProjections, qwen_feed_forwards(body, config, has_shared_expert=True))


def _sparse_layer(body: Scope, config: Config) -> list[Sublayer]:
    config = config.with_defaults(**DEFAULTS)
    config.require(norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1)  # transformers has no other form
    feed_forwards = qwen_feed_forwards(body, config.overriding(norm_topk_prob=True), has_shared_expert=True)
    return _layer(body, config, SeparateProjections, feed_forwards)


def _dense_layer(body: Scope, config: Config) -> list[Sublayer]:
    config = config.with_defaults(num_key_value_heads=4).with_defaults(**DEFAULTS)
    return _layer(body, config, SeparateProjections, [MLP(body.in_layers(config.layers) / "mlp", config)])


def _qwen3_5_body(root: Scope, config: Config) -> Scope:
    """transformers reads a multimodal checkpoint as a text model too, and PEFT then uses a text model's names."""
    if config.has("text_config"):
        return root / ("model.language_model", "model")
    return root / ("model", "model.language_model")


def _layer(
    body: Scope, config: Config, projections: type[Projections], feed_forwards: list[FeedForward]
) -> list[Sublayer]:
    config.require(attn_output_gate=True, use_sliding_window=False)
    recurrent_layers, full_layers = body.split_layers(config.layers, _recurrent_layers(config))
    delta_net = GatedDeltaNet(recurrent_layers / "linear_attn", config, projections)
    attention = Attention(full_layers / "self_attn", config, GatedQKV, rope="partial")
    return standard_layer([delta_net, attention], feed_forwards)


def _recurrent_layers(config: Config) -> list[int]:
    if config.has("layer_types"):
        kinds = config.per_layer("layer_types", among=[LINEAR, FULL])
        return [layer for layer in config.layers if kinds[layer] == LINEAR]
    interval = config.integer("full_attention_interval", default=4)
    return [layer for layer in config.layers if (layer + 1) % interval]


MODEL_TYPES = {
    "qwen3_next": qwen3_next,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_text": qwen3_5,
}
DRAFT_HEADS = {
    "qwen3_next": partial(_draft_head, _next_layer),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], partial(_draft_head, _sparse_layer)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], partial(_draft_head, _dense_layer)),
}
