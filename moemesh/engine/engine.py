"""The engine as callers see it."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np

from moemesh import checks
from moemesh.convert.hub import ModelFiles
from moemesh.engine.intake import POOLINGS, Intake
from moemesh.engine.prompts import Messages, Prompt, as_list, is_batch, is_conversation
from moemesh.engine.requests import Generation, Reading, Request, is_last
from moemesh.engine.results import Delta, Stats, TokenLogprob
from moemesh.engine.worker import Worker
from moemesh.errors import MoemeshError
from moemesh.model.decoder import Decoder
from moemesh.sharding.placement import Placement
from moemesh.text.tokenizer import Tokenizer

SCORED_AT_ONCE = 256  # tokens of a prompt, whose logits are large


@dataclass(frozen=True)
class Description:
    """What `load` learnt about a model, besides its weights."""

    files: ModelFiles
    model_type: str
    expert_bytes_read: list[int]


class Engine:
    """A loaded model; `moemesh.load` makes one. Threads can share it, and their requests batch together."""

    def __init__(
        self, model: Decoder, placement: Placement, worker: Worker, intake: Intake, description: Description
    ) -> None:
        self._model: Decoder | None = model
        self._target, self._placement, self._worker = model.target, placement, worker
        self._description, self._intake, self._prompts = description, intake, intake.prompts
        self._stop_worker = weakref.finalize(self, worker.close)

    @property
    def model(self) -> Decoder:
        """The Flax NNX module, with its weights on the mesh."""
        if self._model is None:
            raise MoemeshError("the engine is closed; load the model again")
        return self._model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._prompts.tokenizer

    @property
    def placement(self) -> Placement:
        return self._placement

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self._prompts.max_context

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> Any:
        """Continues a prompt, which is a string or a list of token ids. docs/api.md lists the options.

        Returns:
            A `Completion`, or a list for a list of prompts. With `n` above 1, each is a list of `n` instead.
        """
        prompts = as_list(prompts)
        results = self._complete(self._intake.continuations(prompts if is_batch(prompts) else [prompts], options))
        return results if is_batch(prompts) else results[0]

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> Any:
        """Answers a conversation, or each of a list of them. Results are those of `generate`.

        It takes the options of `generate`, and `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort`
        and `template_options`.
        """
        messages = as_list(messages)
        is_many = is_batch(messages) and not isinstance(messages[0], str)
        results = self._complete(self._intake.replies(messages if is_many else [messages], options))
        return results if is_many else results[0]

    def stream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> Iterator[Delta]:
        """Yields a `Delta` for each new token. Closing or dropping the iterator cancels the request."""
        given = as_list(prompt_or_messages)
        requests = (self._intake.replies if is_conversation(given) else self._intake.continuations)([given], options)
        for request in requests:
            request.is_streamed = True
        return self._results(requests)

    def logits(self, token_ids: Prompt) -> np.ndarray:
        """float32 [tokens, vocab]: the logits that follow each token, computed by the serving step."""
        (hidden,) = self._read(self._intake.readings([token_ids]))
        return self._worker.call(lambda: self._worker.runner.logits(hidden))

    def embed(self, texts: Prompt | Sequence[Prompt], *, pooling: str = "mean") -> np.ndarray:
        """float32 [hidden] of unit length, or [texts, hidden] for a list: the mean final state, or the "last"."""
        texts, pooling = as_list(texts), checks.choice("pooling", pooling, POOLINGS)
        vectors = np.stack(self._read(self._intake.readings(texts if is_batch(texts) else [texts], pooling)))
        return vectors if is_batch(texts) else vectors[0]

    def flush_cache(self) -> None:
        """Forgets every cached prefix. Running requests go on."""
        self._worker.call(self._worker.scheduler.flush_prefixes)

    def warm_up(self) -> None:
        """Compiles every program now, so that no request waits for one."""
        self._worker.call(self._worker.runner.warm_up)

    def stats(self) -> Stats:
        worker, scheduler = self._worker, self._worker.scheduler
        return worker.call(
            lambda: Stats(
                compilations=worker.runner.compilations,
                kernels=asdict(self._target.kernels),
                expert_bytes_read=list(self._description.expert_bytes_read),
                page_size=scheduler.page_size,
                total_pages=sum(row.pages.count for row in scheduler.rows),
                free_pages=sum(row.pages.available for row in scheduler.rows),
                cached_pages=sum(len(row.pages.idle) for row in scheduler.rows),
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                preemptions=scheduler.preemptions,
                steps=worker.steps,
                prompt_tokens=worker.prompt_tokens,
                cached_tokens=scheduler.reused_tokens,
                generated_tokens=worker.generated_tokens,
                busy_seconds=worker.busy_seconds,
            )
        )

    def close(self) -> None:
        """Ends unfinished requests with an error, and frees the devices' memory."""
        self._stop_worker()
        self._model = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        mesh, dtype = self._target.mesh, np.dtype(self._target.dtype)
        state = "closed" if self._model is None else f"max_context={self.max_context}"
        return f"Engine({self._description.files.name!r}, devices={mesh.devices}, tp={mesh.tp}, dtype={dtype}, {state})"

    def _complete(self, requests: Sequence[Generation]) -> list[Any]:
        completions = [delta.completion for delta in sorted(self._results(requests), key=lambda delta: delta.index)]
        n = requests[0].options.n
        return completions if n == 1 else [completions[i : i + n] for i in range(0, len(completions), n)]

    def _read(self, readings: Sequence[Reading]) -> list[np.ndarray]:
        return [reading.result for reading in sorted(self._results(readings), key=lambda reading: reading.index)]

    def _score(self, tokens: list[int], hidden: np.ndarray, top: int) -> list[TokenLogprob]:
        """The log-probability of each token but the first, from the hidden states of a `Reading`."""
        scores = []
        for start in range(0, len(tokens) - 1, SCORED_AT_ONCE):
            logits = self._worker.call(partial(self._worker.runner.logits, hidden[start : start + SCORED_AT_ONCE]))
            logits -= logits.max(1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
            for row, token in zip(logits, tokens[start + 1 :], strict=False):
                best = sorted(np.argpartition(-row, top)[:top].tolist(), key=lambda i: -row[i])
                scores.append(TokenLogprob(token_id=token, logprob=row.item(token), top={i: row.item(i) for i in best}))
        return scores

    def _results(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Submits the requests and yields what they emit. However it ends, they leave the engine."""
        events, unfinished = SimpleQueue[Any](), len(requests)
        try:
            self._worker.submit(requests, events.put)
            while unfinished:
                event = _next_event(events)
                if isinstance(event, Exception):
                    raise event
                unfinished -= is_last(event)
                yield event
        finally:
            self._worker.cancel(requests)


def _next_event(events: SimpleQueue[Any]) -> Any:
    while True:
        with suppress(Empty):  # a Ctrl-C that comes just before a wait is only noticed once that ends
            return events.get(timeout=0.25)
