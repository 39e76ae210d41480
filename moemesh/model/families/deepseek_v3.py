"""DeepSeek-V3 and Kimi-K2: latent attention, a sigmoid router and shared experts."""

from dataclasses import replace

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.experts import ExpertNames
from moemesh.model.latent_attention import LatentAttention
from moemesh.model.mlp import FeedForward
from moemesh.model.moe import Bottleneck, SparseMoE
from moemesh.model.router import Router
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
# A multimodal checkpoint as Moonshot publishes it, and as transformers holds it.
NESTED_BODY = ("language_model.model", "model.language_model")
NESTED_HEAD = ("language_model.lm_head", "lm_head")


def deepseek_v3(root: Scope, config: Config) -> Decoder:
    return _decoder(root / "model", config, "lm_head")


def kimi_k25(root: Scope, config: Config) -> Decoder:
    # transformers, saving this model, renames its layers as it does those of the vision tower.
    root = replace(root, layer_names=(*root.layer_names, "blocks.{layer}"))
    return _decoder(root / NESTED_BODY, config, NESTED_HEAD)


def _decoder(body: Scope, config: Config, head: str | tuple[str, ...]) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    attention = LatentAttention(body.in_layers(config.layers) / "self_attn", config, rotary=True)
    return Decoder(body, config, [attention], dense_then_sparse(body, config), head=head)


def dense_then_sparse(
    body: Scope, config: Config, moe_name: tuple[str, ...] = ("mlp",), names: ExpertNames | None = None
) -> list[FeedForward | SparseMoE]:
    """DeepSeek's feed-forward layers, which the GLM and Kimi families have too."""
    if config.has("mlp_layer_types"):
        kinds = config.per_layer("mlp_layer_types", among=["dense", "sparse"])
        sparse = [layer for layer in config.layers if kinds[layer] == "sparse"]
    else:
        first = config.integer("first_k_dense_replace", low=0)
        step = config.integer("moe_layer_freq", default=1)
        sparse = [layer for layer in config.layers[first:] if layer % step == 0]
    moe, dense = body.split_layers(config.layers, sparse)
    moe /= moe_name
    experts = SparseMoE(
        moe,
        config,
        Router.sigmoid(moe / "gate", config),
        width=config.integer("moe_intermediate_size"),
        names=names,
        shared_experts=config.integer("num_shared_experts", "n_shared_experts", default=0, low=0),
        bottleneck=Bottleneck(moe, config) if config.has("routed_expert_hidden_size") else None,
    )
    return [FeedForward(dense / ("mlp", *moe_name), config), experts]
