"""`moemesh.load` before JAX is imported. That import takes one core for a second, and this gives another its work."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from moemesh.convert.hub import cached_folder, is_hub_id
from moemesh.convert.reserve import reserving
from moemesh.declarations import shows_keywords
from moemesh.defaults import DEFAULT_MODEL
from moemesh.engine.arguments import LOAD_DEFAULTS
from moemesh.engine.runtime.host_memory import unused_host_memory
from moemesh.importing import collector_paused, import_lightly
from moemesh.keywords import LoadKeywords

if TYPE_CHECKING:
    from moemesh.engine.engine import Engine

LEAST_RESERVE_BYTES = 2**28
MOST_RESERVE_SHARE = 0.5  # of the free memory, since the model may yet be refused
NVIDIA = Path("/proc/driver/nvidia")
# With any of these, this process does not hold the files' tensors as they are.
_OTHER_SIZES = ("quantize", "random_weights", "coordinator", "num_processes", "detect_cluster")


@shows_keywords(LOAD_DEFAULTS)
def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **arguments: Unpack[LoadKeywords]) -> "Engine":
    """Loads a model from the Hugging Face hub, a folder or a URL. docs/api.md describes each argument.

    On many hosts it returns only in process 0. The others follow that engine until it closes, and then exit.
    """
    with reserving(reserve_bytes(model, arguments)):
        stages = import_lightly("moemesh.engine.loading.load")
        return stages.load(model, **arguments)


def reserve_bytes(model: str | os.PathLike[str], arguments: Mapping[str, object]) -> int:
    """The size of the weights, if they are on this machine and will stay in its memory, and otherwise 0."""
    platforms = os.environ.get("JAX_PLATFORMS")
    is_on_cpu = platforms == "cpu" if platforms else not NVIDIA.exists()
    if sys.platform != "linux" or not is_on_cpu or len(os.sched_getaffinity(0)) == 1:
        return 0
    try:
        if any(arguments.get(name) for name in _OTHER_SIZES) or arguments.get("devices") not in (None, 1):
            return 0
        size = _weight_bytes(model, arguments.get("revision"))
    except (OSError, RuntimeError, TypeError, ValueError):  # loading says what is wrong with the arguments or the files
        return 0
    return size if size >= LEAST_RESERVE_BYTES and size <= MOST_RESERVE_SHARE * unused_host_memory() else 0


def _weight_bytes(model: str | os.PathLike[str], revision: object) -> int:
    folder = Path(model).expanduser()
    if is_hub_id(model) and isinstance(revision, str | None):
        with collector_paused():  # for the import of the hub's client
            folder = cached_folder(str(model), revision) or folder
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
