"""The calls by which a server drives the engine."""

import weakref
from queue import SimpleQueue

import pytest

from moemesh.engine.engine import core_of

PROMPTS = [[5, 6, 7], [8]]


@pytest.fixture
def core(engine):
    yield core_of(engine)
    engine.resume()


def test_a_group_runs_once_it_is_submitted_and_gives_what_generate_gives(engine, core):
    group = core.admit_prompts(PROMPTS, {"max_tokens": 3})
    assert [request.tokens for request in group.requests] == PROMPTS
    assert core.stats().running + core.stats().waiting == 0

    outputs = SimpleQueue()
    group.submit(outputs.put)
    deltas = sorted([outputs.get(timeout=60) for _ in PROMPTS], key=lambda delta: delta.index)
    assert [delta.completion for delta in deltas] == engine.generate(PROMPTS, max_tokens=3)


def test_an_abort_is_answered_and_a_cancel_is_not(core):
    aborted = core.admit_prompts(PROMPTS[:1], {})
    cancelled = core.admit_prompts(PROMPTS[1:], {})
    outputs = []
    core.pause("in_place")
    aborted.submit(outputs.append)
    cancelled.submit(outputs.append)
    assert core.load_snapshot().waiting_uncached_tokens == 4

    aborted.abort()
    cancelled.cancel()
    assert core.stats().waiting == 0
    assert [delta.finish_reason for delta in outputs] == ["abort"]


def test_a_stream_keeps_the_core_alive(engine, core):
    """The engine's thread stops when the core is collected, so `load(...).stream(...)` depends on this."""
    twin = object.__new__(type(core))
    vars(twin).update(vars(core))
    reference = weakref.ref(twin)
    stream = type(engine)(twin).stream(PROMPTS[0], max_tokens=2)
    del twin
    assert reference() is not None
    assert list(stream)[-1].completion.completion_tokens == 2
    assert reference() is None
