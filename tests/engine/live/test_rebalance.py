import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from moemesh import InputError, MoemeshError
from moemesh.convert import loader
from moemesh.engine.live.expert_mover import ExpertMover
from moemesh.engine.live.move_budget import bytes_of_one_expert
from moemesh.engine.loop.worker import Worker
from moemesh.sharding import device_loads, utilization
from tests.engine.live.conftest import MESH
from tests.support import (
    ADAPTERS,
    FIXTURES,
    MODELS,
    assert_close,
    assert_matches_reference,
    expected,
    load_tiny,
    no_compilations,
    random_adapter,
    random_placement,
    read_tensors,
    wait_until,
)

LONG = {"max_tokens": 100, "ignore_eos": True, "logprobs": 5}


def test_the_counts_and_each_tokens_experts_are_those_of_transformers(engine, tmp_path):
    tokens = expected("granitemoe")["token_ids"]
    routes = np.load(ADAPTERS / "routes.npy")
    engine.rebalance(random_placement(engine, 0))
    engine.start_expert_record()
    assert (np.sort(engine.generate(tokens, max_tokens=1, return_experts=True).experts) == np.sort(routes)).all()
    engine.stop_expert_record()
    want = [np.bincount(layer.ravel(), minlength=10).tolist() for layer in routes.swapaxes(0, 1)]
    assert engine.expert_load(reset=True).tolist() == want and not engine.expert_load().any()
    engine.generate([5], max_tokens=1)
    engine.dump_expert_record(tmp_path / "load.json")
    assert json.loads((tmp_path / "load.json").read_text())["logical_count"] == want
    assert all(0.25 <= engine.stats().utilization[steps] < 1 for steps in (10, 100, 1000))


def test_a_rebalance_evens_the_load_and_a_second_moves_nothing(engine):
    engine.rebalance(random_placement(engine, 1))
    engine.generate([[7] * 40, [9] * 40], max_tokens=1)
    with no_compilations():
        first = engine.rebalance()
        second = engine.rebalance()
    assert first.utilization_before + 0.1 < first.utilization_after == second.utilization_before
    assert first.moved_slots and not second.moved_slots
    assert_matches_reference(engine, "granitemoe")


@pytest.mark.slow
def test_twenty_placements_in_the_middle_of_a_reply_with_scales_and_an_adapter(tmp_path):
    with load_tiny("deepseek_v3_fp8", **MESH | {"max_batch_tokens": 1}) as engine:
        engine.load_adapter("x", random_adapter(engine, tmp_path, 0))
        want = engine.generate([5, 6], adapter="x", **LONG)
        got = []
        stream = engine.stream([5, 6], adapter="x", **LONG)
        engine._core._worker.loop.after_step = lambda: setattr(engine._core._worker.pause_state, "is_paused", True)
        for seed in range(20):
            engine.resume()
            got += next(stream).logprobs
            assert engine.rebalance(random_placement(engine, seed)).moved_slots and engine.stats().running
        engine._core._worker.loop.after_step = lambda: None
        engine.resume()
        got += [delta.logprobs[0] for delta in stream]
    assert_close([[*step.top.values()] for step in got], [[*step.top.values()] for step in want.logprobs])


def chunks_moved(engine, monkeypatch, seed, *, after=lambda: None, **policy):
    """Rebalances at random under a policy. Gives each chunk's layers, and the most slots that a device changed."""
    rebalancer = engine._core._rebalancer
    commit = Worker.commit
    chunks = []

    def note(worker, apply):
        before = engine.placement.physical_to_logical
        done = commit(worker, apply)
        table = engine.placement.physical_to_logical
        if (table != before).any():
            filled = ((table != before) & (table >= 0)).reshape(len(table), 4, -1)
            chunks.append((np.flatnonzero((table != before).any(1)).tolist(), filled.sum((0, 2)).max()))
            after()
        return done

    placement = random_placement(engine, seed)
    with monkeypatch.context() as patch:
        patch.setattr(rebalancer, "_policy", replace(rebalancer._policy, **policy))
        patch.setattr(Worker, "commit", note)
        engine.rebalance(placement)
    assert engine.placement == placement
    return chunks


def test_a_step_runs_between_any_two_chunks(engine, monkeypatch):
    move = ExpertMover.move_layer
    steps = []
    monkeypatch.setattr(
        ExpertMover, "move_layer", lambda *own: steps.append(engine._core._worker.loop.steps) or move(*own)
    )
    next(stream := engine.stream([5], n=50, **LONG))
    engine.rebalance(random_placement(engine, 2))
    stream.close()
    assert len(set(steps)) == len(steps) > 2


def test_the_model_is_whole_after_each_part_of_a_layer_with_its_adapter(engine, monkeypatch, tmp_path):
    engine.load_adapter("x", random_adapter(engine, tmp_path, 0))
    want = engine.logits([5, 6, 7, 8] * 3, adapter="x")

    def check():
        assert_close(engine.logits([5, 6, 7, 8] * 3, adapter="x"), want)

    chunks = chunks_moved(engine, monkeypatch, 3, after=check, bytes_per_step=1)
    assert len(chunks) > 4 and all(len(layers) == 1 and slots <= 2 for layers, slots in chunks)


