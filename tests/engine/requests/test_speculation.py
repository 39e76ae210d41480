import pytest

from moemesh.engine.requests.speculation import CopyOdds, Drafter
from tests.support import assert_close


def test_guesses_grow_with_a_copy_and_pick_up_after_an_edit():
    tokens = list(range(100, 130))
    guesses = []
    drafter = Drafter(tokens, longest=5, odds=CopyOdds())
    for token in [*range(100, 108), 7, *range(109, 114)]:
        tokens.append(token)
        guesses.append(drafter.propose())
    assert [len(own) for own in guesses] == [0, 0, 0, 3, 4, 5, 5, 5, 0, 0, 0, 0, 3, 4]
    assert (guesses[3], guesses[-1]) == ([104, 105, 106], [114, 115, 116, 117])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 0}, {"frequency_penalty": 0.2}], ids=str)
def test_guessing_changes_no_output(engine, sampling):
    prompts = [[5] * 9, [7, 7, 7, 7, 8] * 4]
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 0, **sampling}
    want = engine.generate(prompts, **options)
    before = engine.stats()
    got = engine.generate(prompts, speculate=True, **options)
    after = engine.stats()
    for ours, plain in zip(got, want, strict=True):
        assert ours.token_ids == plain.token_ids
        assert_close([step.logprob for step in ours.logprobs], [step.logprob for step in plain.logprobs])
    accepted = after.accepted_tokens - before.accepted_tokens
    drafted = after.drafted_tokens - before.drafted_tokens
    assert 0 < accepted <= drafted and (accepted < drafted or not sampling)
