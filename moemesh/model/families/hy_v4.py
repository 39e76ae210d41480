"""Hy4: GLM-5's sparse attention with a gate and sinks, on several residual streams that are never mixed."""

from dataclasses import replace

import jax.numpy as jnp

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.families.deepseek_v32 import check_sparse_layers
from moemesh.model.feed_forwards.activations import swiglu
from moemesh.model.heads.appended import one_sparse_layer
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.indexer import TokenIndexer, with_own_indexer
from moemesh.model.mixers.sparse_attention import SparseAttention
from moemesh.model.streams.hyper_connections import HyperConnections
from moemesh.model.sublayers import Sublayer, standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.827,
    "n_shared_experts": 1,
    "swiglu_limit": 10.0,
    "index_topk": 2048,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk_freq": 4,  # so layers 0, 1, 5, 9 and so on have an indexer
}
# As published, and as transformers holds them.
GATE = ("linear_gate", "gate_proj")
SINKS = ("learnable_sink_param", "sinks")


def hy_v4(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    body = root / "model"
    layer = _layer(body, config)
    stems = ("hc_attn_layer.hc_pre.hc", "hc_mlp_layer.hc_pre.hc")
    streams = HyperConnections(
        body, config, stems=stems, final_stem="hc_head.hc_head", mixes=False, published=jnp.float32
    )
    return Decoder(body, config, layer, residual=streams, skipped=["model.mtp_layers.*"])


def draft_head(root: Scope, config: Config) -> DraftHead:
    """Its layer has one plain stream."""
    config = one_sparse_layer(config.with_defaults(**DEFAULTS))
    body = replace(root, layer_names=("mtp_layers.0",)) / "model"
    scope = body / body.layer_names
    layers = head_layers(body, config, _layer(body, config))
    return DraftHead(scope, config, Concatenation(scope, config), layers, final_norm="final_layernorm")


def _layer(body: Scope, config: Config) -> list[Sublayer]:
    config = config.overriding(num_key_value_heads=None)  # published, but means nothing
    check_sparse_layers(config)
    config.require(use_mla=True, use_dsa=True, gated_mla=True, gating_type="elementwise")
    config.require(learnable_sink=True, enable_ihc=True)

    scope = body.in_layers(config.layers) / "self_attn"
    indexer_scope = with_own_indexer(scope, config) / "indexer"
    epsilon = config.positive("rms_norm_eps")
    indexer = TokenIndexer(indexer_scope, config, interleaved=True, trailing=True, epsilon=epsilon)
    attention = SparseAttention(scope, config, indexer, rotary=True, gate=GATE, sinks=SINKS)

    feed_forwards = dense_then_sparse(body, config, dense_activation=swiglu)  # only routed experts are clamped
    return standard_layer([attention], feed_forwards)


MODEL_TYPES = {"hy_v4": hy_v4}
DRAFT_HEADS = {"hy_v4": draft_head}