def test_the_budgets_in_bytes_and_in_layers_both_bound_a_chunk(engine, monkeypatch):
    tensors = read_tensors(MODELS / "granitemoe")
    experts = [tensor for name, tensor in tensors.items() if "layers.0." in name and "put_linear" in name]
    expert_bytes = 4 * sum(tensor[0].size for tensor in experts)  # in float32
    assert bytes_of_one_expert(engine.model, lora_rank=0) == [expert_bytes] * 2
    factor_bytes = 4 * 8 * 3 * (40 + 24)  # of rank 8, for three matrices between these widths
    assert bytes_of_one_expert(engine.model, lora_rank=8) == [expert_bytes + factor_bytes] * 2

    chunks = chunks_moved(engine, monkeypatch, 4, bytes_per_step=3 * expert_bytes, layers_per_step=2)
    assert len(chunks) > 2 and max(slots for _, slots in chunks) in (2, 3)
    assert [layers for layers, _ in chunks_moved(engine, monkeypatch, 5, bytes_per_step=2**40)] == [[0], [1]]
    assert [layers for layers, _ in chunks_moved(engine, monkeypatch, 6, layers_per_step=2)] == [[0, 1]]
    assert_matches_reference(engine, "granitemoe")


@pytest.mark.parametrize("bytes_per_step", [None, 1])
def test_the_automatic_budget_gives_way_to_a_change_that_waits(engine, monkeypatch, bytes_per_step):
    gate = engine._core._worker.sleep_gate
    sleeps = []

    def ask_for_a_sleep():
        if not sleeps:
            sleeps.append(pool.submit(engine.sleep))
            wait_until(lambda: gate.has_several_callers)

    with ThreadPoolExecutor() as pool:
        seed = 8 if bytes_per_step is None else 9
        chunks = chunks_moved(engine, monkeypatch, seed, after=ask_for_a_sleep, bytes_per_step=bytes_per_step)
        sleeps[0].result()
    engine.wake()
    assert [layers for layers, _ in chunks] == [[0], [0], [1]] if bytes_per_step is None else len(chunks) > 4
    assert_matches_reference(engine, "granitemoe")


def test_large_experts_are_loaded_into_memory_where_they_move_with_no_copy(engine, monkeypatch):
    def addresses():
        stacks = [weight.get_value() for weight in engine._core._worker.weights._mover.weights]
        return [shard.data.unsafe_buffer_pointer() for stack in stacks for shard in stack.addressable_shards]

    placement = random_placement(engine, 7)
    monkeypatch.setattr(loader, "LARGE_SHARD_BYTES", 0)
    engine.update_weights(MODELS / "granitemoe")
    loaded = addresses()
    assert engine.rebalance(placement).moved_slots and addresses() == loaded
    assert_matches_reference(engine, "granitemoe")


def test_automatic_rebalancing_reports_a_failure_and_tries_again(monkeypatch):
    policy = {"enable_eplb": True, "eplb_rebalance_num_iterations": 5}
    with load_tiny(**MESH, **policy) as engine:
        start = engine.placement
        with monkeypatch.context() as patch:
            patch.setattr(ExpertMover, "move_layer", lambda *_: 1 / 0)
            assert_matches_reference(engine, "granitemoe")
            wait_until(lambda: engine.stats().rebalance_error)
            with pytest.raises(MoemeshError, match="moving experts failed: division by zero"):
                engine.rebalance()
        assert engine.placement == start
        wait_until(lambda: engine.generate([7] * 30, max_tokens=1) and engine.stats().rebalances)
        assert engine.placement != start and engine.stats().rebalance_error is None
        assert_matches_reference(engine, "granitemoe")
    with load_tiny(**MESH, **policy, eplb_min_rebalancing_utilization_threshold=0.25) as engine:
        assert_matches_reference(engine, "granitemoe")
        assert engine.placement == start


def test_loading_with_a_version_1_record_plans_from_it():
    path = FIXTURES / "formats" / "expert-load-v1.json"
    with load_tiny("qwen3_moe", **MESH, placement=path) as engine:
        load = np.array(json.loads(path.read_text())["logical_count"])[[1, 2, 4]]
        assert utilization(device_loads(load, engine.placement, 4)) > 0.9 and not engine.rebalance(path).moved_slots
    with pytest.raises(InputError, match="the load record has 5 layers"):
        load_tiny(placement=path)


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_pausing(engine, mode):
    want = engine.generate([5], max_tokens=60, ignore_eos=True)
    stream = engine.stream([5], n=40, max_tokens=60, ignore_eos=True)
    next(stream)
    engine.pause(mode)
    stats = engine.stats()
    assert (stats.free_pages == stats.total_pages) == (mode != "in_place") and stats.is_paused
    with ThreadPoolExecutor() as pool:
        later = pool.submit(engine.generate, [5], max_tokens=1)
        wait_until(lambda: engine.stats().waiting > stats.waiting)
        assert engine.stats().steps == stats.steps
        engine.resume()
        first = next(delta.completion for delta in stream if delta.completion)
        stream.close()
        assert later.result().token_ids == want.token_ids[:1]
    assert first.finish_reason == "abort" if mode == "abort" else first.token_ids == want.token_ids
