"""Tells `DepthPolicy` what each step cost and gained, and carries out its choice for the steps to come."""

from collections import Counter
from operator import attrgetter

from moemesh.engine.loop.launched_step import LaunchedStep
from moemesh.engine.loop.model_runner import ModelRunner
from moemesh.engine.requests.depth import DepthPolicy
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.guess_choices import DrafterOdds, Offers
from moemesh.engine.requests.request import Request
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.scheduling.sequences import Run

RECOUNT_STEPS = 16  # after which the running requests are asked again how far they may guess


class Depths:
    """Sets a drafter's depth, or cuts the guesses that requests have found by n-grams."""

    forced: int | None = None  # a depth in place of the policy's, for tests and benchmarks, which cannot go by times

    def __init__(self, scheduler: Scheduler[Request], runner: ModelRunner) -> None:
        self._chosen = 0  # the policy's latest depth
        self._scheduler = scheduler
        self._runner = runner
        self._policy = DepthPolicy()
        self._odds = DrafterOdds()
        self._last_passes = 0
        self._programs = 0  # that had been compiled by the last step
        self._is_warm = False  # whether none was compiled in that step, for the one that followed
        self._limits: Counter[int] = Counter()  # the running requests, by their most guesses
        self._steps_to_recount = 0

    @property
    def depth(self) -> int:
        """The most guesses of a sequence in the next step."""
        return self._chosen if self.forced is None else self.forced

    def observe(self, launched: LaunchedStep, seconds: float) -> None:
        """Takes a step that has been processed, and chooses anew."""
        drafter = self._runner.verifier.drafter
        if drafter is None and not any(batch.chunks for batch in launched.step):
            return  # a request that guesses by n-grams is never in a decode batch
        running = self._scheduler.running
        if not running:
            return
        runs = [run for batch in launched.step for run in batch.runs]
        passes = max((run.depth for run in runs), default=0)
        guesses = sum(run.count for run in runs)
        kept = sum(run.kept or 0 for run in runs)
        is_timed = self._is_warm_decode(launched)
        if is_timed and passes and not self._last_passes:
            self._policy.observe_restart(len(running), passes, seconds)
        is_steady = passes == self._last_passes  # or it verified the guesses of one depth, and drafted another
        self._policy.observe(len(running), guesses, passes, kept, seconds if is_timed and is_steady else None)
        self._last_passes = passes

        if drafter is None:
            self._cut_drafts(launched, len(running))
        else:
            self._choose_depth(runs, running, drafter.most_guesses)

    def _is_warm_decode(self, launched: LaunchedStep) -> bool:
        """Whether a step only decoded, with programs that had run before."""
        programs = len(self._runner.compiler.compiled)
        was_warm = self._is_warm
        self._is_warm = programs == self._programs
        self._programs = programs
        only_decodes = all(chunk.stop - chunk.start == 1 for batch in launched.step for chunk in batch.chunks)
        return was_warm and self._is_warm and only_decodes

    def _choose_depth(self, runs: list[Run[Request]], running: list[Request], most: int) -> None:
        # A guess that could not be kept, such as one that a grammar forbids, counts as a miss.
        self._odds.record(Counter((run.count, run.kept) for run in runs if run.kept is not None))
        self._steps_to_recount -= 1
        if self._steps_to_recount <= 0 or self._limits.total() != len(running):
            self._limits = Counter(min(limit, most) for limit in map(attrgetter("most_guesses"), running))
            self._steps_to_recount = RECOUNT_STEPS

        choices = self._odds.choices(self._limits, self._room(len(running)))
        self._chosen = self._policy.choose(len(running), choices).passes

    def _cut_drafts(self, launched: LaunchedStep, sequences: int) -> None:
        """Only the requests that have just had a token have new drafts, and no launched step holds those."""
        chances: dict[Request, list[float]] = {}
        for batch in launched.step:
            for chunk in batch.chunks:
                request = chunk.sequence
                has_new_drafts = request.drafts and chunk.samples and not chunk.offset and not request.is_finished
                if has_new_drafts and isinstance(request, GenerationRequest) and request.drafter is not None:
                    chances[request] = request.drafter.chances(len(request.drafts))

        counts = [self.forced or 0] * len(chances)
        if chances and self.forced is None:
            offers = Offers(chances.values(), forfeit=int(sequences > 1))  # it sits out a step while others run ahead
            counts = offers.shares(self._policy.choose(sequences, offers.choices(sequences, self._room(sequences))))
        for request, count in zip(chances, counts, strict=True):
            request.drafts = request.drafts[:count]
        self._chosen = max((len(request.drafts) for request in chances), default=0)

    def _room(self, sequences: int) -> int:
        """The guesses that a step could hold."""
        entries = sum(min(row.runs.entries, self._scheduler.step_tokens) for row in self._scheduler.rows)
        return max(entries - sequences, 0)
