"""Turns a host cache's size as SGLang and vLLM give it, in bytes or as a multiple, into `host_cache_tokens`."""

from moemesh.checks import MAX_INT32
from moemesh.engine.argument_checks import HostCacheSize
from moemesh.engine.planning.sizing import Sizes, host_cache_for
from moemesh.model.cache import PAGE_SIZE
from moemesh.model.decoder import Decoder
from moemesh.model.drafter import Drafter

_SAMPLE_TOKENS = 2**24  # so many that the parts of a fixed size hardly count


def host_cache_tokens(size: HostCacheSize, model: Decoder, drafter: Drafter | None, sizes: Sizes) -> int:
    """`sizes` are those of the engine without a host cache."""
    mesh = model.target.mesh
    if size.unit == "times the devices' cache":
        tokens = size.amount * sizes.capacity.pages * PAGE_SIZE * mesh.rows
    else:
        shares = mesh.devices if size.unit == "bytes for each device" else mesh.rows
        sample = host_cache_for(model, drafter, _SAMPLE_TOKENS, sizes.step_tokens, sizes.sequences)
        assert sample is not None
        tokens = _SAMPLE_TOKENS * size.amount * shares / (mesh.hosts * sample.host_bytes)
    return min(max(int(tokens), PAGE_SIZE), MAX_INT32)
