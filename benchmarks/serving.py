"""What the server, a grammar and the prefix cache cost or save, against the plain Python API in the same run."""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from collections.abc import Callable

import aiohttp
from compare import TEXT, english_tokens

import moemesh
from moemesh.defaults import DEFAULT_MODEL

BATCH = 16
NEW_TOKENS = 64
PREFIX = 1000
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}}
PEOPLE = {"type": "array", "minItems": 20, "items": {"type": "object", "properties": PERSON, "required": list(PERSON)}}


def compare(title: str, base: Callable[[], object], other: Callable[[], object], target: float, rounds: int) -> None:
    """Both do the same work, so the ratio of their speeds is the inverse of that of their times."""
    seconds: dict[object, list[float]] = {base: [], other: []}
    for turn in range(1 + rounds):
        for run in (base, other)[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            run()
            seconds[run].append(time.perf_counter() - start)
    ratio = statistics.median(a / b for a, b in zip(seconds[base][1:], seconds[other][1:], strict=True))
    times = " against ".join(f"{statistics.median(seconds[run][1:]):.3f} s" for run in (other, base))
    print(f"{title:34}{ratio:6.2f}x  ({times}); the target is {target}x", flush=True)


async def stream_all(url: str, conversations: list, options: dict) -> None:
    async def stream(messages: list) -> None:
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **options}
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        assert events[-1]["usage"]["completion_tokens"] == NEW_TOKENS

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*map(stream, conversations))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    engine = moemesh.load(arguments.model, devices=1)
    words = TEXT.read_text().split()
    questions = (f"As JSON, invent people who say: {' '.join(words[8 * i : 8 * i + 8])}" for i in range(BATCH))
    conversations = [[{"role": "user", "content": question}] for question in questions]
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 1, "seed": 0}
    prompt = english_tokens(arguments.model, PREFIX + 8)
    fresh = itertools.count(1000)

    def plain(**more: object) -> None:
        assert all(c.completion_tokens == NEW_TOKENS for c in engine.chat(conversations, **options, **more))

    def cold() -> None:
        engine.flush_cache()
        engine.generate(prompt, max_tokens=1)

    def warm() -> None:
        ending = [next(fresh)] * 8  # new each time, so that only the prefix is cached
        assert engine.generate([*prompt[:PREFIX], *ending], max_tokens=1).cached_tokens >= PREFIX - 16

    engine.warm_up()
    with moemesh.Server(engine, port=0, grpc_port=0) as server:
        served = lambda: asyncio.run(stream_all(server.url, conversations, options))  # noqa: E731
        compare("streamed over HTTP, batch 16", plain, served, 0.95, arguments.rounds)
    compare("under a JSON Schema, batch 16", plain, lambda: plain(json_schema=PEOPLE), 0.9, arguments.rounds)
    compare("first token after a cached prefix", cold, warm, 5, arguments.rounds)


if __name__ == "__main__":
    main()
