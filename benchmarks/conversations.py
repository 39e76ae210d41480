"""Conversations that total four times the device's cache: the time to the first token, with the host cache and without.

Three servers get each turn, one after the other: moemesh with `host_cache_tokens`, moemesh without, and llama.cpp with
its prompt cache. The assistant's earlier turns are fixed text, so that all three get the same prompts.
"""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from typing import NamedTuple
from urllib.request import Request, urlopen

import numpy as np
from chat_traffic import serving
from compare import TEXT

from moemesh.defaults import DEFAULT_MODEL

OVERSUBSCRIPTION = 4
WITH = "moemesh with it"
TARGETS = {"moemesh without": 5, "llama.cpp": 2}

type Message = dict[str, str]


class Turn(NamedTuple):
    seconds: float  # to the first token
    prompt_tokens: int
    cached_tokens: int


def post(url: str, body: dict) -> Iterator[bytes]:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
        yield from response


def ask(url: str, messages: list[Message]) -> Turn:
    options = {"max_tokens": 4, "ignore_eos": True, "temperature": 0, "stream": True}
    body = {"messages": messages, "stream_options": {"include_usage": True}, **options}
    sent = time.perf_counter()
    first = None
    usage = {}
    for line in post(f"{url}/v1/chat/completions", body):
        event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
        if not first and any(choice["delta"].get("content") for choice in event.get("choices", ())):
            first = time.perf_counter()
        usage = event.get("usage") or usage
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Turn((first or time.perf_counter()) - sent, usage["prompt_tokens"], cached)


def conversation(url: str, number: int, tokens: int, turns: int, words_per_message: int) -> list[Message]:
    """A document and `turns` more exchanges, of just over `tokens` in all. No two begin alike."""
    text = TEXT.read_text().split()
    words = islice(cycle(text), random.Random(number).randrange(len(text)), None)
    roles = ["user", *["assistant", "user"] * turns]
    exchanges = [{"role": role, "content": " ".join(islice(words, words_per_message))} for role in roles]
    document = f"{number}. Read this:"
    while True:
        messages = [{"role": "system", "content": document}, *exchanges]
        if json.loads(b"".join(post(f"{url}/tokenize", {"messages": messages})))["count"] >= tokens:
            return messages
        document += " " + " ".join(islice(words, 4))


def report(results: dict[str, list[Turn]]) -> None:
    for name, turns in results.items():
        seconds, prompt_tokens, cached_tokens = np.median(turns, 0)
        print(f"{name:16} first token in {seconds:.3f} s; {cached_tokens:.0f} of {prompt_tokens:.0f} tokens cached")
    medians = {name: np.median([turn.seconds for turn in turns]) for name, turns in results.items()}
    for name, target in TARGETS.items():
        if name in medians:
            print(f"{medians[name] / medians[WITH]:.2f}x sooner than {name} (the target is {target}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-server", help="the program, from a native build")
    parser.add_argument("--gguf")
    parser.add_argument("--cache-tokens", type=int, default=1024, help="on the device, for every server")
    parser.add_argument("--conversations", type=int, default=5)
    parser.add_argument("--turns", type=int, default=4, help="that are timed, after each conversation's first")
    parser.add_argument("--words", type=int, default=16, help="in each message")
    arguments = parser.parse_args()
    if bool(arguments.llama_server) != bool(arguments.gguf):
        parser.error("--llama-server and --gguf go together")
    if arguments.conversations <= OVERSUBSCRIPTION:
        parser.error(f"each conversation must fit the cache, so there must be more than {OVERSUBSCRIPTION}")

    cache_tokens = arguments.cache_tokens
    total = OVERSUBSCRIPTION * cache_tokens
    ours = sys.executable, "-m", "moemesh", "serve", arguments.model, "--grpc-port", 0, "--cache-tokens", cache_tokens
    commands = {WITH: (*ours, "--host-cache-tokens", 2 * total), "moemesh without": ours}
    if arguments.llama_server:
        sizes = "-np", 1, "-c", cache_tokens, "--cache-ram", 8192, "-t", len(os.sched_getaffinity(0))
        commands["llama.cpp"] = (arguments.llama_server, "-m", arguments.gguf, *sizes)

    results: dict[str, list[Turn]] = {name: [] for name in commands}
    with ExitStack() as stack:
        servers = [(name, stack.enter_context(serving(*command))) for name, command in commands.items()]
        shape = -(-total // arguments.conversations), arguments.turns, arguments.words
        talks = [conversation(servers[0][1], number, *shape) for number in range(arguments.conversations)]
        choose = random.Random(0)
        for turn in range(arguments.turns + 1):
            for messages in choose.sample(talks, len(talks)):
                for name, url in choose.sample(servers, len(servers)):
                    result = ask(url, messages[: 2 + 2 * turn])
                    results[name] += [result] if turn else []

    final_tokens = sum(turn.prompt_tokens for turn in results[WITH][-len(talks) :])
    print(f"{len(talks)} conversations end at {final_tokens / cache_tokens:.2f}x the cache; medians of later turns:")
    report(results)


if __name__ == "__main__":
    main()
