"""What the engine is told by each family's blocks."""

import functools
import operator

import jax
import pytest

from moemesh.files import read_json_object
from moemesh.model.cache import PAGE_SIZE, Capacity
from moemesh.model.config import Config
from moemesh.model.families import build_model
from moemesh.model.weights import Target
from tests.support import MODELS


def build(name):
    return build_model(Config(read_json_object(MODELS / name / "config.json")), Target())


@pytest.mark.parametrize("name", sorted(path.name for path in MODELS.iterdir()))
def test_a_mixer_declares_the_kinds_of_cache_that_it_keeps(name):
    """The prefix cache would rewind a state that was not declared."""
    for mixer in build(name).mixers:
        buffers = jax.tree.leaves(mixer.cache_buffers(Capacity(1, PAGE_SIZE, 1, PAGE_SIZE)))
        assert functools.reduce(operator.or_, [buffer.kind for buffer in buffers]) == mixer.cache_kind


def test_only_an_indexer_limits_the_tokens_that_are_seen():
    index_topk = read_json_object(MODELS / "glm5_next" / "config.json")["text_config"]["index_topk"]
    kda, sparse = build("glm5_next").mixers
    (dense,) = build("deepseek_v3").mixers

    assert [mixer.has_indexer for mixer in (kda, sparse, dense)] == [False, True, False]
    assert [sparse.tokens_seen(length) for length in (3, 10_000)] == [3, index_topk]
    assert dense.tokens_seen(10_000) == 10_000
