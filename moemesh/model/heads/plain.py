"""The head that can be trained for a model of any family: DeepSeek's joint, then attention and a dense MLP.

It lives in a folder of its own, whose config.json gives all its sizes, so the format depends on no family's code.
"""

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.attention import Attention
from moemesh.model.mixers.qkv import Heads
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

PLAIN_HEAD = "moemesh_draft_head"  # its `model_type`
FORMAT_VERSION = 1
ROPE_THETA = 1e6
HEAD_WIDTH = 128  # where the model has no grouped-query attention to follow


def plain_head(root: Scope, config: Config) -> DraftHead:
    config.integer("format_version")
    config.require(format_version=FORMAT_VERSION)
    config.positive("rope_theta")  # attention has a default, with which the head was not trained
    config = config.overriding(num_hidden_layers=1)
    scope = root / "mtp"
    layer = scope.in_layers(config.layers)
    sublayers = standard_layer([Attention(layer / "self_attn", config)], [MLP(layer / "mlp", config)])
    layers = head_layers(scope, config, sublayers)
    return DraftHead(scope, config, Concatenation(scope, config), layers, final_norm="norm")


def plain_head_config(model: Decoder, intermediate_size: int | None = None) -> Config:
    """The config of a new head for a model. By default its MLP is as wide as the residual stream."""
    heads = _attention_heads(model)
    fields = {
        "model_type": PLAIN_HEAD,
        "format_version": FORMAT_VERSION,
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "num_attention_heads": heads.count,
        "num_key_value_heads": heads.kv_count,
        "head_dim": heads.key_width,
        "intermediate_size": model.hidden_size if intermediate_size is None else intermediate_size,
        "hidden_act": "silu",
        "rms_norm_eps": model.layers.epsilon,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": model.max_context,
    }
    return Config(fields)


def _attention_heads(model: Decoder) -> Heads:
    """Those of the model's own attention, so that the head fits any mesh that the model does."""
    for mixer in model.mixers:
        if isinstance(mixer, Attention):
            return mixer.qkv.heads
    # A power of two, with one KV head to keep the cache as small as a latent one.
    count = 1 << (model.hidden_size // HEAD_WIDTH).bit_length()
    return Heads(max(count // 2, 8), kv_count=1, key_width=HEAD_WIDTH, value_width=HEAD_WIDTH)
