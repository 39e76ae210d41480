"""Nemotron-H and Nemotron 3: each layer is one block. It is Mamba-2, attention without RoPE, an MoE or an MLP."""

from moemesh.model.blocks import AnyMixer, FeedForward
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forwards.activations import relu_squared
from moemesh.model.feed_forwards.experts import UNGATED
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.feed_forwards.moe import Bottleneck, SparseMoE
from moemesh.model.feed_forwards.router import Router
from moemesh.model.heads.head import DraftHead, head_layers
from moemesh.model.heads.joints import Concatenation
from moemesh.model.mixers.attention import Attention
from moemesh.model.mixers.mamba import Mamba
from moemesh.model.sublayers import Sublayer
from moemesh.model.weights import Scope

DEFAULTS = {
    "max_position_embeddings": 4096,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "routed_scaling_factor": 1.0,
    "moe_router_dtype": "float32",
}
# The letter of `hybrid_override_pattern` for each entry of `layers_block_type`.
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "moe": "E", "mlp": "-"}


def nemotron_h(root: Scope, config: Config) -> Decoder:
    pattern = _read_pattern(config, ("layer_types", "layers_block_type"), "hybrid_override_pattern", "ME*-")
    config = _in_usual_terms(config, pattern)
    body = root / ("backbone", "model")
    layer = _layer(body, config, pattern)
    embedding = ("embeddings", "embedding")  # some releases of transformers save it under the second name
    return Decoder(body, config, layer, embedding=embedding, final_norm="norm_f", skipped=["mtp.*"])


def draft_head(root: Scope, config: Config) -> DraftHead:
    """It has a pattern of its own. The first of those layers holds the joint, and the last the final norm."""
    pattern = _read_pattern(config, ("mtp_layers_block_type",), "mtp_hybrid_override_pattern", "*E")
    if "M" in pattern:
        raise config.error("a draft head with Mamba layers is not supported")
    config = _in_usual_terms(config, pattern)
    scope = root / "mtp"
    joint = Concatenation(scope / "layers.0", config)
    layers = head_layers(scope, config, _layer(scope, config, pattern))
    return DraftHead(scope, config, joint, layers, final_norm=f"layers.{len(pattern) - 1}.final_layernorm")


def _in_usual_terms(config: Config, pattern: str) -> Config:
    epsilon = config.positive("layer_norm_epsilon", default=1e-5)
    config = config.with_defaults(**DEFAULTS).overriding(num_hidden_layers=len(pattern), rms_norm_eps=epsilon)
    config.require(mlp_hidden_act="relu2", mlp_bias=False, attention_bias=False, sliding_window=None)
    return config


def _layer(body: Scope, config: Config, pattern: str) -> list[Sublayer]:
    blocks = []
    for letter in sorted(set(pattern)):
        layers = body.in_layers(layer for layer in config.layers if pattern[layer] == letter)
        blocks.append(_block(letter, layers / "mixer", config))
    return [Sublayer("norm", blocks)]


def _block(letter: str, scope: Scope, config: Config) -> AnyMixer | FeedForward:
    match letter:
        case "M":
            return Mamba(scope, config)
        case "*":
            return Attention(scope, config, rope="none")
        case "E":
            return _moe(scope, config)
    return MLP(scope, config, activation=relu_squared)


def _moe(scope: Scope, config: Config) -> SparseMoE:
    bottleneck = None
    if config.has("moe_latent_size"):
        latent = config.integer("moe_latent_size")
        bottleneck = Bottleneck(scope / "fc1_latent_proj", scope / "fc2_latent_proj", config, latent)
    shared_width = config.integer("moe_shared_expert_intermediate_size")
    return SparseMoE(
        scope,
        config,
        Router.sigmoid(scope / "gate", config),
        intermediate_size=config.integer("moe_intermediate_size"),
        names=UNGATED,
        activation=relu_squared,
        shared=MLP(scope / "shared_experts", config, shared_width, activation=relu_squared),
        bottleneck=bottleneck,
    )


def _read_pattern(config: Config, lists: tuple[str, ...], letters: str, default: str) -> str:
    """A letter for each layer. As in transformers, this and not `num_hidden_layers` says how many there are."""
    for name in lists:
        if config.strings(name):
            counted = config.overriding(num_hidden_layers=len(config.strings(name)))
            return "".join(LETTERS[kind] for kind in counted.per_layer(name, among=LETTERS))

    pattern = config.fields.get(letters, default)
    if not isinstance(pattern, str) or not pattern or not set(pattern) <= set(LETTERS.values()):
        raise config.error(f"{letters} must be a string of the letters M, *, E and -")
    return pattern


MODEL_TYPES = {"nemotron_h": nemotron_h}
DRAFT_HEADS = {"nemotron_h": draft_head}
