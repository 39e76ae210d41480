"""Prefixes that go to host memory and come back. tests/engine/scheduling has the rules for when they do."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from moemesh import CapacityError, InputError, MoemeshError
from moemesh.engine.cache.host_arrays import HostArrays
from moemesh.engine.planning.host_cache import plan_host_cache
from tests.engine.cache.evicting import evict_everything, held_up, spoil_devices, worker_of
from tests.model.heads import with_head
from tests.support import (
    MODELS,
    assert_close,
    load_tiny,
    no_compilations,
    other_weights,
    printed,
    random_adapter,
    random_placement,
    random_prompts,
    read_tensors,
    two_processes,
    wait_until,
)

SIZES = {"host_cache_tokens": 256, "cache_tokens": 256, "max_batch_tokens": 16, "max_sequences": 3, "one_bucket": True}
# The penalty reads the prefix's tokens from the devices, so the reply shows whether those came back too.
OPTIONS = {"max_tokens": 7, "logprobs": 20, "temperature": 1, "seed": 0, "repetition_penalty": 9, "ignore_eos": True}
PROMPT, *OTHERS = random_prompts([75, 100, 100, 100, 100])
slow = pytest.mark.slow
matrix = pytest.mark.matrix("pool")


def case(model, *marks, **arguments):
    named = [f"{name}={value}" for name, value in arguments.items()]
    return pytest.param(model, arguments, marks=marks, id="-".join([model, *named]))


EACH_KIND = [
    case("kimi_linear", slow),
    *(case(model, matrix) for model in ("gpt_oss_bf16", "deepseek_v32", "deepseek_v4")),
]
ROUND_TRIPS = [
    *EACH_KIND,
    case("granitemoe", matrix, devices=8, tp=4, cache_tokens=512),
    case("granitemoe", matrix, dtype="bfloat16"),
    case("granitemoe", matrix, cache_dtype="fp8"),
    case("granitemoe", matrix, devices=4, tp=4, cache_dtype="fp8"),  # two devices have each KV head
    case("deepseek_v3", matrix, devices=2, tp=2, cache_dtype="fp8"),
    case("glm5_next", matrix),
    case("nemotron_h", matrix, devices=2, tp=2),
    case("qwen3_next", matrix, devices=2, tp=2),
]


@pytest.fixture(scope="module")
def shared_engine():
    with load_tiny(**SIZES, lora_rank=4) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    shared_engine.flush_cache()
    yield shared_engine
    assert_pools_add_up(shared_engine)


def assert_pools_add_up(engine):
    worker = worker_of(engine)
    worker.call(worker.scheduler.check_integrity)
    stats = engine.stats()
    assert (stats.free_pages, stats.free_window_pages) == (stats.total_pages, stats.total_window_pages)


def assert_takes_the_planned_bytes(engine):
    programs = engine._core.programs
    sizes = {"window": engine._core.model.window, "step_tokens": 16, "sequences": 3}
    plan = plan_host_cache(SIZES["host_cache_tokens"], programs.state_buffers, programs.shape, **sizes)
    arrays = worker_of(engine).runner.host_store.arrays
    assert {kind: arrays[kind].nbytes for kind in arrays} == plan.bytes_by_kind


def reply(engine, prompt=PROMPT, **options):
    """The cached tokens, and all that the logits decide."""
    completion = engine.generate(prompt, **OPTIONS | options)
    return completion.cached_tokens, completion.logprobs


def move_to_host(engine, **options):
    """Leaves the prompt's prefix on the host alone. Returns the reply of a hit on the device."""
    reply(engine, **options)
    on_device = reply(engine, **options)
    evict_everything(engine)
    assert on_device[0] == 64 and not engine.stats().cached_pages
    return on_device


def check_round_trip(engine):
    next_turn = [*PROMPT, *engine.generate(PROMPT, **OPTIONS | {"max_tokens": 9}).token_ids, 1, 2, 3]
    for prompt in (next_turn, PROMPT):  # a recurrent model resumes the first inside a page
        replies = []
        for goes_to_host in (False, True):
            engine.flush_cache()
            engine.generate(PROMPT, **OPTIONS | {"max_tokens": 9})
            if goes_to_host:
                evict_everything(engine)
                spoil_devices(engine)
            before = engine.stats().host_cached_tokens
            replies.append(reply(engine, prompt))
            assert engine.stats().host_cached_tokens - before == replies[-1][0] * goes_to_host
        assert replies[0] == replies[1] and replies[0][0] >= 64


