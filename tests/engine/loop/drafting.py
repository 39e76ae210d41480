"""Ways to steer an engine's drafter, and to see what it guesses."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

from moemesh.engine.scheduling.sequences import Run
from moemesh.engine.step import draft_programs, drafting, programs
from tests.support import load_tiny

SMALL = {"max_batch_tokens": 16, "one_bucket": True}


class Depths:
    """In place of the engine's own choice, which depends on timing: these depths in turn, one for each step."""

    def __init__(self, *depths):
        self._depths = itertools.cycle(depths)
        self.depth = next(self._depths)

    def observe(self, launched, seconds):
        self.depth = next(self._depths)


def set_depths(engine, *depths):
    engine._core._worker.loop.depths = Depths(*depths)


@contextmanager
def proposals():
    """Gives a list of each run's tokens so far, with the guesses that follow them."""
    seen = []
    judge = Run.judge

    def recording(run, sampled):
        if run.count:
            seen.append((list(run.sequence.tokens), run.proposed))
        return judge(run, sampled)

    with patch.object(Run, "judge", recording):
        yield seen


class Scored(NamedTuple):
    """The logits from which a drafter drew one guess."""

    position: int  # of the guess
    index: int  # among those of its step
    logits: np.ndarray


@contextmanager
def scripted(model, token_ids, wrong_at=(), **arguments):
    """An engine that samples `token_ids` whatever its logits, and whose drafter guesses them but at some positions.

    Also gives the list of all that the drafter scores.
    """
    script = np.pad(token_ids, (0, 16))
    guesses = script.copy()
    guesses[list(wrong_at)] ^= 1
    scored = []
    tracing = {}
    sample = programs.sample
    guess_next = draft_programs.guess_next

    def sample_script(inputs, *rest):
        return sample(inputs, *rest)._replace(tokens=jnp.asarray(script, jnp.int32)[inputs.seq_lens])

    def note_guessing(drafter, model, state, guessing, *rest, **options):
        tracing["guessing"] = guessing
        return guess_next(drafter, model, state, guessing, *rest, **options)

    def record(made, depths, positions, logits):
        for row in np.flatnonzero(made < depths):
            scored.append(Scored(int(positions[row]), int(made), np.array(logits[row])))

    def guess_script(inputs, *rest):
        guessing = tracing["guessing"]
        jax.debug.callback(record, guessing.made, guessing.depths, inputs.seq_lens, inputs.logits)
        return sample(inputs, *rest)._replace(tokens=jnp.asarray(guesses, jnp.int32)[inputs.seq_lens])

    with (
        patch.object(programs, "sample", sample_script),
        patch.object(draft_programs, "guess_next", note_guessing),
        patch.object(drafting, "sample", guess_script),
        load_tiny(model, **SMALL | arguments) as engine,
    ):
        yield engine, scored
