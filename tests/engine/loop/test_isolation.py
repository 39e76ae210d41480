"""A fault in one request's own code fails that request alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from moemesh import MoemeshError
from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.pooling import PoolingRequest
from moemesh.engine.requests.speculation import Drafter
from moemesh.text.grammars.constraint import Constraint
from moemesh.text.streaming.stream import TextStream
from tests.support import wait_until

PROMPT = list(range(40))
OPTIONS = {"max_tokens": 12, "ignore_eos": True}


class Panic(BaseException):
    """As Rust code raises."""


def break_for(monkeypatch, victim, owner, method, error):
    """The method raises for the victim, and for its parts."""
    works = getattr(owner, method)
    parts = [getattr(victim, name, None) for name in ("text_stream", "constraint", "drafter")]

    def broken(self, *arguments, **options):
        if any(self is part for part in (victim, *parts)):
            raise error("no luck")
        return works(self, *arguments, **options)

    monkeypatch.setattr(owner, method, broken)


@pytest.mark.parametrize(
    ("owner", "method", "options", "error"),
    [
        (TextStream, "add", {}, OverflowError),
        (TextStream, "finish", {}, RecursionError),
        (Constraint, "accept", {"regex": "a+"}, Panic),
        (Constraint, "update", {"regex": "a{9}"}, Panic),
        (Drafter, "propose", {"speculate": True}, IndexError),
        (GenerationRequest, "on_activations", {"return_experts": True}, MemoryError),
        (PoolingRequest, "on_activations", None, MemoryError),
    ],
)
def test_the_neighbour_finishes_and_the_cache_stays(engine, monkeypatch, owner, method, options, error):
    want = engine.generate(PROMPT, **OPTIONS)
    engine.pause()
    with ThreadPoolExecutor() as pool:
        victim = pool.submit(engine.embed, [9]) if options is None else pool.submit(generate_three, engine, options)
        wait_until(lambda: engine.stats().waiting)
        break_for(monkeypatch, engine._core._worker.scheduler.sequences[0], owner, method, error)
        neighbour = pool.submit(engine.generate, PROMPT, **OPTIONS)
        wait_until(lambda: engine.stats().waiting == 2)
        engine.resume()
    assert isinstance(victim.exception(), MoemeshError) and isinstance(victim.exception().__cause__, error)
    assert neighbour.result() == want and engine._core._worker.problem is None
    assert engine.generate(PROMPT, max_tokens=1).cached_tokens == 32


def generate_three(engine, options):
    return engine.generate([9], max_tokens=3, **options)


def test_a_fault_while_aborting_one_request_spares_the_others_and_the_caller(engine, monkeypatch):
    engine.pause()
    with ThreadPoolExecutor() as pool:
        victim = pool.submit(engine.generate, [9])
        wait_until(lambda: engine.stats().waiting)
        break_for(monkeypatch, engine._core._worker.scheduler.sequences[0], TextStream, "finish", ValueError)
        neighbour = pool.submit(engine.generate, [8])
        wait_until(lambda: engine.stats().waiting == 2)
        engine.pause("abort")
        engine.resume()
    assert "ValueError: no luck" in str(victim.exception()) and neighbour.result().finish_reason == "abort"


def test_a_listener_that_always_raises_loses_only_its_own_request(engine):
    heard = []
    engine._core._worker.submit(
        engine._core._admission.continuations([[9]], {"max_tokens": 1}), lambda event: heard.append(event) / 0
    )
    assert engine.generate(PROMPT, **OPTIONS).completion_tokens == 12
    assert isinstance(heard[-1], MoemeshError) and engine._core._worker.problem is None


def test_callers_who_always_have_a_message_waiting_do_not_stop_the_steps(engine):
    """As several clients that score prompts do."""
    worker = engine._core._worker
    is_done = threading.Event()

    def post_again():
        if not is_done.is_set():
            worker._mailbox.post(post_again)

    with ThreadPoolExecutor() as pool:
        post_again()
        try:
            assert pool.submit(engine.generate, PROMPT, **OPTIONS).result(60).completion_tokens == 12
        finally:
            is_done.set()


def test_a_step_that_fails_under_a_pause_fails_its_requests_and_not_the_pause(engine, monkeypatch):
    worker = engine._core._worker
    stream = engine.stream([9], n=500, max_tokens=250, ignore_eos=True)
    next(stream)

    def pause_after_a_failure(function):
        with monkeypatch.context() as patch:
            patch.setattr(LaunchedStep, "read_tokens", lambda self: 1 / 0)
            return function()

    call = worker.call
    with monkeypatch.context() as patch:
        patch.setattr(worker, "call", lambda function: call(lambda: pause_after_a_failure(function)))
        engine.pause()
    engine.resume()
    with pytest.raises(MoemeshError, match="step failed"):
        list(stream)
    assert engine.generate([9], max_tokens=1).token_ids
