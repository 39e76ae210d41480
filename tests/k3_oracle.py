"""A slow NumPy reference for the Kimi-K3 text model, and a tiny-checkpoint writer.

    write_checkpoint(folder, seed=0, num_experts=16, mxfp4=True)
    logits(folder, [5, 17, 200])  # -> [3, vocab]

It shares no code with moemesh, and agrees with Moonshot's model code to 1e-5. One sequence at a time, no cache,
no rounding to bfloat16. Kimi-Linear is the same model with the K3 features off (`k3=False`).
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors.numpy import load_file, save_file

Array = NDArray[Any]
Config = dict[str, Any]
Spec = tuple[tuple[int, ...], DTypeLike]

BF16 = ml_dtypes.bfloat16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MX_GROUP = 32
LATENT_EPS = 1e-6  # MLA's two inner norms; they do not follow rms_norm_eps
L2_EPS = 1e-6
MXFP4_CONFIG: Config = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": MX_GROUP,
                "symmetric": True,
                "scale_dtype": "torch.uint8",
            },
        }
    },
    # As published: incomplete, since it omits the router, latent and *_res_proj matrices.
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        "re:.*mlp\\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
}


# ---------------------------------------------------------------- forward pass


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def softmax(x: Array) -> Array:
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def dequantize_mxfp4(packed: Array, scale: Array) -> Array:
    """uint8 [out, in/2] codes and uint8 [out, in/32] exponents -> float64 [out, in]."""
    codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return E2M1[codes] * np.repeat(np.exp2(scale - 127.0), MX_GROUP, axis=1)


def is_kda(cfg: Config, layer: int) -> bool:
    return layer + 1 in cfg["linear_attn_config"]["kda_layers"]


def is_moe(cfg: Config, layer: int) -> bool:
    return layer >= cfg["first_k_dense_replace"] and layer % cfg["moe_layer_freq"] == 0


class Oracle:
    """A checkpoint folder in memory. Call it on token ids to get [tokens, vocab] logits.

    After a call, `router_margin` is the smallest gap between a chosen and a rejected expert.
    If that is below an engine's rounding error, the engine may rightly pick another expert.
    """

    def __init__(self, folder: str | Path, dtype: DTypeLike = np.float64) -> None:
        config = json.loads((Path(folder) / "config.json").read_text())
        self.cfg: Config = config.get("text_config", config)
        if self.cfg["num_expert_group"] != 1 or self.cfg["moe_router_activation_func"] != "sigmoid":
            raise ValueError("only the ungrouped sigmoid router is implemented")
        raw: dict[str, Array] = {}
        for file in sorted(Path(folder).glob("*.safetensors")):
            raw |= {k.removeprefix("language_model."): v for k, v in load_file(file).items()}
        for name in [n.removesuffix("_packed") for n in raw if n.endswith(".weight_packed")]:
            raw[name] = dequantize_mxfp4(raw.pop(name + "_packed"), raw.pop(name + "_scale"))
        self.w = {name: value.astype(dtype) for name, value in raw.items()}
        self.router_margin = float("inf")

    def linear(self, name: str, x: Array) -> Array:
        return x @ self.w[name + ".weight"].T

    def norm(self, name: str, x: Array, eps: float | None = None) -> Array:
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + (eps or self.cfg["rms_norm_eps"])) * self.w[name + ".weight"]

    def ffn(self, x: Array, gate: str, up: str, down: str) -> Array:
        a = self.linear(gate, x)
        b = self.linear(up, x)
        if self.cfg["hidden_act"] == "silu":
            return self.linear(down, a * sigmoid(a) * b)
        cap_a = self.cfg["activation_situ_beta"]
        cap_b = self.cfg["activation_situ_linear_beta"]
        return self.linear(down, cap_a * np.tanh(a / cap_a) * sigmoid(a) * cap_b * np.tanh(b / cap_b))

    def mlp(self, p: str, x: Array) -> Array:
        return self.ffn(x, p + "gate_proj", p + "up_proj", p + "down_proj")

    def kda(self, p: str, x: Array) -> Array:
        opts = self.cfg["linear_attn_config"]
        n = len(x)
        heads = opts["num_heads"]
        dim = opts["head_dim"]

        def convolved(which: str) -> Array:
            taps = self.w[f"{p}{which}_conv1d.weight"][:, 0].T  # the last tap is the current token
            past = np.pad(self.linear(f"{p}{which}_proj", x), ((len(taps) - 1, 0), (0, 0)))
            y = np.sum([tap * past[j : j + n] for j, tap in enumerate(taps)], axis=0)
            return (y * sigmoid(y)).reshape(n, heads, dim)

        def unit(y: Array) -> Array:
            return y / np.sqrt((y * y).sum(-1, keepdims=True) + L2_EPS)

        q = unit(convolved("q")) * dim**-0.5
        k = unit(convolved("k"))
        v = convolved("v")
        beta = sigmoid(self.linear(p + "b_proj", x))
        z = self.linear(p + "f_b_proj", self.linear(p + "f_a_proj", x)) + self.w[p + "dt_bias"]
        z = z.reshape(n, heads, dim)
        rate = np.exp(self.w[p + "A_log"].ravel()[:heads, None])  # K3 pads A_log with zeros
        floor = opts.get("gate_lower_bound")
        decay = np.exp(-rate * np.logaddexp(0, z) if floor is None else floor * sigmoid(rate * z))

        state = np.zeros((heads, dim, dim), x.dtype)  # [head, key, value]
        out = np.empty_like(v)
        for t in range(n):
            state *= decay[t, :, :, None]
            error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state += np.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            out[t] = np.einsum("hk,hkv->hv", q[t], state)

        if opts.get("use_full_rank_gate"):
            gate = self.linear(p + "g_proj", x)
        else:
            gate = self.linear(p + "g_b_proj", self.linear(p + "g_a_proj", x))
        return self.linear(p + "o_proj", self.norm(p + "o_norm", out).reshape(n, -1) * sigmoid(gate))

    def mla(self, p: str, x: Array) -> Array:
        n = len(x)
        heads = self.cfg["num_attention_heads"]
        own = self.cfg["qk_nope_head_dim"]
        rank = self.cfg["kv_lora_rank"]
        if self.cfg["q_lora_rank"]:
            q = self.norm(p + "q_a_layernorm", self.linear(p + "q_a_proj", x), LATENT_EPS)
            q = self.linear(p + "q_b_proj", q).reshape(n, heads, -1)
        else:
            q = self.linear(p + "q_proj", x).reshape(n, heads, -1)
        latent, shared_key = np.split(self.linear(p + "kv_a_proj_with_mqa", x), [rank], axis=-1)
        kv = self.linear(p + "kv_b_proj", self.norm(p + "kv_a_layernorm", latent, LATENT_EPS))
        key, value = np.split(kv.reshape(n, heads, -1), [own], axis=-1)

        score = np.einsum("thd,shd->hts", q[..., :own], key)
        score += np.einsum("thd,sd->hts", q[..., own:], shared_key)  # never rotated
        score = np.where(np.tri(n, dtype=bool), score * q.shape[-1] ** -0.5, -np.inf)
        out = np.einsum("hts,shd->thd", softmax(score), value).reshape(n, -1)
        if self.cfg.get("mla_use_output_gate"):
            out *= sigmoid(self.linear(p + "g_proj", x))
        return self.linear(p + "o_proj", out)

    def route(self, p: str, x: Array) -> tuple[Array, Array]:
        """Expert ids and their weights, both [tokens, top_k]."""
        top_k = self.cfg["num_experts_per_token"]
        score = sigmoid(self.linear(p + "gate", x))
        biased = score + self.w[p + "gate.e_score_correction_bias"]
        gaps = -np.diff(-np.sort(-biased))[:, top_k - 1 : top_k]
        self.router_margin = float(gaps.min(initial=self.router_margin))
        chosen = np.argsort(-biased, kind="stable")[:, :top_k]
        weight = np.take_along_axis(score, chosen, axis=1)
        if self.cfg["moe_renormalize"] and top_k > 1:
            weight /= weight.sum(-1, keepdims=True) + 1e-20
        return chosen, weight * self.cfg["routed_scaling_factor"]

    def moe(self, p: str, x: Array) -> Array:
        chosen, weight = self.route(p, x)
        latent = self.cfg.get("routed_expert_hidden_size")
        z = self.linear(p + "routed_expert_down_proj", x) if latent else x
        y = np.zeros_like(z)
        for (t, slot), expert in np.ndenumerate(chosen):
            e = f"{p}experts.{expert}."
            y[t] += weight[t, slot] * self.ffn(z[t], e + "w1", e + "w3", e + "w2")
        if latent:
            if self.cfg.get("latent_moe_use_norm"):
                y = self.norm(p + "routed_expert_norm", y)
            y = self.linear(p + "routed_expert_up_proj", y)
        return y + self.mlp(p + "shared_experts.", x)

    def read(self, site: str, blocks: list[Array]) -> Array:
        """Attention residual: a softmax over depth. Without it, the plain residual sum."""
        stack = np.stack(blocks, axis=1)  # [tokens, blocks, hidden]
        if not self.cfg.get("attn_res_block_size"):
            return stack.sum(1)
        score = self.linear(site + "_res_proj", self.norm(site + "_res_norm", stack))[..., 0]
        return np.einsum("tb,tbd->td", softmax(score), stack)

    def __call__(self, tokens: Sequence[int]) -> Array:
        cfg = self.cfg
        self.router_margin = float("inf")
        if len(tokens) == 0 or not 0 <= min(tokens) <= max(tokens) < cfg["vocab_size"]:
            raise ValueError(f"need one or more token ids in [0, {cfg['vocab_size']})")
        block_size = cfg.get("attn_res_block_size") or cfg["num_hidden_layers"]
        blocks = [self.w["model.embed_tokens.weight"][list(tokens)]]  # then one sum per block
        for i in range(cfg["num_hidden_layers"]):
            p = f"model.layers.{i}."
            x = self.norm(p + "input_layernorm", self.read(p + "self_attention", blocks))
            if i % block_size == 0:
                blocks.append(np.zeros_like(x))
            blocks[-1] += (self.kda if is_kda(cfg, i) else self.mla)(p + "self_attn.", x)
            x = self.norm(p + "post_attention_layernorm", self.read(p + "mlp", blocks))
            blocks[-1] += self.moe(p + "block_sparse_moe.", x) if is_moe(cfg, i) else self.mlp(p + "mlp.", x)
        return self.linear("lm_head", self.norm("model.norm", self.read("model.output_attn", blocks)))


def logits(folder: str | Path, tokens: Sequence[int], dtype: DTypeLike = np.float64) -> Array:
    """[len(tokens), vocab] next-token logits; row t has seen tokens[: t + 1]."""
    return Oracle(folder, dtype)(tokens)


# ---------------------------------------------------------------- checkpoint layout


def tensor_specs(cfg: Config) -> dict[str, Spec]:
    """Shape and dtype of every text tensor, without the `language_model.` prefix."""
    specs: dict[str, Spec] = {}
    d = cfg["hidden_size"]
    vocab = cfg["vocab_size"]

    def add(p: str, dtype: DTypeLike = BF16, **shapes: tuple[int, ...]) -> None:
        specs.update({f"{p}{name}.weight": (shape, dtype) for name, shape in shapes.items()})

    def mlp(p: str, width: int) -> None:
        add(p, gate_proj=(width, d), up_proj=(width, d), down_proj=(d, width))

    def site(p: str) -> None:
        if cfg.get("attn_res_block_size"):
            add(p, _res_norm=(d,), _res_proj=(1, d))

    def kda(p: str) -> None:
        opts = cfg["linear_attn_config"]
        heads = opts["num_heads"]
        dim = opts["head_dim"]
        wide = (heads * dim, d)
        conv = (heads * dim, 1, opts["short_conv_kernel_size"])
        add(p, q_proj=wide, k_proj=wide, v_proj=wide, o_proj=wide[::-1], b_proj=(heads, d))
        add(p, f_a_proj=(dim, d), f_b_proj=(heads * dim, dim))
        add(p, np.float32, q_conv1d=conv, k_conv1d=conv, v_conv1d=conv, o_norm=(dim,))
        specs[p + "dt_bias"] = (heads * dim,), np.float32
        if opts.get("use_full_rank_gate"):
            add(p, g_proj=wide)
            specs[p + "A_log"] = (max(heads, dim),), np.float32
        else:
            add(p, g_a_proj=(dim, d), g_b_proj=(heads * dim, dim))
            specs[p + "A_log"] = (1, 1, heads, 1), np.float32

    def mla(p: str) -> None:
        heads = cfg["num_attention_heads"]
        q_rank = cfg["q_lora_rank"]
        rank = cfg["kv_lora_rank"]
        own = cfg["qk_nope_head_dim"]
        shared = cfg["qk_rope_head_dim"]
        value = cfg["v_head_dim"]
        if q_rank:
            add(p, q_a_proj=(q_rank, d), q_a_layernorm=(q_rank,), q_b_proj=(heads * (own + shared), q_rank))
        else:
            add(p, q_proj=(heads * (own + shared), d))
        add(p, kv_a_proj_with_mqa=(rank + shared, d), kv_a_layernorm=(rank,))
        add(p, kv_b_proj=(heads * (own + value), rank), o_proj=(d, heads * value))
        if cfg.get("mla_use_output_gate"):
            add(p, g_proj=(heads * value, d))

    def moe(p: str) -> None:
        count = cfg["num_experts"]
        width = cfg["moe_intermediate_size"]
        latent = cfg.get("routed_expert_hidden_size")
        add(p, gate=(count, d))
        specs[p + "gate.e_score_correction_bias"] = (count,), np.float32
        mlp(p + "shared_experts.", width * cfg["num_shared_experts"])
        if latent:
            add(p, routed_expert_down_proj=(latent, d), routed_expert_up_proj=(d, latent))
            if cfg.get("latent_moe_use_norm"):
                add(p, routed_expert_norm=(latent,))
        inward = (width, latent or d)
        for e in range(count):
            for w, (rows, cols) in {"w1": inward, "w3": inward, "w2": inward[::-1]}.items():
                name = f"{p}experts.{e}.{w}.weight"
                if cfg.get("quantization_config"):
                    specs[name + "_packed"] = (rows, cols // 2), np.uint8
                    specs[name + "_scale"] = (rows, cols // MX_GROUP), np.uint8
                else:
                    specs[name] = (rows, cols), BF16

    for i in range(cfg["num_hidden_layers"]):
        p = f"model.layers.{i}."
        add(p, input_layernorm=(d,), post_attention_layernorm=(d,))
        site(p + "self_attention")
        site(p + "mlp")
        (kda if is_kda(cfg, i) else mla)(p + "self_attn.")
        if is_moe(cfg, i):
            moe(p + "block_sparse_moe.")
        else:
            mlp(p + "mlp.", cfg["intermediate_size"])
    site("model.output_attn")
    add("model.", embed_tokens=(vocab, d), norm=(d,))
    add("", lm_head=(vocab, d))
    return specs


def tiny_config(num_experts: int = 16, num_layers: int = 9, k3: bool = True) -> Config:
    """A small text config with K3's schedule: every fourth layer and the last are MLA."""
    mla = [i for i in range(1, num_layers + 1) if i % 4 == 0 or i == num_layers]
    linear: Config = {
        "full_attn_layers": mla,
        "kda_layers": [i for i in range(1, num_layers + 1) if i not in mla],
        "num_heads": 8,
        "head_dim": 16,
        "short_conv_kernel_size": 4,
    }
    cfg: Config = {
        "model_type": "kimi_linear",
        "architectures": ["KimiLinearForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": 512,
        "hidden_size": 96,
        "num_hidden_layers": num_layers,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "intermediate_size": 160,
        "linear_attn_config": linear,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "mla_use_nope": True,
        "q_lora_rank": None,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 32,
        "num_experts": num_experts,
        "num_experts_per_token": min(4, num_experts),
        "num_shared_experts": 2,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "routed_scaling_factor": 2.446,
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
        "num_expert_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
    }
    if k3:
        linear |= {"gate_lower_bound": -5.0, "use_full_rank_gate": True}
        cfg |= {
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "attn_res_block_size": 4,
            "q_lora_rank": 40,
            "mla_use_output_gate": True,
            "routed_expert_hidden_size": 64,
            "latent_moe_use_norm": True,
            "routed_scaling_factor": 1.0,
        }
    return cfg


def _random_tensor(name: str, shape: tuple[int, ...], cfg: Config, seed: int) -> Array:
    """Values that depend only on (seed, name, shape), sized so that no mechanism is idle."""
    stem = name.removesuffix("_packed").removesuffix("_scale")
    rng = np.random.default_rng([seed, zlib.crc32(stem.encode())])
    kind = stem.removesuffix(".weight").rsplit(".", 1)[-1]
    # SiTU caps its inputs at 4 and 25, so they are made large and the output is scaled back.
    # Sublayer outputs stay below the embedding's size, or rounding errors would snowball.
    gate, up, down = (2.5, 12.0, 0.01) if cfg["hidden_act"] == "situ" else (1.0, 1.0, 0.3)
    gain = {"gate_proj": gate, "w1": gate, "up_proj": up, "w3": up, "down_proj": down, "w2": down}
    gain |= {"o_proj": 0.3, "routed_expert_up_proj": 0.15}

    if ".experts." in name:  # always on the MXFP4 grid, so both layouts hold the same model
        rows = shape[0]
        cols = shape[1] * {"_packed": 2, "_scale": MX_GROUP, "": 1}[name[len(stem) :]]
        if cols % MX_GROUP:
            raise ValueError(f"{stem}: input width must be a multiple of {MX_GROUP}")
        packed = rng.integers(0, 256, (rows, cols // 2), np.uint8)
        exponent = round(np.log2(gain[kind] / (4 * cols**0.5)))
        scale = (127 + exponent + rng.integers(-1, 2, (rows, cols // MX_GROUP))).astype(np.uint8)
        if name == stem:
            return dequantize_mxfp4(packed, scale)
        return packed if name.endswith("_packed") else scale
    if kind == "A_log":
        real = np.arange(np.prod(shape)).reshape(shape) < cfg["linear_attn_config"]["num_heads"]
        return np.where(real, rng.uniform(-0.5, 1.0, shape), 0.0)
    if kind == "dt_bias":
        return rng.uniform(-5.0, 0.0, shape)  # from long memory to almost none
    if kind == "e_score_correction_bias":
        return rng.normal(0, 0.1, shape)
    if kind.endswith("norm"):
        return rng.uniform(0.5, 1.5, shape)
    if kind == "embed_tokens":
        return rng.normal(0, 1, shape)
    return rng.normal(0, gain.get(kind, 1.0) / shape[-1] ** 0.5, shape)


def write_checkpoint(
    folder: str | Path,
    *,
    seed: int = 0,
    num_experts: int = 16,
    num_layers: int = 9,
    mxfp4: bool = False,
    k3: bool = True,
    **overrides: Any,
) -> Path:
    """Write a random model into a new or empty folder: config, index, one shard per layer.

    `overrides` replace text-config fields. `k3=False` writes the flat Kimi-Linear layout.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} already holds a checkpoint")
    cfg = tiny_config(num_experts, num_layers, k3) | overrides
    vocab = cfg["vocab_size"]  # the real ids sit at the same distance from the end
    ids = {"bos_token_id": vocab - 256, "eos_token_id": vocab - 254, "pad_token_id": vocab - 1}
    ids = {key: cfg.setdefault(key, value % vocab) for key, value in ids.items()}
    if mxfp4:
        cfg["quantization_config"] = MXFP4_CONFIG

    shards: list[dict[str, Array]] = [{} for _ in range(cfg["num_hidden_layers"] + 1)]
    for name, (shape, dtype) in tensor_specs(cfg).items():
        shard = shards[int(name.split(".")[2]) if ".layers." in name else -1]
        shard[("language_model." if k3 else "") + name] = _random_tensor(name, shape, cfg, seed).astype(dtype)
    if k3:  # stand-ins for the image tensors, which a text loader must skip
        shards.append({"mm_projector.post_norm.weight": np.ones(cfg["hidden_size"], BF16)})
        shards.append({"vision_tower.encoder.final_layernorm.weight": np.ones(8, BF16)})
        outer = {"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]}
        cfg = outer | ids | {"dtype": "bfloat16", "tie_word_embeddings": False, "text_config": cfg}

    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):06}.safetensors"
        save_file(shard, folder / file)
        files |= dict.fromkeys(shard, file)
    size = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "config.json").write_text(json.dumps(cfg, indent=2))
    return folder
