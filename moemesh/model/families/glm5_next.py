"""GLM-5.3-Flash: KDA layers among sparse latent attention, joined by hyper-connections."""

from dataclasses import replace

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.heads.appended import one_sparse_layer
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.delta_attention import DeltaAttention
from moemesh.model.mixers.indexer import PooledIndexer, RewindablePooledIndexer, with_own_indexer
from moemesh.model.mixers.sparse_attention import SparseAttention
from moemesh.model.streams.hyper_connections import HyperConnections
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2**20,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "n_shared_experts": 1,
    "swiglu_limit": 10.0,
    "linear_lower_bound": -5.0,
    "moe_router_dtype": "float32",
    "num_mtp_layers": 1,
}
BODY = ("model.language_model", "model")
LAYER_TYPES = ("linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention")


def glm5_next(root: Scope, config: Config) -> Decoder:
    config = _with_safe_gate(config.with_defaults(**DEFAULTS))
    body = root / BODY
    config.require(mhc=True, mla_use_nope=True, qk_rope_head_dim=0)

    kinds = config.per_layer("layer_types", among=LAYER_TYPES)
    recurrent = [layer for layer in config.layers if kinds[layer] == "linear_attention"]
    recurrent_layers, sparse_layers = body.split_layers(config.layers, recurrent)
    attention = _attention(sparse_layers / "self_attn", config)
    kda = DeltaAttention(recurrent_layers / "self_attn", config)

    layer = standard_layer([kda, attention], dense_then_sparse(body, config))
    return Decoder(body, config, layer, residual=HyperConnections(body, config))


def draft_head(root: Scope, config: Config) -> DraftHead:
    """DeepSeek-V3's, with sparse attention and one plain stream."""
    body = replace(root, layer_names=(f"layers.{len(config.layers)}",)) / BODY
    config = one_sparse_layer(config.with_defaults(**DEFAULTS))
    scope = body / body.layer_names
    attention = _attention(scope / "self_attn", config, RewindablePooledIndexer)
    layer = standard_layer([attention], dense_then_sparse(body, config))
    layers = head_layers(body, config, layer)
    return DraftHead(scope, config, Concatenation(scope, config), layers, final_norm="shared_head.norm")


def _attention(scope: Scope, config: Config, kind: type[PooledIndexer] = PooledIndexer) -> SparseAttention:
    indexer = kind(with_own_indexer(scope, config) / "indexer", config)
    return SparseAttention(scope, config, indexer, rotary=False, epsilon=config.positive("rms_norm_eps"))


def _with_safe_gate(config: Config) -> Config:
    """In a `linear_attn_config`, a null bound of the forget gate means the default, unless `safe_gate` is off."""
    nested = config.section("linear_attn_config")
    bound = nested.fields.get("gate_lower_bound", config.fields["linear_lower_bound"])
    if bound is None and config.has("linear_attn_config") and nested.flag("safe_gate", default=True):
        safe = {**nested.fields, "gate_lower_bound": DEFAULTS["linear_lower_bound"]}
        return config.overriding(linear_attn_config=safe)
    return config


MODEL_TYPES = {"glm5_next": glm5_next}
DRAFT_HEADS = {"glm5_next": draft_head}