def check_slow_copy(engine):
    engine.flush_cache()
    on_device = move_to_host(engine)
    with ThreadPoolExecutor(1) as threads:
        with held_up("fetch") as has_begun:
            reader = threads.submit(reply, engine)
            assert has_begun.wait(60)
            second = engine._core.admit_prompts([PROMPT], OPTIONS)
            second.submit(lambda output: None)
            for other in OTHERS:
                engine.generate(other, max_tokens=2)
            second.cancel()
            stats = engine.stats()
            assert stats.cached_host_pages == stats.total_host_pages and not reader.done()
        assert reader.result() == on_device
    assert_pools_add_up(engine)


def check_nothing_survives(engine, change, moment):
    """`moment` is where the prefix is during the change."""
    engine.flush_cache()
    with ThreadPoolExecutor(1) as threads:
        if moment == "on the host":
            move_to_host(engine)
            change()
            reader = threads.submit(reply, engine)
        elif moment == "being saved":
            with held_up("finish_save"):
                move_to_host(engine)
                change()
            reader = threads.submit(reply, engine)
        else:
            move_to_host(engine)
            with held_up("fetch") as has_begun:
                reader = threads.submit(reply, engine)
                assert has_begun.wait(60)
                change()
        after_change = reader.result()
    engine.flush_cache()
    assert after_change == reply(engine) and after_change[0] == 0


MOMENTS = ["on the host", "being saved", "being fetched"]


@pytest.mark.parametrize(("model", "arguments"), ROUND_TRIPS)
def test_each_kind_of_cache_comes_back_bit_for_bit_and_never_stale(model, arguments):
    with load_tiny(model, **SIZES | arguments) as engine:
        check_round_trip(engine)
        assert_takes_the_planned_bytes(engine)
        if not arguments:
            check_slow_copy(engine)
            for moment in MOMENTS:
                check_nothing_survives(engine, engine.flush_cache, moment)
        assert_pools_add_up(engine)


@matrix
def test_a_drafter_guesses_as_well_after_its_cache_has_come_back():
    """The model is its own drafter, so every greedy guess is right unless its cache is wrong."""
    with load_tiny(**SIZES, speculate="draft", draft_model=MODELS / "granitemoe") as engine:
        check_round_trip(engine)
        evict_everything(engine)
        spoil_devices(engine)
        before = engine.stats()
        assert engine.generate(PROMPT, max_tokens=20, temperature=0, ignore_eos=True).cached_tokens == 64
        after = engine.stats()
    assert after.accepted_tokens - before.accepted_tokens == after.drafted_tokens - before.drafted_tokens > 0


@matrix
def test_a_recurrent_model_with_a_draft_head_comes_back_bit_for_bit(tmp_path):
    with load_tiny(with_head("qwen3_next", tmp_path), **SIZES, speculate="mtp") as engine:
        check_round_trip(engine)


def test_full_pages_come_back_bit_for_bit_and_compile_nothing_more(engine):
    check_round_trip(engine)
    with no_compilations(), patch("moemesh.engine.cache.host_arrays._has_pinned_memory", return_value=True):
        check_round_trip(engine)


def test_requests_run_while_a_prefix_comes_back_and_cannot_displace_it(engine):
    check_slow_copy(engine)


@pytest.mark.parametrize("moment", MOMENTS)
def test_nothing_survives_a_flush_or_a_change_of_weights(engine, moment):
    check_nothing_survives(engine, engine.flush_cache, moment)
    tensors = read_tensors(MODELS / "granitemoe")
    norms = {name: tensor for name, tensor in tensors.items() if "input_layernorm" in name}
    try:
        check_nothing_survives(engine, lambda: engine.update_weights(other_weights(norms, 0)), moment)
    finally:
        engine.update_weights(norms)


