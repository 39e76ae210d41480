import pytest

from moemesh.convert.config_file import read_config
from moemesh.convert.model_files import ModelFiles
from moemesh.engine.arguments import EngineArgs, HostCacheSize
from moemesh.engine.loading import layout
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS

QWEN3_30B = MODELS.parents[2] / "benchmarks" / "qwen3-30b-a3b"
TOKEN_BYTES = 48 * 2 * 4 * 128 * 2  # layers, keys and values, heads, their width, bfloat16


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        (HostCacheSize(1.5, "times the devices' cache"), 96_000),
        (HostCacheSize(1e9, "bytes for each device"), 4e9 / TOKEN_BYTES),
        (HostCacheSize(1e9, "bytes for each data row"), 2e9 / TOKEN_BYTES),
    ],
)
def test_a_peers_size_becomes_tokens(size, tokens):
    model = build_model(read_config(ModelFiles(QWEN3_30B)), Target(mesh=MeshShape(devices=4, tp=2)))
    args = EngineArgs.from_keywords("model", {"host_cache_tokens": size, "cache_tokens": 64_000})
    sizes = layout.FreeMemory(free_bytes=2**38, on_cpu=True, allowed_bytes=None).choose_sizes(model, args, 0)
    assert sizes.host_cache.tokens == pytest.approx(tokens, rel=0.001)
