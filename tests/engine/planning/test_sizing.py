import jax.numpy as jnp
import pytest

from moemesh import CapacityError
from moemesh.engine.planning.sizing import Limits, choose_sizes
from moemesh.files import read_json_object
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from moemesh.sharding.mesh import MeshShape
from tests.support import MODELS

GRANITE = MODELS / "granitemoe"


def test_a_gpus_cache_takes_what_the_weights_leave():
    config = read_json_object(GRANITE / "config.json") | {"max_position_embeddings": 10**6}
    model = build_model(Config(config), Target(jnp.bfloat16, MeshShape(4, tp=2)))
    sizes = choose_sizes(model, Limits(), 10**10, on_cpu=False)
    bytes_per_token = 2 * 2 * 10 * 2 + 4  # layers, a key and a value for one head, bfloat16; the token's id
    assert 0.90e10 < sizes.capacity.pages * 16 * bytes_per_token < 0.92e10
    with pytest.raises(CapacityError, match="each of the 4 devices"):
        choose_sizes(model, Limits(cache_tokens=10**9), 10**10, on_cpu=False)
