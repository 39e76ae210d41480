"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention. An indexer in every layer chooses single tokens."""

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import deepseek_v3
from moemesh.model.heads.appended import appended_head
from moemesh.model.mixers.indexer import TokenIndexer
from moemesh.model.mixers.sparse_attention import SparseAttention
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = deepseek_v3.DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}


def deepseek_v32(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    check_sparse_layers(config)
    config.require(indexer_types=["full"] * len(config.layers), index_topk_freq=1, index_topk_pattern=None)
    body = root / "model"

    scope = body.in_layers(config.layers) / "self_attn"
    indexer = TokenIndexer(scope / "indexer", config, interleaved=False)
    attention = SparseAttention(scope, config, indexer, rotary=True)
    return Decoder(body, config, standard_layer([attention], deepseek_v3.dense_then_sparse(body, config)))


def check_sparse_layers(config: Config) -> None:
    """In this family and its descendants, all attention is sparse, and rotates pairs of neighbours."""
    config.require(rope_interleave=True)
    if config.has("layer_types"):
        config.per_layer("layer_types", among=["indexed_attention", "deepseek_sparse_attention"])


MODEL_TYPES = {"deepseek_v32": deepseek_v32}
DRAFT_HEADS = {"deepseek_v32": appended_head(deepseek_v32)}
