"""The engine as callers see it."""

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self

import numpy as np

from moemesh import checks
from moemesh.convert.model_files import ModelFiles
from moemesh.convert.updates import split_arrays
from moemesh.engine.hosts.orders import (
    ArrayType,
    CommitChange,
    LoadAdapter,
    UnloadAdapter,
    UpdateFromArrays,
    UpdateFromFiles,
)
from moemesh.engine.live.changes import PendingChange
from moemesh.engine.loop.worker import Worker
from moemesh.engine.operations.rebalancer import Rebalancer, read_placement
from moemesh.engine.requests.admission import POOLINGS, Admission
from moemesh.engine.requests.prompts import Messages, Prompt, as_list, is_batch, is_conversation
from moemesh.engine.requests.request import Generation, PoolingRequest, Request, is_last
from moemesh.engine.results import Delta, Rebalance, Stats, TokenLogprob
from moemesh.errors import InputError, MoemeshError, brief
from moemesh.files import write_json
from moemesh.model.decoder import Decoder
from moemesh.sharding.load_record import make_record, read_record
from moemesh.sharding.placement import Placement
from moemesh.text.tokenizer import Tokenizer
from moemesh.text.values import check_text

PAUSE_MODES = ("in_place", "retract", "abort")
SCORED_AT_ONCE = 256  # tokens of a prompt, whose logits are large


@dataclass(frozen=True)
class Description:
    """What `load` learnt about a model, besides its weights."""

    files: ModelFiles
    model_type: str
    expert_bytes_read: list[int]


class WeightsChanged(MoemeshError):
    pass


