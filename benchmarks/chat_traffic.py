"""Chat requests of mixed lengths over HTTP, 16 at a time: moemesh's server and llama.cpp's, in turn."""

import argparse
import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp
import numpy as np
from compare import TEXT

from moemesh.defaults import DEFAULT_MODEL

AT_ONCE = 16


def conversations(count: int, seed: int) -> list[dict]:
    """Of 20 to 150 words and 16 to 96 new tokens. No two share more than the template's opening."""
    choose = random.Random(seed)
    words = TEXT.read_text().split()
    bodies = []
    for number in range(count):
        start = choose.randrange(len(words) - 150)
        content = f"{seed}.{number}. Explain: {' '.join(words[start : start + choose.randint(20, 150)])}"
        options = {"max_tokens": choose.randint(16, 96), "ignore_eos": True, "temperature": 0, "stream": True}
        bodies.append(
            {"messages": [{"role": "user", "content": content}], "stream_options": {"include_usage": True}, **options}
        )
    return bodies


async def traffic(url: str, bodies: list[dict]) -> tuple[float, float]:
    """Output tokens a second, and the 95th percentile of the time to the first token."""
    waits = []
    tokens = []
    unsent = iter(bodies)

    async def client() -> None:
        for body in unsent:
            sent = time.perf_counter()
            first = None
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                async for line in response.content:
                    event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                    if not first and any(choice["delta"].get("content") for choice in event.get("choices", ())):
                        first = time.perf_counter()
                    tokens.append((event.get("usage") or {}).get("completion_tokens", 0))
            waits.append((first or time.perf_counter()) - sent)

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        for _ in range(600):
            with suppress(aiohttp.ClientError):
                async with session.get(f"{url}/health") as response:
                    if response.ok:
                        break
            await asyncio.sleep(0.5)
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(AT_ONCE)))
    assert sum(tokens) == sum(body["max_tokens"] for body in bodies)
    return sum(tokens) / (time.perf_counter() - start), np.percentile(waits, 95)


@contextmanager
def serving(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(
        list(map(str, [*command, *flags])), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            asyncio.run(traffic(f"http://127.0.0.1:{port}", conversations(1, -1)))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="the program, from a native build")
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours = sys.executable, "-m", "moemesh", "serve", DEFAULT_MODEL, "--grpc-port", 0
    theirs = (
        arguments.llama_server,
        "-m",
        arguments.gguf,
        "-np",
        AT_ONCE,
        "-c",
        AT_ONCE * 1024,
        "-t",
        len(os.sched_getaffinity(0)),
    )

    results: dict[str, list[tuple[float, float]]] = {"moemesh": [], "llama.cpp": []}
    with serving(*ours) as our_url, serving(*theirs) as their_url:
        for turn in range(arguments.rounds):
            servers = [("moemesh", our_url), ("llama.cpp", their_url)]
            for name, url in reversed(servers) if turn % 2 else servers:
                results[name].append(asyncio.run(traffic(url, conversations(arguments.requests, turn))))
    for name, runs in results.items():
        print("{:10} {:6.1f} tokens/s, first token within {:.1f} s for 95%".format(name, *np.median(runs, 0)))
    speed, wait = np.median(np.divide(*results.values()), 0)
    print(f"{speed:.2f}x the tokens/s (the target is 1.7x) with {wait:.2f}x the wait (the target is at most 1x)")


if __name__ == "__main__":
    main()
