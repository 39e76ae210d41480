"""What the first stages of loading decide, for the later ones to carry out."""

from dataclasses import dataclass

from moemesh.engine.arguments import EngineArgs
from moemesh.engine.loading.drafter import DrafterConfig
from moemesh.engine.loading.layout import Devices
from moemesh.engine.loading.source import ModelSource, TextSettings
from moemesh.engine.planning.sizing import Sizes
from moemesh.model.decoder import Decoder
from moemesh.sharding.placement import Placement


@dataclass(frozen=True)
class EngineConfig:
    """Everything about an engine that is settled before its weights are read."""

    args: EngineArgs
    devices: Devices
    source: ModelSource
    decoder: Decoder  # abstract until `read_weights` fills it
    placement: Placement
    sizes: Sizes
    text: TextSettings
    drafter: DrafterConfig | None
