"""An inference engine for large Mixture-of-Experts models on GPU meshes.

The public API is the names in `__all__`, here, in `moemesh.sharding` and in `moemesh.plot`. All else may change.
"""

from typing import TYPE_CHECKING, Any

from moemesh.engine.results import Completion, Delta, Rebalance, Stats, TokenLogprob
from moemesh.errors import AsleepError, CapacityError, CheckpointError, InputError, LimitError, MoemeshError
from moemesh.importing import import_lightly
from moemesh.text.reply import ToolCall

if TYPE_CHECKING:
    from moemesh.convert.saving import save_model
    from moemesh.engine.default_engine import generate
    from moemesh.engine.engine import Engine
    from moemesh.engine.loading.entry import load
    from moemesh.engine.loading.load import load_model
    from moemesh.engine.training.head import TrainableHead
    from moemesh.engine.training.lora import Lora
    from moemesh.model.function import Model, ModelOutput
    from moemesh.serve.rpc.client import Client, ModelInfo, RpcError
    from moemesh.serve.server import Server
    from moemesh.sharding import Placement

__version__ = "0.1.0"
__all__ = [
    "AsleepError",
    "CapacityError",
    "CheckpointError",
    "Client",
    "Completion",
    "Delta",
    "Engine",
    "InputError",
    "LimitError",
    "Lora",
    "Model",
    "ModelInfo",
    "ModelOutput",
    "MoemeshError",
    "Placement",
    "Rebalance",
    "RpcError",
    "Server",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "TrainableHead",
    "generate",
    "load",
    "load_model",
    "save_model",
]

# Importing JAX takes a second, which `moemesh --help` and the text package should not pay.
_IMPORTED_ON_USE = {
    "Client": "moemesh.serve.rpc.client",
    "ModelInfo": "moemesh.serve.rpc.client",
    "RpcError": "moemesh.serve.rpc.client",
    "Server": "moemesh.serve.server",
    "Engine": "moemesh.engine.engine",
    "Lora": "moemesh.engine.training.lora",
    "Model": "moemesh.model.function",
    "ModelOutput": "moemesh.model.function",
    "Placement": "moemesh.sharding",
    "TrainableHead": "moemesh.engine.training.head",
    "generate": "moemesh.engine.default_engine",
    "load": "moemesh.engine.loading.entry",
    "load_model": "moemesh.engine.loading.load",
    "save_model": "moemesh.convert.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module 'moemesh' has no attribute {name!r}")
    module = import_lightly(_IMPORTED_ON_USE[name])
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
