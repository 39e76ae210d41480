"""Runs of guesses against plain decoding: under grammars and bans, and wherever in a run the reply ends."""

import itertools
import threading
import time

import pytest

from moemesh.engine.requests.speculation import Drafter
from moemesh.text.grammars.constraint import Constraint
from tests.schemas import WEATHER
from tests.support import assert_close

MESSAGES = [{"role": "user", "content": "Hello"}]
WANDER = {"temperature": 1, "seed": 0, "logprobs": 1}
SCHEMA = WEATHER["function"]["parameters"]


@pytest.fixture
def compare(engine, monkeypatch):
    """Makes a call plainly, and then with guesses that are that very reply, in runs of each length."""

    def run(call, depths=(1, 2, 3, 4), wrong_every=0):
        want = call()
        guesses = [*want.token_ids, 5, 5, 5, 5]
        if wrong_every:  # with tokens that the grammar allows, and others
            guesses = [token + (place % wrong_every == 1) for place, token in enumerate(guesses)]

        def propose(self):
            done = len(self._tokens) - want.prompt_tokens
            return guesses[done : done + self._longest]

        monkeypatch.setattr(Drafter, "propose", propose)
        before = engine.stats()
        for depth in depths:
            got = call(speculate=depth)
            assert_close([step.logprob for step in got.logprobs], [step.logprob for step in want.logprobs])
            for name in "token_ids", "text", "reasoning", "reasoning_tokens", "finish_reason", "stop":
                assert getattr(got, name) == getattr(want, name), (name, depth)
            assert [call.arguments for call in got.tool_calls] == [call.arguments for call in want.tool_calls]
        return want, engine.stats().accepted_tokens - before.accepted_tokens

    return run


@pytest.mark.parametrize(("form", "wrong_every"), [("schema", 3), ("tool", 0)])
def test_reasoning_ends_and_a_call_starts_anywhere_in_a_run(engine, compare, monkeypatch, form, wrong_every):
    start, end = (engine.tokenizer.encode(marker, markers=True)[0] for marker in ("<think>", "</think>"))
    monkeypatch.setattr(engine.tokenizer, "encode_chat", lambda *_: [5, start])
    asked = {"json_schema": SCHEMA} if form == "schema" else {"tools": [WEATHER], "tool_choice": "weather"}
    options = WANDER | {"temperature": 10, "logit_bias": {end: 35}, "max_tokens": 70}
    want, accepted = compare(lambda **more: engine.chat(MESSAGES, **asked, **options, **more), wrong_every=wrong_every)
    assert want.reasoning and (want.text if form == "schema" else want.tool_calls)
    assert accepted > want.completion_tokens


def test_every_kind_of_end_comes_anywhere_in_a_run(engine, compare):
    options = WANDER | {"regex": "[A-Z]{20,}", "max_tokens": 14, "temperature": 50}
    free = engine.generate("a", **options)
    ends = {"stop": free.text[8:10]}, {"max_tokens": 9}, {"regex": "[A-Z]{9}"}
    late_end = {
        "regex": "[A-Z]+",
        "logit_bias": {0: 100},
        "min_tokens": 9,
        "temperature": 1,
        "suppress_tokens": free.token_ids[2:6],
    }
    for end in *ends, late_end:
        want, accepted = compare(lambda end=end, **more: engine.generate("a", **options | end, **more))
        assert 4 < want.completion_tokens <= 10 and accepted > 4


def test_a_grammar_that_cannot_be_rolled_back_goes_on_without_guesses(engine, compare):
    grammar = 'start: word "!" /[0-9]{5}/\nword[max_tokens=12]: /[a-z]*/'
    want, accepted = compare(lambda **more: engine.generate("a", grammar=grammar, **WANDER, **more), depths=[3])
    assert want.finish_reason == "stop" and accepted <= 3


def test_a_guess_that_leads_nowhere_fails_nothing(engine, monkeypatch):
    monkeypatch.setattr(Drafter, "propose", lambda self: engine.tokenizer.encode("bc"))
    grammar = 'start: "aaa" ("bc" <[0]> "c" | "ddd")'  # that token ends replies, so the grammar cannot have it
    reply = engine.generate("a", grammar=grammar, logit_bias={engine.tokenizer.encode("d")[0]: 100}, speculate=2)
    assert reply.text == "aaaddd"


def test_slow_masks_of_guesses_move_off_the_engines_thread(engine, compare, monkeypatch):
    find_banned = Constraint._find_banned
    slow_masks = itertools.count()

    def slow(self, error):
        if getattr(self, "_spare", None) and threading.current_thread().name == "moemesh-engine":
            next(slow_masks)
            until = time.thread_time() + 0.05
            while time.thread_time() < until:
                pass
        return find_banned(self, error)

    monkeypatch.setattr(Constraint, "_find_banned", slow)
    compare(lambda **more: engine.generate("a", regex="[a-z]{14}", **WANDER, **more), depths=[4])
    assert next(slow_masks) == 1
