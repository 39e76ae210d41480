import random

import numpy as np
import pytest

from tests.text.kimi_vocabulary import SMALL
from tests.text.replies import NAMES, TOOLS, allowed, constrain, tokenizer_for


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "answer", [{"must_call": True}, {"strict_tools": frozenset(TOOLS)}], ids=["forced", "triggered"]
)
def test_masks_ahead_are_those_of_plain_decoding_and_leave_no_trace(tmp_path, name, answer):
    tokenizer = tokenizer_for(name, "special", tmp_path)
    start = constrain(tokenizer, TOOLS, thinks=True, **answer)
    choose = random.Random(0)
    plain = start.copy()
    tokens = []
    masks = [plain.banned]
    while len(tokens) < 150:  # a random reply, in which markers are likelier
        options = [int(token) for token in allowed(plain) if token not in tokenizer.eos_token_ids]
        if not options:
            break
        (token,) = choose.choices(options, [30 if token >= len(SMALL) else 1 for token in options])
        if plain.accept(token):
            break
        plain.update()
        tokens.append(token)
        masks.append(plain.banned)

    guessing = start.copy()
    done = 0
    while done < len(tokens):
        assert np.array_equal(guessing.banned, masks[done])
        guessing.look_ahead([int(choose.choice(allowed(guessing))), *choose.choices(tokens, k=2)])
        guesses = tokens[done : done + choose.randint(1, 4)]
        assert guessing.look_ahead(guesses) == len(guesses)
        assert np.array_equal(guessing.banned_ahead, masks[done + 1 : done + 1 + len(guesses)])
        for token in guesses[: choose.randint(1, 4)]:
            guessing.accept(token)
            done += 1
        guessing.update()
    assert guessing.can_look_ahead