def test_a_prefix_does_not_cross_a_salt(engine):
    on_device = move_to_host(engine, cache_salt="one")
    assert [reply(engine)[0], reply(engine, cache_salt="two")[0]] == [0, 0]
    assert reply(engine, cache_salt="one") == on_device


@matrix
def test_a_prefix_does_not_cross_an_adapter_even_of_the_same_name(engine, tmp_path):
    first, second = (random_adapter(engine, tmp_path / str(seed), seed) for seed in (1, 2))
    engine.load_adapter("name", first)
    on_device = move_to_host(engine, adapter="name")
    assert reply(engine)[0] == 0
    assert reply(engine, adapter="name") == on_device

    evict_everything(engine)
    with ThreadPoolExecutor(1) as threads:
        with held_up("fetch") as has_begun:
            reader = threads.submit(reply, engine, adapter="name")
            assert has_begun.wait(60)
            engine.load_adapter("name", second)
        replaced = reader.result()
    engine.flush_cache()
    assert replaced == reply(engine, adapter="name") and replaced[0] == 0
    engine.unload_adapter("name")


def test_a_prefix_outlasts_a_rebalance(engine):
    move_to_host(engine)
    first_placement = engine.placement
    engine.rebalance(random_placement(engine, 0))
    assert reply(engine)[0] == 64
    engine.rebalance(first_placement)


def test_sleep_gives_back_the_memory(engine):
    store = worker_of(engine).runner.host_store
    on_device = move_to_host(engine)
    wait_until(lambda: store.arrays["page"].nbytes)
    engine.sleep()
    assert not store.arrays["page"].nbytes and not engine.stats().cached_host_pages
    engine.wake()
    assert reply(engine)[0] == 0
    evict_everything(engine)
    assert reply(engine) == on_device


@pytest.mark.parametrize("method", ["finish_save", "fetch"])
def test_a_copy_that_fails_is_a_failed_step_and_leaves_nothing_behind(engine, method):
    cold = reply(engine)
    with patch.object(HostArrays, method, side_effect=MemoryError("of a test")), ThreadPoolExecutor(1) as threads:
        with held_up(method):
            evict_everything(engine)
            reader = threads.submit(reply, engine)
            wait_until(lambda: worker_of(engine).scheduler.host_cache.restoring.total())
        with pytest.raises(MoemeshError, match="step failed: of a test"):
            reader.result()
    assert reply(engine) == cold
    evict_everything(engine)
    assert reply(engine)[0] == 64


def test_conversations_that_outgrow_the_devices_resume_from_the_host(engine):
    replies = [reply(engine, prompt) for prompt in OTHERS[:3]]
    assert [reply(engine, prompt)[0] for prompt in OTHERS[:3]] == [96] * 3
    assert [cached for cached, _ in replies] == [0] * 3 and engine.stats().host_cached_tokens


def test_sizes_that_cannot_work_are_refused():
    with pytest.raises(CapacityError, match=r"host_cache_tokens=2147483647 needs [\d.]+ GiB of memory on each host"):
        load_tiny(host_cache_tokens=2**31 - 1)
    with pytest.raises(InputError, match="needs prefix_cache"):
        load_tiny(host_cache_tokens=16, prefix_cache=False)


SCRIPT = f"""
import json, sys
from tests.support import load_tiny
hosts = dict(coordinator=sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))
engine = load_tiny(**{SIZES} | dict(devices=4, tp=TP, host_cache_tokens=2048, cache_tokens=512 // TP), **hosts)
prompts = {OTHERS}
turns = [engine.generate(prompts, **{OPTIONS}) for _ in range(2)]
logprobs = [[[step.logprob for step in each.logprobs] for each in turn] for turn in turns]
print(json.dumps([logprobs, engine.stats().host_cached_tokens]))
"""


@matrix
@pytest.mark.parametrize("tp", [2, 4], ids=["a row each", "one row"])
def test_each_of_two_processes_keeps_its_own_shards(tp):
    with two_processes(SCRIPT.replace("TP", str(tp))) as processes:
        (first, log), (_, second_log) = (process.communicate(timeout=400) for process in processes)
        assert [process.returncode for process in processes] == [0, 0], log
    (((cold, again), from_host),) = printed(first)
    assert_close(again, cold)
    assert from_host >= 96
    assert "Traceback" not in log + second_log
