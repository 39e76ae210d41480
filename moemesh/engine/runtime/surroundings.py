"""What shapes a compiled program besides the objects that it is traced from: software, settings and hardware."""

import functools
import hashlib
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import flax
import jax

from moemesh.engine.runtime.devices import NVIDIA_DRIVER
from moemesh.engine.runtime.fingerprint import LIBRARIES

PACKAGE = Path(__file__).parents[2]
CPU_INFO = Path("/proc/cpuinfo")
CPU_FIELDS = ("vendor_id", "model name", "flags", "Features", "CPU part")  # of x86, and then of Arm
VARIABLE_PREFIXES = ("XLA_", "MOSAIC_", "TF_XLA_", "LIBTPU_", "NVIDIA_TF32_")  # JAX's and Flax's are in their configs
# These say only where programs are kept, and which.
STORE_SETTINGS = ("jax_compilation_cache_dir", "jax_compilation_cache_max_size", "jax_persistent_cache_min_")


def surroundings(devices: Sequence[jax.Device]) -> str:
    """As text. It covers all that JAX's own cache key does, apart from the program and the options of its compiling."""
    # Not at the top, so that a JAX without these private names only keeps programs from being kept.
    from jax._src.cache_key import custom_hook
    from jax._src.lib import xla_client

    client = devices[0].client
    settings = {name: value for name, value in jax.config.values.items() if not name.startswith(STORE_SETTINGS)}
    facts = [
        _installation(),
        sorted(settings.items()),
        repr(flax.config),
        jax.sharding.get_abstract_mesh(),
        custom_hook(),
        sorted(item for item in os.environ.items() if item[0].startswith(VARIABLE_PREFIXES)),
        [argument for argument in sys.argv if argument.startswith("--xla")],
        (client.platform, client.platform_version, jax.process_index(), jax.process_count()),
        xla_client.get_topology_for_devices(list(devices)).fingerprint(),
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    ]
    return repr(facts)


@functools.cache
def _installation() -> str:
    """A hash of moemesh's source and native library, the libraries' versions, the processor and the GPUs' driver."""
    versions = [importlib.import_module(name).__version__ for name in LIBRARIES]
    digest = hashlib.sha256(repr((sys.version, versions, _processor())).encode())
    for path in sorted(_package_files()):
        digest.update(path.removeprefix(str(PACKAGE)).encode())
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (making hundreds of Paths takes as long as this)
            digest.update(hashlib.sha256(file.read()).digest())
    with suppress(OSError):
        digest.update(NVIDIA_DRIVER.read_bytes())
    return digest.hexdigest()


def _package_files() -> list[str]:
    paths = []
    for folder, folders, names in os.walk(PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths += [f"{folder}/{name}" for name in names if name.endswith((".py", ".so"))]
    return paths


def _processor() -> list[str]:
    lines = []
    with suppress(OSError), CPU_INFO.open() as file:
        for line in file:
            if line.isspace():  # the first core's part ends here
                break
            if line.startswith(CPU_FIELDS):
                lines.append(line)
    return lines