class Engine:
    """A loaded model; `moemesh.load` makes one. Threads can share it, and their requests batch together."""

    def __init__(
        self, model: Decoder, worker: Worker, admission: Admission, rebalancer: Rebalancer, description: Description
    ) -> None:
        self._model: Decoder | None = model
        self._target = model.target
        self._worker = worker
        self._rebalancer = rebalancer
        self._load_at_reset = self._record_start = worker.expert_load.totals()
        self._record_stop: np.ndarray | None = self._record_start  # None while recording
        self._description = description
        self._admission = admission
        self._prompts = admission.prompts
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
        return self._worker.weights.placement

    @property
    def adapters(self) -> list[str]:
        return list(self._worker.weights.adapter_pool.adapters)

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
        results = self._complete(self._admission.continuations(prompts if is_batch(prompts) else [prompts], options))
        return results if is_batch(prompts) else results[0]

    def chat(self, messages: Messages | Sequence[Messages], **options: Any) -> Any:
        """Answers a conversation, or each of a list of them. Results are those of `generate`.

        It takes the options of `generate`, and `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort`
        and `template_options`.
        """
        messages = as_list(messages)
        is_many = is_batch(messages) and not isinstance(messages[0], str)
        results = self._complete(self._admission.replies(messages if is_many else [messages], options))
        return results if is_many else results[0]

    def stream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> Iterator[Delta]:
        """Yields a `Delta` for each new token. Closing or dropping the iterator cancels the request."""
        given = as_list(prompt_or_messages)
        if is_conversation(given):
            return self._results(self._admission.replies([given], options, is_streamed=True))
        return self._results(self._admission.continuations([given], options, is_streamed=True))

    def logits(self, token_ids: Prompt, adapter: str | None = None) -> np.ndarray:
        """float32 [tokens, vocab]: the logits that follow each token, computed by the serving step."""
        while True:
            (reading,) = self._results(self._admission.readings([token_ids], adapter=adapter))
            with suppress(WeightsChanged):
                return self._logits_of(reading, reading.result)

    def embed(
        self, texts: Prompt | Sequence[Prompt], *, pooling: str = "mean", adapter: str | None = None
    ) -> np.ndarray:
        """float32 [hidden] of unit length, or [texts, hidden] for a list: the mean final state, or the "last"."""
        texts = as_list(texts)
        pooling = checks.choice("pooling", pooling, POOLINGS)
        readings = self._results(self._admission.readings(texts if is_batch(texts) else [texts], pooling, adapter))
        vectors = np.stack([reading.result for reading in sorted(readings, key=lambda reading: reading.index)])
        return vectors if is_batch(texts) else vectors[0]

    def flush_cache(self) -> None:
        """Forgets every cached prefix. Running requests go on."""
        self._worker.call(self._worker.scheduler.flush_prefixes)

    def pause(self, mode: str = "in_place") -> None:
        """Runs no more steps until `resume`. Requests wait; with "retract" they free their pages; "abort" ends them."""
        self._worker.pause(checks.choice("mode", mode, PAUSE_MODES))

    def resume(self) -> None:
        self._worker.pause(None)

    def expert_load(self, *, reset: bool = False) -> np.ndarray:
        """int64 [moe_layers, experts]: the tokens that each expert has got since the last reset."""
        totals = self._load_totals()
        before = self._load_at_reset
        self._load_at_reset = totals if reset else before
        return totals - before

    def start_expert_record(self) -> None:
        """Starts a new record of expert load, which no reset disturbs."""
        self._record_start = self._load_totals()
        self._record_stop = None

    def stop_expert_record(self) -> None:
        self._record_stop = self._load_totals() if self._record_stop is None else self._record_stop

    def dump_expert_record(self, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """The record so far, which is also written as JSON if there is a path."""
        stop = self._load_totals() if self._record_stop is None else self._record_stop
        record = make_record(stop - self._record_start, self.model.moe_layers, self.model.depth)
        if path is not None:
            write_json(path, record)
        return record

    def rebalance(self, placement: Any = None, *, max_moves: int | None = None) -> Rebalance:
        """Moves experts to even out `expert_load()`, while tokens keep flowing.

        Args:
            placement: a load record to plan for instead, or the very `Placement` to move to, or the path of either.
            max_moves: the most slots that a plan changes in each layer.
        """
        model = self.model
        given = read_placement(placement)
        if not model.moe:
            raise InputError("this model has no experts to rebalance")
        if isinstance(given, dict):
            load = read_record(given, model.moe_layers, model.depth, model.moe_shape[1])
            return self._rebalancer.rebalance(load, None, max_moves)
        return self._rebalancer.rebalance(self.expert_load(), given, max_moves)

    def update_weights(self, source: Any) -> int:
        """Replaces some or all weights, once the requests that have started are over. Returns the new version.

        Args:
            source: a checkpoint, an Orbax checkpoint, or a mapping from checkpoint names to NumPy or JAX arrays.
        """
        return self._update_weights(source)

    def load_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Loads a PEFT adapter from a folder, hub id or URL. Started requests on its namesake finish first."""
        if not check_text("an adapter's name", name) or not isinstance(source, str | os.PathLike):
            raise InputError(f"an adapter needs a name and a folder, hub id or URL; got {brief(name)}, {brief(source)}")
        self._apply(PendingChange(LoadAdapter(name, os.fspath(source))))

    def unload_adapter(self, name: str) -> None:
        """The requests in hand that use it finish first."""
        self._apply(PendingChange(UnloadAdapter(name)))

    def warm_up(self) -> None:
        """Compiles every program now, so that no request waits for one."""
        self._worker.call(self._worker.runner.warm_up)

    def stats(self) -> Stats:
        worker = self._worker
        scheduler = self._worker.scheduler
        return worker.call(
            lambda: Stats(
                compilations=len(worker.runner.compiler.compiled),
                kernels=worker.runner.compiler.kernels_run(),
                expert_bytes_read=list(self._description.expert_bytes_read),
                page_size=scheduler.page_size,
                total_pages=sum(row.pages.count for row in scheduler.rows),
                free_pages=sum(row.pages.available for row in scheduler.rows),
                cached_pages=sum(len(row.pages.idle) for row in scheduler.rows),
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                preemptions=scheduler.preemptions,
                steps=worker.steps,
                prompt_tokens=scheduler.prompt_tokens,
                cached_tokens=scheduler.reused_tokens,
                generated_tokens=worker.generated_tokens,
                drafted_tokens=worker.drafted_tokens,
                accepted_tokens=worker.accepted_tokens,
                busy_seconds=worker.busy_seconds,
                is_paused=worker.pause_state.is_paused,
                weight_version=worker.weights.version,
                utilization=worker.expert_load.utilization(),
                rebalances=self._rebalancer.rebalances,
                moved_slots=self._rebalancer.moved_slots,
                rebalance_error=self._rebalancer.error,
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
        mesh = self._target.mesh
        dtype = np.dtype(self._target.dtype)
        state = "closed" if self._model is None else f"max_context={self.max_context}"
        return f"Engine({self._description.files.name!r}, devices={mesh.devices}, tp={mesh.tp}, dtype={dtype}, {state})"

    def _complete(self, requests: Sequence[Generation]) -> list[Any]:
        completions = [delta.completion for delta in sorted(self._results(requests), key=lambda delta: delta.index)]
        n = requests[0].options.n
        return completions if n == 1 else [completions[i : i + n] for i in range(0, len(completions), n)]

    def _update_weights(self, source: Any, *, aborts: bool = False) -> int:
        """With `aborts`, the requests in hand are ended once the update has passed its checks."""
        if isinstance(source, str | os.PathLike):
            return self._apply(PendingChange(UpdateFromFiles(os.fspath(source)), aborts=aborts))
        on_host, on_devices = split_arrays(source)
        if on_devices:
            self._worker.check_running()
            self._worker.weights.check_arrays(on_host, on_devices)
        described = {name: ArrayType(array.dtype.name, list(array.shape)) for name, array in on_devices.items()}
        return self._apply(PendingChange(UpdateFromArrays(on_host, described), on_devices, aborts=aborts))

    def _apply(self, change: PendingChange) -> int:
        """Stages a change in every process, waits for its requests, and commits it. Returns the weights' version."""
        worker = self._worker
        changes = worker.changes

        def commit() -> int:
            changes.check(change)
            for name, array in change.on_devices.items():
                if array.is_deleted():
                    raise InputError(f"the array for {name} was deleted while the update waited")
            try:
                worker.runner.execute(CommitChange())
            except Exception as error:  # only a failing device gets here, and the weights may now be mixed
                worker.abort(f"a change to its weights failed: {error}", error)
                worker.weights.cluster.fail(error)
                raise MoemeshError(worker.failure) from error
            return worker.weights.version

        with changes.queued(change), ExitStack() as holds:
            if change.aborts and not change.has_turn.is_set():  # those ahead may wait for the very requests it ends
                changes.stage(change)
                changes.check(change)
                holds.enter_context(worker.holding(change))
            changes.wait(change, change.has_turn)
            if isinstance(change.change, UnloadAdapter) and change.adapter not in self.adapters:
                worker.check_running()
                raise InputError(f"the adapter {brief(change.adapter)} is not loaded; {brief(self.adapters)} are")
            changes.stage(change)
            changes.check(change)
            is_drained = holds.enter_context(worker.holding(change))
            changes.wait(change, is_drained)
            with changes.locked(change):
                changes.stage(change)
                return worker.commit(commit)

    def _load_totals(self) -> np.ndarray:
        return self._worker.call(self._worker.expert_load.totals)

    def _logits_of(self, reading: PoolingRequest, hidden: np.ndarray) -> np.ndarray:
        def project() -> np.ndarray:
            if self._worker.weights.version != reading.weight_version:
                raise WeightsChanged("the weights changed during the request; send it again")
            return self._worker.runner.logits(hidden)

        return self._worker.call(project)

    def _score(self, reading: PoolingRequest, top: int) -> list[TokenLogprob]:
        """The log-probability of each of its tokens but the first."""
        scores = []
        tokens = reading.tokens
        hidden = reading.result
        for start in range(0, len(tokens) - 1, SCORED_AT_ONCE):
            logits = self._logits_of(reading, hidden[start : start + SCORED_AT_ONCE])
            logits -= logits.max(1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
            for row, token in zip(logits, tokens[start + 1 :], strict=False):
                best = sorted(np.argpartition(-row, top)[:top].tolist(), key=lambda i: -row[i])
                scores.append(TokenLogprob(token_id=token, logprob=row.item(token), top={i: row.item(i) for i in best}))
        return scores

    def _results(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Submits the requests and yields what they emit. However it ends, they leave the engine."""
        events = SimpleQueue[Any]()
        unfinished = len(requests)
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
