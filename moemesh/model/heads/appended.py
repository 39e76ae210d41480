"""DeepSeek-V3's draft head, which many families share: one more of the model's layers, numbered on from its own."""

from collections.abc import Callable
from dataclasses import replace

from moemesh.model.config import Config
from moemesh.model.decoder import Decoder
from moemesh.model.heads.head import DraftHead
from moemesh.model.heads.joints import Concatenation
from moemesh.model.weights import Scope


def one_sparse_layer(config: Config) -> Config:
    """The config of a model that has a single layer, with experts and with any indexer of its own."""
    return config.overriding(
        num_hidden_layers=1,
        layer_types=None,
        mlp_layer_types=["sparse"],
        indexer_types=["full"],
    )


def appended_head(
    family: Callable[[Scope, Config], Decoder], *, final_norm: str = "shared_head.norm"
) -> Callable[[Scope, Config], DraftHead]:
    """The builder of a family's head, whose layer is that of a one-layer model of the family."""

    def build(root: Scope, config: Config) -> DraftHead:
        is_exported = any(name.endswith("NextN") for name in config.strings("architectures"))  # by SGLang
        name = f"layers.{0 if is_exported else len(config.layers)}"
        layers = family(replace(root, layer_names=(name,)), one_sparse_layer(config)).layers
        config = config.overriding(rms_norm_eps=layers.epsilon)  # which may be a default of the family's
        scope = root / "model" / name
        joint = Concatenation(scope, config)
        return DraftHead(scope, config, joint, layers, final_norm=final_norm, has_own_names=not is_exported)

    return build
