"""A drafter that knows the replies, and so can have any number of its guesses kept."""

import itertools
import random
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from moemesh.engine.loop.verifier import Drafted, Verifier
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.sampling_settings import SETTINGS_DTYPE
from moemesh.sharding.mesh import owned, put

MOST_GUESSES = 3


class ScriptedDrafter:
    """It also chooses the depths, and asserts what `Accepted` promises. Unlike a real one, it waits for the devices.

    Args:
        texts: each prompt with its reply, by the length of the prompt.
        right: how many guesses in a row are right; by default any number.
        depths: one for each step, in a cycle.
    """

    most_guesses = MOST_GUESSES

    def __init__(self, programs, texts, right=None, depths=(MOST_GUESSES,)):
        self.runs = []  # a dict for each step, with the `Run` of each request that has one
        self._programs = programs
        self._texts = texts
        self._right = right
        self._random = random.Random(0)
        self._depths = itertools.cycle(depths)
        self.depth = next(self._depths)

    @property
    def kept(self):
        return [run.kept for step in self.runs for run in step.values() if run.count and run.kept is not None]

    def observe(self, launched, seconds):
        self.runs.append({run.sequence: run for batch in launched.step for run in batch.runs})
        self.depth = next(self._depths)

    def warm_up(self, buckets):
        pass

    def feeds(self, step, *, resolves_runs):
        return []

    def draft(self, bucket, order, state, guesses, step):
        rows = self._programs.shape.rows
        table = np.array(guesses).reshape(rows, -1, MOST_GUESSES)
        for row in range(rows):
            inputs = bucket.unpack(np.asarray(step.packed)[row])
            next_tokens, is_kept, entries, depths = (np.asarray(array)[row] for array in step.accepted)
            assert depths.max() <= order.depth
            for entry, own_depth in zip(entries[depths > 0], depths, strict=False):
                assert is_kept[entry]
                first = inputs.query_starts[entry]
                following = next_tokens[first : first + inputs.query_lens[entry]].tolist()
                guessed = self._guess(inputs.settings[entry], inputs.seq_lens[entry], following)
                table[row, inputs.request_slots[entry], :own_depth] = guessed[:own_depth]

        table = table.reshape(guesses.shape)
        return Drafted(state, owned(put(table, guesses.sharding)), put(table, self._programs.for_host))

    def _guess(self, settings, position, following):
        text = self._texts[settings.view(SETTINGS_DTYPE)["prompt_length"].item()]
        assert position >= len(text) or following == text[position + 1 - len(following) : position + 1]
        guessed = [*text[position + 1 :], *[0] * MOST_GUESSES][:MOST_GUESSES]
        right = self._random.randint(0, MOST_GUESSES) if self._right is None else self._right
        if right < MOST_GUESSES:
            guessed[right] ^= 1  # those after it stay right, and must be rejected all the same
        return guessed


@contextmanager
def scripted(engine, prompts, completions, **script):
    """Gives an engine a `ScriptedDrafter` that knows these replies. No two prompts may have one length."""
    worker = engine._core._worker
    runner = worker.runner
    texts = {len(prompt): prompt + done.token_ids for prompt, done in zip(prompts, completions, strict=True)}
    drafter = ScriptedDrafter(runner.compiler.programs, texts, **script)

    def use(verifier, depths):
        worker.loop.finish_step_in_flight()
        runner.verifier = verifier
        worker.loop.depths = depths
        for row in worker.scheduler.rows:
            row.runs.depth = None

    usual = runner.verifier, worker.loop.depths
    worker.call(lambda: use(Verifier(runner.compiler, drafter), drafter))
    try:
        with patch.object(GenerationRequest, "most_guesses", property(lambda self: MOST_GUESSES * self.may_guess)):
            yield drafter
    finally:
        worker.call(lambda: use(*usual))
