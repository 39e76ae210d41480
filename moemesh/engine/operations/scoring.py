"""Turns the final hidden states of a prompt into logits and log-probabilities."""

import numpy as np

from moemesh.engine.loop.worker import Worker
from moemesh.engine.results import TokenLogprob
from moemesh.engine.views import PoolingOutput
from moemesh.errors import WeightsChanged

SCORED_AT_ONCE = 256  # tokens of a prompt, whose logits are large


def compute_logits(worker: Worker, hidden: np.ndarray, weight_version: int) -> np.ndarray:
    """float32 [tokens, vocab], from the hidden states [tokens, hidden] that this version of the weights computed."""

    def project() -> np.ndarray:
        if worker.weights.version != weight_version:
            raise WeightsChanged("the weights changed during the request; send it again")
        return worker.runner.logits(hidden)

    return worker.call(project)


def prompt_logprobs(worker: Worker, output: PoolingOutput, top: int) -> list[TokenLogprob]:
    """The log-probability of each token of the prompt but the first, with the `top` likeliest alternatives."""
    tokens = output.tokens
    hidden = output.result  # [tokens, hidden]

    scores = []
    for start in range(0, len(tokens) - 1, SCORED_AT_ONCE):
        logprobs = compute_logits(worker, hidden[start : start + SCORED_AT_ONCE], output.weight_version)
        _log_softmax_in_place(logprobs)
        next_tokens = tokens[start + 1 :]
        for row, token in zip(logprobs, next_tokens, strict=False):
            scores.append(_token_logprob(row, token, top))
    return scores


def _log_softmax_in_place(logits: np.ndarray) -> None:
    logits -= logits.max(1, keepdims=True)  # [tokens, vocab]
    totals = np.exp(logits).sum(1, keepdims=True)
    logits -= np.log(totals)


def _token_logprob(logprobs: np.ndarray, token: int, top: int) -> TokenLogprob:
    likeliest = np.argpartition(-logprobs, top)[:top].tolist()
    likeliest.sort(key=lambda token_id: -logprobs[token_id])
    alternatives = {token_id: logprobs.item(token_id) for token_id in likeliest}
    return TokenLogprob(token_id=token, logprob=logprobs.item(token), top=alternatives)
