"""Hands a finished step's output to its requests, and removes those that it has finished."""

import itertools
from collections.abc import Iterable
from typing import cast

import numpy as np

from moemesh.engine.loop.failures import blame_request, fail_request
from moemesh.engine.loop.grammar_masks import GrammarMasks
from moemesh.engine.loop.launched_step import LaunchedStep, RowOutput
from moemesh.engine.requests.generation import GenerationRequest
from moemesh.engine.requests.request import Request, StepOutput
from moemesh.engine.results import text_delta
from moemesh.engine.scheduling.scheduler import Scheduler
from moemesh.engine.scheduling.sequences import RowBatch, Run
from moemesh.errors import MoemeshError
from moemesh.kernels.sampling import NO_TOKEN


class OutputProcessor:
    """Only the engine's thread calls it. Whatever a request's own code raises fails that request alone."""

    def __init__(self, scheduler: Scheduler[Request], masks: GrammarMasks) -> None:
        self.generated_tokens = 0
        self.drafted_tokens = 0  # guesses of `speculate`
        self.accepted_tokens = 0  # of those, the right ones
        self._scheduler = scheduler
        self._masks = masks

    def process(self, launched: LaunchedStep, tokens: list[list[int]]) -> None:
        """Takes a step with its sampled tokens, [rows][sequences]."""
        for row, batch in enumerate(launched.step):
            self._process_row(batch, tokens[row], RowOutput(launched, row))
        guesses = launched.read_guesses()
        if guesses is not None:
            for batch, own_guesses in zip(launched.step, guesses, strict=True):
                _take_guesses(batch.runs, own_guesses)

    def settle(self, launched: LaunchedStep) -> None:
        """Fixes the positions of a step's runs, and the guesses that they may keep. The step before is processed."""
        for batch in launched.step:
            if not batch.runs:
                continue
            for run in batch.runs:
                run.settle(self._keepable(run))
            for chunk in batch.chunks:
                if chunk.run is not None:
                    chunk.settle()

    def abort(self, requests: Iterable[Request]) -> None:
        """Ends the requests with what they have so far."""
        for request in requests:
            if request not in self._scheduler:
                continue
            try:
                request.abort()
            except BaseException as error:
                blame_request(self._scheduler, request, error)
            self._scheduler.remove(request)

    def _keepable(self, run: Run[Request]) -> list[int]:
        """A run's guesses, up to any that would end the reply. Its recurrent state then stops where the reply does."""
        request = run.sequence
        if request.is_finished or not isinstance(request, GenerationRequest):
            return []
        guesses = list(itertools.takewhile(lambda guess: guess not in request.end_tokens, run.proposed))
        return guesses[: self._masks.look_ahead(request, guesses)]

    def _process_row(self, batch: RowBatch[Request], tokens: list[int], output: StepOutput) -> None:
        """Skips the requests that finished, or were cancelled, after the step was launched."""
        self._give_decoded(cast("list[GenerationRequest]", batch.decodes.sequences), tokens, output)

        next_token = len(batch.decodes)  # where the next chunk starts among the batch's tokens
        for column, chunk in enumerate(batch.chunks, len(batch.decodes)):
            request = chunk.sequence
            first_token = next_token
            next_token += chunk.stop - chunk.start
            if request.is_finished:
                continue

            run = chunk.run
            if run is not None and not chunk.offset:
                self.drafted_tokens += run.count
                run.judge(tokens[column : column + run.count])
            elif run is not None:
                if chunk.offset > (run.kept or 0):
                    continue
                self.accepted_tokens += 1
                request.keep_guess()
            if request.needs_activations:
                self._give_activations(request, chunk.start, output, slice(first_token, next_token))
            if chunk.samples and not request.is_finished:
                self._give_token(request, tokens[column], output, column)

    def _give_decoded(self, requests: list[GenerationRequest], tokens: list[int], output: StepOutput) -> None:
        """Gives the members of a decode batch their tokens. Most of the host's time for a large step is spent here."""
        plain = len(requests)
        for column, request, token in zip(itertools.count(), requests, tokens, strict=False):
            piece = request.plain_tokens[token]
            if piece is None or request.is_finished or len(request.tokens) >= request.plain_until:
                plain -= 1
                if not request.is_finished:
                    self._give_token(request, token, output, column)
                continue

            request.tokens.append(token)
            request.tokens_in_flight -= 1
            if request.is_streamed:
                try:
                    request.emit(text_delta(request.index, piece.text, token))
                except BaseException as error:
                    blame_request(self._scheduler, request, error)
        self.generated_tokens += plain

    def _give_token(self, request: Request, token: int, output: StepOutput, column: int) -> None:
        if token == NO_TOKEN:
            not_a_number = MoemeshError("the model's logits hold NaN; its weights may be damaged")
            fail_request(self._scheduler, request, not_a_number)
            return
        request.append_token(token)
        self.generated_tokens += 1

        try:
            is_finished = request.on_token(token, output, column)
        except BaseException as error:
            blame_request(self._scheduler, request, error)
            return
        if is_finished:
            self._scheduler.remove(request)
        elif request.constraint is not None and not request.guesses_in_flight:  # no token of its run follows
            self._masks.update(request)

    def _give_activations(self, request: Request, start: int, output: StepOutput, own_tokens: slice) -> None:
        try:
            is_finished = request.on_activations(start, output, own_tokens)
        except BaseException as error:
            blame_request(self._scheduler, request, error)
            return
        if is_finished:
            self._scheduler.remove(request)


def _take_guesses(runs: list[Run[Request]], guesses: np.ndarray) -> None:
    """Gives the sequences what the drafter guessed after their runs: int32 [request_slots, most_guesses]."""
    for run in runs:
        if run.depth:
            run.sequence.device_drafts = guesses[run.request_slot, : run.depth].tolist()
