"""MiMo-V2-Flash: mostly window layers with sinks, values narrower than keys, and DeepSeek's routed experts."""

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.families.deepseek_v3 import dense_then_sparse
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.attention import FULL, SLIDING, Attention, sliding_layers
from moemesh.model.mixers.qkv import ScaledValueQKV
from moemesh.model.rope import with_rope_of, with_ropes_by_type
from moemesh.model.sublayers import Sublayer, standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "partial_rotary_factor": 0.334,
    "attention_value_scale": 0.707,
    "num_experts_per_tok": 8,
    "moe_router_dtype": "float32",
}
SINKS = ("attention_sink_bias", "sinks")  # as published, and as transformers holds them


def mimo_v2_flash(root: Scope, config: Config) -> Decoder:
    config = _in_usual_terms(config.with_defaults(**DEFAULTS))
    config.require(n_shared_experts=0)
    body = root / "model"

    usual_pattern = [layer for layer in config.layers[1:] if layer % 6 != 5]
    windowed = sliding_layers(config, default=_marked_layers(config, "hybrid_layer_pattern", usual_pattern))
    sliding, full = body.split_layers(config.layers, windowed)
    mixers = [
        _attention(full, with_rope_of(config, FULL), "add_full_attention_sink_bias", window=None),
        _attention(sliding, _sliding_config(config), "add_swa_attention_sink_bias", window=_window(config)),
    ]
    return Decoder(body, config, standard_layer(mixers, dense_then_sparse(body, config)), skipped=["model.mtp.*"])


def draft_head(root: Scope, config: Config) -> DraftHead:
    """The first of the checkpoint's draft layers, which then serves every depth. It has a window and a dense MLP."""
    config = _in_usual_terms(config.with_defaults(**DEFAULTS)).overriding(num_hidden_layers=1)
    body = root / "model.mtp"
    scope = body / "layers.0"
    attention = _attention(scope, _sliding_config(config), "add_swa_attention_sink_bias", window=_window(config))
    layer = [Sublayer("input_layernorm", [attention]), Sublayer("pre_mlp_layernorm", [MLP(scope / "mlp", config)])]
    layers = head_layers(body, config, layer)
    return DraftHead(scope, config, Concatenation(scope, config), layers, final_norm="final_layernorm")


def _attention(layers: Scope, config: Config, sink_flag: str, window: int | None) -> Attention:
    sinks = SINKS if config.flag(sink_flag, default=window is not None) else ()
    scope = layers / "self_attn"
    return Attention(scope, config, ScaledValueQKV, rope="partial", output_bias=False, window=window, sinks=sinks)


def _window(config: Config) -> int:
    if config.has("sliding_window_size"):  # which does not count the token itself
        return config.integer("sliding_window_size") + 1
    return config.integer("sliding_window", default=129)


def _sliding_config(config: Config) -> Config:
    """The window layers have heads of their own."""
    usual_kv_heads = 2 * config.integer("num_key_value_heads")
    return with_rope_of(config, SLIDING).overriding(
        num_attention_heads=config.integer("swa_num_attention_heads", "num_attention_heads"),
        num_key_value_heads=config.integer("swa_num_key_value_heads", default=usual_kv_heads),
        head_dim=config.integer("swa_head_dim", "head_dim"),
        v_head_dim=config.integer("swa_v_head_dim", "v_head_dim"),
    )


def _in_usual_terms(config: Config) -> Config:
    """Translates the published fields into those that transformers saves, unless the config has these."""
    config = config.overriding(
        rms_norm_eps=config.positive("rms_norm_eps", "layernorm_epsilon", default=1e-5),
        routed_scaling_factor=config.number("routed_scaling_factor", default=1.0),
    )
    if not config.has("mlp_layer_types"):
        sparse = _marked_layers(config, "moe_layer_freq", list(config.layers[1:]))
        kinds = ["sparse" if layer in sparse else "dense" for layer in config.layers]
        config = config.overriding(mlp_layer_types=kinds)
    full = {"rope_theta": config.positive("rope_theta", default=5e6)}
    sliding = {"rope_theta": config.positive("swa_rope_theta", default=1e4)}
    return with_ropes_by_type(config, {FULL: full, SLIDING: sliding})


def _marked_layers(config: Config, name: str, default: list[int]) -> list[int]:
    """Reads a list that has 0 or 1 for each layer."""
    if not config.has(name):
        return default
    marks = config.integers(name)
    if len(marks) != len(config.layers) or max(marks) > 1:
        raise config.error(f"{name} must have 0 or 1 for each of {len(config.layers)} layers")
    return [layer for layer in config.layers if marks[layer]]


MODEL_TYPES = {"mimo_v2_flash": mimo_v2_flash}
DRAFT_HEADS = {"mimo_v2_flash": draft_head}
