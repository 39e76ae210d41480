"""The configs of the models that `moemesh gpu-check` runs, with random weights."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple, Unpack

from moemesh.engine.engine import Engine
from moemesh.engine.loading.load import load
from moemesh.keywords import LoadKeywords
from moemesh.type_aliases import JsonObject

QWEN3_30B_A3B: JsonObject = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
MXFP4_EXPERTS: JsonObject = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"experts": {"weights": {"group_size": 32}}},
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
}

# The small models have shapes that the GPU kernels take. Only their last layer has experts, so a token whose choice
# among them is a near tie changes no other token's logits.
SMALL_GQA: JsonObject = QWEN3_30B_A3B | {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 2,
    "mlp_only_layers": [0],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 4,
}
SMALL_HYBRID: JsonObject = {
    "model_type": "kimi_linear",
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 2,
    "rms_norm_eps": 1e-8,  # about the square of KDA's output, which random convolutions make tiny
    "linear_attn_config": {
        "full_attn_layers": [1, 2],
        "kda_layers": [3],
        "num_heads": 4,
        "head_dim": 128,
        "use_full_rank_gate": True,
        "gate_lower_bound": -0.25,  # so that a state lasts for many tokens
    },
    "num_attention_heads": 12,
    "q_lora_rank": 512,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_output_gate": True,
    "num_experts": 16,
    "num_experts_per_token": 4,
    "num_shared_experts": 1,
    "moe_intermediate_size": 512,
    "routed_expert_hidden_size": 512,
    "latent_moe_use_norm": True,
    "quantization_config": MXFP4_EXPERTS,
}


class KernelVersions(NamedTuple):
    """An engine's version of each operation."""

    chosen: dict[str, str]  # by `load`, after its trials
    ran: dict[str, str]


def load_shape(config: JsonObject, **settings: Unpack[LoadKeywords]) -> Engine:
    """Loads a model of this config with random weights, on one device, with nothing that the check does not use."""
    fixed = LoadKeywords(devices=1, random_weights=True, prefix_cache=False, lora_rank=0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return load(folder, **(fixed | settings))


def kernel_versions(engine: Engine) -> KernelVersions:
    return KernelVersions(chosen=engine.model.target.kernels.versions, ran=engine.stats().kernels)
