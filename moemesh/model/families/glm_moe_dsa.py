"""GLM-5 to 5.3: DeepSeek-V3.2 in which a layer may reuse the choice of tokens that an earlier one made."""

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families import deepseek_v32
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.heads.appended import appended_head
from moemesh.model.mixers.indexer import TokenIndexer, with_own_indexer
from moemesh.model.mixers.sparse_attention import SparseAttention
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = deepseek_v32.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 2048,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
}


def glm_moe_dsa(root: Scope, config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    deepseek_v32.check_sparse_layers(config)
    body = root / "model"

    scope = body.in_layers(config.layers) / "self_attn"
    indexer = TokenIndexer(with_own_indexer(scope, config) / "indexer", config, interleaved=True)
    attention = SparseAttention(scope, config, indexer, rotary=True)
    return Decoder(body, config, standard_layer([attention], dense_then_sparse(body, config)))


MODEL_TYPES = {"glm_moe_dsa": glm_moe_dsa}
DRAFT_HEADS = {"glm_moe_dsa": appended_head(glm_moe_dsa)}
