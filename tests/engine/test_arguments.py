import pytest

import moemesh
from moemesh import InputError
from moemesh.engine import default_engine
from moemesh.engine.arguments import EngineArgs
from tests.cli.parsing import meaning


@pytest.mark.parametrize(
    ("flags", "way", "most"),
    [
        ("", "ngram", 0),
        ("--speculate", "ngram", 15),
        ("--speculate 7", "ngram", 7),
        ("--speculate ngram --draft-tokens 2", "ngram", 2),
        ("--speculate mtp", "mtp", 3),
        ("--speculate draft --draft-model small", "draft", 5),
    ],
)
def test_the_way_to_guess_and_its_depth(flags, way, most):
    args = EngineArgs.from_keywords("model", meaning(flags))
    assert (args.speculation, args.most_draft_tokens) == (way, most)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"speculate": "eagle"}, "one of ngram, mtp, draft, or a number"),
        ({"speculate": "draft"}, "needs draft_model"),
        ({"draft_model": "small"}, 'needs speculate="draft"'),
        ({"speculate": 7, "draft_tokens": 3}, "needs the way to guess by name"),
        ({"speculate": "mtp", "draft_tokens": 0}, "from 1 to 63"),
        ({"host_cache_tokens": 64, "prefix_cache": False}, "needs prefix_cache"),
    ],
)
def test_a_bad_combination_is_refused_before_the_model_is_looked_for(arguments, cause):
    with pytest.raises(InputError, match=cause):
        moemesh.load("nowhere", **arguments)


def test_a_way_to_guess_goes_to_load_and_not_to_a_request(engine, monkeypatch):
    loads = []
    monkeypatch.setattr(default_engine, "_kept", [])
    monkeypatch.setattr(default_engine, "load", lambda model, **arguments: loads.append(arguments) or engine)
    for speculate in "mtp", "mtp", 3:
        moemesh.generate([5], speculate=speculate, max_tokens=1)
    assert loads == [{"speculate": "mtp"}, {}]
    with pytest.raises(InputError, match="is an argument of load"):
        engine.generate([5], speculate="mtp")
