"""DeepSeek-V3, Kimi-K2 and GLM-4.7-Flash: latent attention, a sigmoid router and shared experts."""

from collections.abc import Callable
from dataclasses import replace

from moemesh.model.blocks import FeedForward
from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.feed_forwards.activations import Activation
from moemesh.model.feed_forwards.experts import STANDARD, ExpertNames
from moemesh.model.feed_forwards.mlp import MLP
from moemesh.model.feed_forwards.moe import Bottleneck, SparseMoE
from moemesh.model.feed_forwards.router import Router
from moemesh.model.heads.appended import appended_head
from moemesh.model.mixers.latent_attention import LatentAttention
from moemesh.model.sublayers import standard_layer
from moemesh.model.weights import Scope

DEFAULTS = {
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "n_shared_experts": 1,
    "num_mtp_layers": 1,
}
GLM_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}
# A multimodal checkpoint as Moonshot publishes it, and as transformers holds it.
NESTED_BODY = ("language_model.model", "model.language_model")
NESTED_HEAD = ("language_model.lm_head", "lm_head")


def deepseek_v3(root: Scope, config: Config) -> Decoder:
    return _decoder(root / "model", config, "lm_head")


def glm4_moe_lite(root: Scope, config: Config) -> Decoder:
    config.require(partial_rotary_factor=1.0)
    return deepseek_v3(root, config.with_defaults(**GLM_DEFAULTS))


def kimi_k25(root: Scope, config: Config) -> Decoder:
    # transformers, saving this model, renames its layers as it does those of the vision tower.
    root = replace(root, layer_names=(*root.layer_names, "blocks.{layer}"))
    return _decoder(root / NESTED_BODY, config, NESTED_HEAD)


def _decoder(body: Scope, config: Config, head: str | tuple[str, ...]) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    layers = body.in_layers(config.layers)
    attention = LatentAttention(layers / "self_attn", config, rotary=True)
    feed_forwards = dense_then_sparse(body, config)
    return Decoder(body, config, standard_layer([attention], feed_forwards), head=head)


def _sigmoid_router(moe_scope: Scope, config: Config) -> Router:
    return Router.sigmoid(moe_scope / "gate", config)


def dense_then_sparse(
    body: Scope,
    config: Config,
    moe_names: tuple[str, ...] = ("mlp",),
    expert_names: ExpertNames = STANDARD,
    *,
    router: Callable[[Scope, Config], Router] = _sigmoid_router,
    shared_names: tuple[str, ...] = ("shared_experts",),
    dense_activation: Activation | None = None,
) -> list[FeedForward]:
    """DeepSeek's feed-forwards, which many families have too: an MLP in the first layers, then an MoE.

    Args:
        router: builds the router from the scope of the MoE.
        dense_activation: of the MLP and the shared experts, if it is not that of the routed experts.
    """
    sparse_layers, dense_layers = body.split_layers(config.layers, _sparse_layers(config))
    moe_scope = sparse_layers / moe_names
    width = config.integer("moe_intermediate_size")
    shared_experts = config.integer("num_shared_experts", "n_shared_experts", default=0, low=0)
    shared = None
    if shared_experts:
        shared = MLP(moe_scope / shared_names, config, shared_experts * width, activation=dense_activation)

    moe = SparseMoE(
        moe_scope,
        config,
        router(moe_scope, config),
        intermediate_size=width,
        names=expert_names,
        shared=shared,
        bottleneck=Bottleneck.kimi(moe_scope, config) if config.has("routed_expert_hidden_size") else None,
    )
    mlp = MLP(dense_layers / ("mlp", *moe_names), config, activation=dense_activation)
    return [mlp, moe]


def _sparse_layers(config: Config) -> list[int]:
    if config.has("mlp_layer_types"):
        kinds = config.per_layer("mlp_layer_types", among=["dense", "sparse"])
        return [layer for layer in config.layers if kinds[layer] == "sparse"]
    first = config.integer("first_k_dense_replace", low=0)
    step = config.integer("moe_layer_freq", default=1)
    return [layer for layer in config.layers[first:] if layer % step == 0]


MODEL_TYPES = {"deepseek_v3": deepseek_v3, "kimi_k2": deepseek_v3, "kimi_k25": kimi_k25, "glm4_moe_lite": glm4_moe_lite}
DRAFT_HEADS = {"deepseek_v3": appended_head(deepseek_v3), "glm4_moe_lite": appended_head(glm4_moe_lite)}
