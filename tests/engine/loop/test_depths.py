"""The engine under its depth policy, with the steps' times replaced by those of a known cost."""

import pytest

from moemesh.engine.loop.depths import Depths
from tests.engine.loop.scripted_drafter import MOST_GUESSES, scripted

PROMPT = [5] * 9  # which the tiny model follows with one token over and over, so that n-grams find one guess at a time
OPTIONS = {"max_tokens": 120, "ignore_eos": True}


class PricedDepths(Depths):
    forced = None

    def __init__(self, engine, price):
        super().__init__(engine._core._worker.scheduler, engine._core._worker.runner)
        self._price = price  # of a guess, in plain steps

    def observe(self, launched, seconds):
        super().observe(launched, 1 + self._price * sum(run.count for batch in launched.step for run in batch.runs))


def guesses_kept(engine, monkeypatch, price, want, **options):
    worker = engine._core._worker
    before = engine.stats()
    with monkeypatch.context() as patch:
        patch.setattr(worker.loop, "depths", PricedDepths(engine, price))
        assert engine.generate(PROMPT, **OPTIONS, **options) == want
        return engine.stats().accepted_tokens - before.accepted_tokens


@pytest.mark.parametrize(("price", "least", "most"), [(0.05, 50, 60), (3, 1, 25)])
def test_ngrams_are_guessed_only_while_they_pay(engine, monkeypatch, price, least, most):
    want = engine.generate(PROMPT, **OPTIONS)
    assert least <= guesses_kept(engine, monkeypatch, price, want, speculate=True) <= most


@pytest.mark.parametrize(("price", "least", "most"), [(0.05, 70, 120), (3, 1, 10)])
def test_a_drafter_guesses_only_while_it_pays(engine, monkeypatch, price, least, most):
    want = engine.generate(PROMPT, **OPTIONS)
    with scripted(engine, [PROMPT], [want], right=MOST_GUESSES):
        assert least <= guesses_kept(engine, monkeypatch, price, want) <= most
