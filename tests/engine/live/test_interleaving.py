import pytest

from tests.engine.live.conftest import MESH
from tests.engine.live.interleaving import AGENT_REQUESTS, FP8_TOLERANCE, fresh_replies, interleave
from tests.support import TOLERANCE, load_tiny, two_processes


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    return folder, fresh_replies(folder)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_in_one_process(engine, fresh, seed):
    interleave(engine, *fresh, seed, actions=100)


@pytest.mark.parametrize(
    ("speculate", "cache_dtype"),
    [
        pytest.param("draft", "fp8", marks=pytest.mark.slow),
        pytest.param("draft", "auto", marks=pytest.mark.matrix("pool")),
        pytest.param("ngram", "fp8", marks=pytest.mark.matrix("pool")),
    ],
)
def test_with_speculation_and_a_cache_that_spills_to_the_host(tmp_path, speculate, cache_dtype):
    """The draft model has the first weights, so it is right until an update or an adapter, and then seldom."""
    replies = fresh_replies(tmp_path, AGENT_REQUESTS, cache_dtype=cache_dtype)
    model = tmp_path / "0"
    guessing = {"speculate": speculate, "draft_model": model if speculate == "draft" else None}
    caches = {"cache_dtype": cache_dtype, "cache_tokens": 640, "host_cache_tokens": 2048}
    tolerance = FP8_TOLERANCE if cache_dtype == "fp8" else TOLERANCE
    with load_tiny(model, one_bucket=True, **MESH | {"max_batch_tokens": 16}, **guessing, **caches) as engine:
        engine.warm_up()
        interleave(engine, tmp_path, replies, seed=0, actions=150, requests=AGENT_REQUESTS, tolerance=tolerance)
        stats = engine.stats()
    assert stats.host_cached_tokens and stats.drafted_tokens > stats.accepted_tokens > 0


@pytest.mark.slow
def test_across_two_processes(fresh):
    folder, replies = fresh
    script = f"""
import sys
import pytest
from tests.engine.live.interleaving import interleave, load_tiny
from tests.engine.live.test_adapter_arrays import SAMPLE, TARGETS, Lora, assert_matches_peft, random_lora
hosts = dict(coordinator=sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
with load_tiny(**{MESH}, **hosts) as engine:
    engine.warm_up()
    with pytest.raises(Exception, match="not a folder"):
        engine.update_weights("/missing")
    interleave(engine, {str(folder)!r}, {replies}, seed=0, actions=60)
    engine.update_weights({str(folder / "0")!r})  # PEFT's logits are for these, and it may have ended on the others

    lora = Lora(engine, rank=2, targets=TARGETS)
    engine.load_adapter("arrays", lora.adapter(lora.init()))
    engine.load_adapter("arrays", lora.adapter(random_lora(lora, 0)))
    assert_matches_peft(engine, "arrays", SAMPLE)
"""
    with two_processes(script) as processes:
        logs = [process.communicate(timeout=500)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], logs
