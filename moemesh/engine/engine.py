"""The engine as callers see it."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np

from moemesh.engine.options import Options, resolve_options
from moemesh.engine.prompts import PromptEncoder, as_list, is_batch, is_conversation
from moemesh.engine.requests import Generation, Reading, Request
from moemesh.engine.results import Delta, Stats
from moemesh.engine.worker import Worker
from moemesh.errors import InputError, MoemeshError
from moemesh.model.decoder import Decoder
from moemesh.sharding.placement import Placement
from moemesh.text.stream import TextStream
from moemesh.text.tokenizer import Tokenizer

type Prompt = str | Sequence[int] | np.ndarray
type Messages = Sequence[Mapping[str, Any]]

# A reply ends by itself. A plain continuation need not, so it gets a limit.
CONTINUATION_TOKENS = 256


@dataclass(frozen=True)
class Description:
    """What `load` learnt about a model, besides its weights."""

    name: str
    prompts: PromptEncoder
    default_options: Mapping[str, Any]
    eos_token_ids: frozenset[int]
    expert_bytes_read: list[int]


class Engine:
    """A loaded model; `moemesh.load` makes one. Threads can share it, and their requests batch together."""

    def __init__(self, model: Decoder, placement: Placement, worker: Worker, description: Description) -> None:
        self._model: Decoder | None = model
        self._target, self._placement, self._worker = model.target, placement, worker
        self._description, self._prompts = description, description.prompts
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
        prompts, resolved = as_list(prompts), self._options(options, is_chat=False)
        encoded = [self._prompts.encode(prompt) for prompt in (prompts if is_batch(prompts) else [prompts])]
        results = self._complete(encoded, resolved, is_chat=False)
        return results if is_batch(prompts) else results[0]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Messages | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Answers a conversation, or each of a list of them. Options and results are those of `generate`.

        Args:
            tools: function declarations, for the chat template to describe to the model.
            template_options: further variables of the chat template, such as `enable_thinking`.
        """
        messages, resolved = as_list(messages), self._options(options, is_chat=True)
        is_many = is_batch(messages) and not isinstance(messages[0], str)
        encoded = [
            self._prompts.encode_chat(conversation, tools, template_options)
            for conversation in (messages if is_many else [messages])
        ]
        results = self._complete(encoded, resolved, is_chat=True)
        return results if is_many else results[0]

    def stream(
        self,
        prompt_or_messages: Prompt | Messages,
        *,
        tools: Messages | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[Delta]:
        """Yields a `Delta` for each new token. Closing or dropping the iterator cancels the request."""
        given = as_list(prompt_or_messages)
        is_chat = is_conversation(given)
        if not is_chat and (tools or template_options):
            raise InputError("tools and template_options need a list of messages, not a plain prompt")
        resolved = self._options(options, is_chat=is_chat)
        prompt = self._prompts.encode_chat(given, tools, template_options) if is_chat else self._prompts.encode(given)
        return self._deltas([prompt], resolved, is_chat=is_chat, is_streamed=True)

    def logits(self, token_ids: Prompt) -> np.ndarray:
        """float32 [tokens, vocab]: the logits that follow each token, computed by the serving step."""
        tokens, events = self._prompts.encode(token_ids, new_tokens=0), SimpleQueue[Any]()
        (hidden,) = self._results([Reading(tokens, len(tokens), Options(), events.put)], events)
        return self._worker.call(lambda: self._worker.runner.logits(hidden))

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
                total_pages=scheduler.pages * len(scheduler.rows),
                free_pages=sum(len(row.free_pages) for row in scheduler.rows),
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                preemptions=scheduler.preemptions,
                steps=worker.steps,
                prompt_tokens=worker.prompt_tokens,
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
        return f"Engine({self._description.name!r}, devices={mesh.devices}, tp={mesh.tp}, dtype={dtype}, {state})"

    def _options(self, given: Mapping[str, Any], *, is_chat: bool) -> Options:
        defaults = {
            "max_tokens": None if is_chat else CONTINUATION_TOKENS,
            **self._description.default_options,
        }
        options = resolve_options(given, defaults, self._prompts.vocab_size)
        if options.stop:
            self._prompts.need_tokenizer("a stop string")
        return options

    def _complete(self, prompts: list[list[int]], options: Options, *, is_chat: bool) -> list[Any]:
        deltas = sorted(self._deltas(prompts, options, is_chat=is_chat, is_streamed=False), key=lambda d: d.index)
        completions, n = [delta.completion for delta in deltas], options.n
        return completions if n == 1 else [completions[i : i + n] for i in range(0, len(completions), n)]

    def _deltas(
        self, prompts: list[list[int]], options: Options, *, is_chat: bool, is_streamed: bool
    ) -> Iterator[Delta]:
        events, tokenizer = SimpleQueue[Any](), self.tokenizer
        end_tokens = options.stop_token_ids | (frozenset() if options.ignore_eos else self._description.eos_token_ids)

        def text_stream(prompt: list[int]) -> TextStream | None:
            return TextStream(tokenizer._reply_reader(prompt, is_chat=is_chat), options.stop) if tokenizer else None

        requests = [
            Generation(
                tokens=list(prompt),
                max_length=min(len(prompt) + (options.max_tokens or self.max_context), self.max_context),
                options=options,
                emit=events.put,
                index=number * options.n + copy,
                end_tokens=end_tokens,
                text_stream=text_stream(prompt),
                is_streamed=is_streamed,
            )
            for number, prompt in enumerate(prompts)
            for copy in range(options.n)
        ]
        return self._results(requests, events)

    def _results(self, requests: Sequence[Request], events: SimpleQueue[Any]) -> Iterator[Any]:
        """Submits the requests and yields what they emit. However it ends, they leave the engine."""
        try:
            self._worker.submit(requests)
            unfinished = len(requests)
            while unfinished:
                event = _next_event(events)
                if isinstance(event, Exception):
                    raise event
                unfinished -= not isinstance(event, Delta) or event.completion is not None
                yield event
        finally:
            self._worker.cancel(requests)


def _next_event(events: SimpleQueue[Any]) -> Any:
    while True:
        with suppress(Empty):  # a Ctrl-C that comes just before a wait is only noticed once that ends
            return events.get(timeout=0.25)
